"""A live view's second output: plain HTML, which a saved notebook keeps.

A widget that is alive hides the HTML, and the HTML hides a widget that is not, so that exactly one shows: with a
kernel or without, and with anywidget's extension or without.
"""

import os
from typing import Any, Final

import IPython
from markupsafe import Markup

from nbtasks.display.markup import page, tag

WIDGET: Final = "application/vnd.jupyter.widget-view+json"


def publish(bundle: dict[str, Any], display_id: str | None = None, update: bool = False) -> None:
    transient = {"display_id": display_id} if display_id else None
    IPython.get_ipython().display_pub.publish(bundle, transient=transient, update=update)


class SavedCopy:
    """`text` is for front ends that show nothing else."""

    def __init__(self, text: str | None) -> None:
        self.html = tag("div.quiet", text)
        self._text = text
        self._name = f"view-{os.urandom(6).hex()}"
        self._output = f".jp-OutputArea-child:has(>*>.nbt>.nbt-{self._name})"  # Jupyter's element around the HTML

    def hiding_style(self) -> Markup:
        """For the widget to carry."""
        return tag("style", Markup(f".nbt-{self._name},{self._output}{{display:none!important}}"))

    def show(self, model_id: str) -> None:
        publish(self._bundle(), self._name)
        view = {"version_major": 2, "version_minor": 0, "model_id": model_id}
        publish({WIDGET: view, "text/html": ""}, f"{self._name}-widget")

    def update(self) -> None:
        publish(self._bundle(), self._name, update=True)

    def remove_widget(self) -> None:
        publish({"text/html": ""}, f"{self._name}-widget", update=True)

    def _bundle(self) -> dict[str, str]:
        # A widget's output has its own MIME type on it, or none, depending on when Jupyter drew it.
        other = "[data-mime-type]:not([data-mime-type*=widget-view])"
        hide_dead_widget = Markup(f"{self._output}+:not(:has(>{other},.nbt-live)){{display:none}}")
        bundle = {"text/html": str(page(tag("style", hide_dead_widget), tag(f"div.{self._name}", self.html)))}
        if self._text:
            bundle["text/plain"] = self._text
        return bundle
