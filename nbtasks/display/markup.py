"""Building HTML and SVG. Whatever is not already `Markup` is escaped, so text cannot become markup by oversight."""

import base64
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any

from markupsafe import Markup, escape

from nbtasks.display.words import printable


def join(*parts: Any) -> Markup:
    """None is left out, and lists are spliced in."""
    return Markup("".join(map(_escaped, parts)))


def _escaped(part: Any) -> str:
    if isinstance(part, Markup):
        return part
    if isinstance(part, list):
        return join(*part)
    if part is None:
        return ""
    return escape(printable(str(part)))


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """`name` may carry classes, as in "div.one.two". An underscore in an attribute's name becomes a hyphen."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(f"nbt-{one.replace(' ', '-')}" for one in classes if one)
    written = "".join(_attribute(key, value) for key, value in attributes.items() if value is not None)
    if name in ("img", "input"):
        return Markup(f"<{name}{written}>")
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def _attribute(name: str, value: Any) -> str:
    if isinstance(value, float):
        value = round(value, 1)
    return f' {name.replace("_", "-")}="{_escaped(str(value))}"'


def sends(request: Mapping[str, Any]) -> dict[str, str]:
    """The attributes of an element that, in a live view, sends this to the view when it is clicked."""
    return {"data_send": json.dumps(request, separators=(",", ":"))}


def button(label: str, request: Mapping[str, Any], look: str = "", **attributes: Any) -> Markup:
    return tag(f"button.button.{look}", label, type="button", data_key=label, **sends(request), **attributes)


def table(
    columns: Sequence[str],
    rows: Iterable[Sequence[Any]],
    empty: str = "None.",
    requests: Sequence[Mapping[str, Any]] = (),
) -> Markup:
    """`requests` has what a click on each row sends."""
    body = []
    for place, row in enumerate(rows):
        cells = [tag("td", cell) for cell in row]
        if requests:
            attributes = sends(requests[place])
            body.append(tag("tr", cells, data_key=attributes["data_send"], **attributes))
        else:
            body.append(tag("tr", cells))
    if not body:
        return tag("div.quiet", empty)
    head = tag("thead", tag("tr", [tag("th", name) for name in columns]))
    return tag("div.scroll", tag("table.table", head, tag("tbody", body)))


def facts(pairs: Iterable[tuple[str, Any]]) -> Markup:
    """Names and values. A value that is None or "" is left out."""
    rows = [tag("tr", tag("th", name), tag("td", value)) for name, value in pairs if value is not None and value != ""]
    return tag("table.facts", tag("tbody", rows))


def heading(title: Any, *remarks: Any) -> Markup:
    return tag("div.heading", tag("b", title), [join(" ", tag("span.quiet", text)) for text in remarks if text])


def section(title: str, *children: Any, key: str | None = None) -> Markup:
    """The front end keeps an element, and how far it is scrolled, for as long as its key stays."""
    return tag("div.section", tag("div.label", title), *children, data_key=key or title)


def notice(*children: Any) -> Markup:
    return tag("div.notice", *children, role="status")


@functools.cache
def stylesheet(name: str) -> Markup:
    source = resources.files(__package__).joinpath(f"{name}.css").read_text("utf-8")
    return tag("style", Markup(re.sub(r"/\*.*?\*/|\n\s*", "", source, flags=re.DOTALL)))


def framed(*children: Any) -> Markup:
    """The classes keep MathJax from reading what lies between two dollar signs as a formula."""
    return Markup(f'<div class="nbt tex2jax_ignore mathjax_ignore">{join(*children)}</div>')


def page(*children: Any) -> Markup:
    """A whole output, with its styles."""
    return framed(stylesheet("drawing"), stylesheet("page"), *children)


def with_image_fallback(svg: Markup, description: str) -> Markup:
    """An inline drawing, and a picture of it for notebooks that are not trusted, which lose SVG and style sheets."""
    alone = str(svg).replace(">", f">{stylesheet('drawing')}", 1)
    source = f"data:image/svg+xml;base64,{base64.b64encode(alone.encode()).decode()}"
    return join(tag("div.inline", svg, style="display:none"), tag("img.stand-in", src=source, alt=description))
