"""Building HTML and SVG. Whatever is not already `Html` is escaped, so text cannot become markup by oversight."""

import functools
import html
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from nbtasks.display.words import printable


class Html(str):
    __slots__ = ()


def join(*parts: Any) -> Html:
    """None and False are left out, and lists are spliced in."""
    return Html("".join(map(_escaped, parts)))


def _escaped(part: Any) -> str:
    if isinstance(part, Html):
        return part
    if isinstance(part, list):
        return join(*part)
    return "" if part is None or part is False else html.escape(printable(str(part)))


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """`name` may carry classes, as in "div.one.two". An underscore in an attribute's name becomes a hyphen."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(f"nbt-{one}" for one in classes if one)
    written = "".join(
        f' {key.replace("_", "-")}="{round(value, 1) if isinstance(value, float) else _escaped(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" if name == "img" else f"<{name}{written}>{join(*children)}</{name}>")


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]], empty: str = "None.") -> Html:
    body = [tag("tr", [_cell(cell) for cell in row]) for row in rows]
    if not body:
        return tag("div.quiet", empty)
    head = tag("thead", tag("tr", [tag("th", name) for name in columns]))
    return tag("div.scroll", tag("table.table", head, tag("tbody", body)))


def _cell(cell: Any) -> Html:
    return tag("td", cell if cell is None or isinstance(cell, Html) else str(cell))


def facts(pairs: Iterable[tuple[str, Any]]) -> Html:
    """Names and values. A value that is None or "" is left out."""
    rows = [tag("tr", tag("th", name), _cell(value)) for name, value in pairs if value is not None and value != ""]
    return tag("table.facts", tag("tbody", rows))


def heading(title: Any, *remarks: Any) -> Html:
    return tag("div.heading", tag("b", title), [join(" ", tag("span.quiet", text)) for text in remarks if text])


def section(title: str, *children: Any) -> Html:
    return tag("div.section", tag("div.label", title), *children)


def notice(text: str) -> Html:
    return tag("div.notice", text, role="status")


@functools.cache
def stylesheet(name: str) -> Html:
    source = resources.files(__package__).joinpath(f"{name}.css").read_text("utf-8")
    return tag("style", Html(re.sub(r"/\*.*?\*/|\n\s*", "", source, flags=re.DOTALL)))


def framed(*children: Any) -> Html:
    """The classes keep MathJax from reading what lies between two dollar signs as a formula."""
    return Html(f'<div class="nbt tex2jax_ignore mathjax_ignore">{join(*children)}</div>')


def page(*children: Any) -> Html:
    """A whole output, with its styles."""
    return framed(stylesheet("drawing"), stylesheet("page"), *children)


def sturdy(svg: Html, description: str) -> Html:
    """An inline drawing, and a picture of it for notebooks that are not trusted, which lose SVG and style sheets."""
    import base64

    alone = svg.replace(">", f">{stylesheet('drawing')}", 1)
    source = f"data:image/svg+xml;base64,{base64.b64encode(alone.encode()).decode()}"
    return join(tag("div.inline", svg, style="display:none"), tag("img.stand-in", src=source, alt=description))
