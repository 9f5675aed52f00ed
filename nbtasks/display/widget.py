"""The one widget, whose front end is in `frontend/`."""

import base64
import re
from importlib import resources
from typing import Any

import anywidget
import traitlets


def _module(name: str) -> str:
    """anywidget loads a single text, which has no folder to import from, so each import becomes a data URL."""

    def as_url(found: re.Match[str]) -> str:
        return f'from "data:text/javascript;base64,{base64.b64encode(_module(found[1]).encode()).decode()}"'

    source = resources.files(__package__).joinpath("frontend", name).read_text("utf-8")
    return re.sub(r'from "\./(\w+\.js)"', as_url, source)


def _html() -> Any:
    return traitlets.Unicode().tag(sync=True)


class ViewWidget(anywidget.AnyWidget):
    """Its state is all that a reloaded page needs. Clicks come back as custom messages, which are never held back."""

    _esm = _module("main.js")

    styles = _html()
    notices = _html()
    summary = _html()
    curves = _html()
    results = _html()
    tabs = _html()
    details = _html()
    status: Any = traitlets.Dict().tag(sync=True)  # see `LiveOutput._send`
    controls: Any = traitlets.Dict().tag(sync=True)  # by a control's model id, the name of its value


def close_all(*widgets: Any) -> None:
    """ipywidgets keeps every widget, and its layout, until each is closed."""
    for widget in widgets:
        widget.close()
        widget.layout.close()
