"""`%nbtasks`: workers, queues and runs, live."""

import ipywidgets

from nbtasks.app import App
from nbtasks.display.markup import Html, framed
from nbtasks.display.overview import Overview
from nbtasks.display.stage import Panel, Stage


class Dashboard(Panel):
    def __init__(self, app: App) -> None:
        super().__init__()
        self.app = app
        self.widget = ipywidgets.HTML()
        self._html = Html()

    def refresh(self) -> float:
        overview = Overview(self.app)
        self._html = overview.html()
        self.set(self.widget, value=framed(self._html))
        self.at_rest = all(one.state != "running" for one in overview.runs)
        self.milestone = [(one.run.id, one.state) for one in overview.runs] if self.at_rest else None
        return 1.5 if self.at_rest else 0.5

    def saved(self) -> Html:
        return self._html


def show(app: App) -> None:
    Stage(Dashboard(app), f"<dashboard of {app.main}>")
