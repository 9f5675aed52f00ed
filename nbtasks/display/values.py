"""Steps' values, errors and output as HTML."""

import base64
import itertools
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Final

from nbtasks.codec import bundles
from nbtasks.codec.values import RESULT, Preview
from nbtasks.core import plan
from nbtasks.core.credentials import masked
from nbtasks.core.reprs import brief, format_size
from nbtasks.display.markup import Html, join, tag
from nbtasks.display.words import as_on_a_terminal, encodable
from nbtasks.results.reader import Reader
from nbtasks.store.records import OUTPUT, Event, Record, Value

LARGEST_LOADED: Final = 32 << 20
_CELL_FILE: Final = re.compile(r'File "[^"\n]*ipykernel_\d+[/\\]\d+\.py"')
SHOWN_MEMBERS: Final = 20
SHOWN_DISPLAYS: Final = 1 << 20  # bytes of them, beyond the latest


def bundle_html(bundle: Mapping[str, str]) -> Html:
    """The bundle is one that this process made, or that `bundles.unpack` has vetted."""
    text = bundle["text/plain"]
    if "text/html" in bundle:
        return Html(f'<div class="jp-RenderedHTMLCommon">{encodable(bundle["text/html"])}</div>')
    if "image/svg+xml" in bundle:
        bundle = {"image/svg+xml": base64.b64encode(encodable(bundle["image/svg+xml"]).encode()).decode()}
    for mime in ("image/svg+xml", *bundles.RASTER):
        if mime in bundle:
            return tag("div", tag("img", src=f"data:{mime};base64,{bundle[mime]}", alt=text[:200]))
    return tag("pre", bundle.get("text/markdown") or bundle.get("text/latex") or text)


def glimpse(reader: Reader, record: Record, depth: int = 0) -> Any:
    """A step's value, as far as it is cheap to load. Looking at a run must not fill the kernel's memory."""
    try:
        while record.flags & plan.REPLACED and record.state == plan.SUCCESS:
            record = reader.record(reader.replacement(record.number, record.value))
        if record.state != plan.SUCCESS:
            return Preview(f"‹{reader.summary(record)}›")
        if record.flags & plan.JOIN:
            members = reader.members(record)
            shown = reader.steps.records(members[: SHOWN_MEMBERS // 4**depth])
            more = [Preview(f"… {len(members) - len(shown):,} more")] if len(members) > len(shown) else []
            return [glimpse(reader, member, depth + 1) for member in shown] + more
        codec = reader.codec
        size = sum(len(codec.fetch(digest)) for digest in codec.blobs_of(RESULT, record.value))
        if size > (0 if depth else LARGEST_LOADED):
            preview = codec.load_verified(*codec.verify(RESULT, record.value), preview=True)
            return Preview(f"{preview!r} ({format_size(size)})")
        value = reader.value(record.number, Value(record.state, record.flags, record.value))
    except Exception as error:
        return Preview(f"‹It cannot be loaded here. {type(error).__name__}: {error}›")
    if bundles.is_figure(value) and "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close(value)  # loading opened it, and the next cell would show it
    return Preview(brief(value)) if depth and hasattr(value, "shape") else value


def value_html(reader: Reader, record: Record) -> Html:
    return tag("div.panel", bundle_html(bundles.bundle_of(glimpse(reader, record))))


def error_html(reader: Reader, record: Record) -> Html:
    stored = reader.stored_error(reader.origin(record))
    text = _CELL_FILE.sub("Cell", stored.text.rstrip()) if stored else reader.summary(record)
    return tag("div.panel.failed", tag("pre", as_on_a_terminal(text)))


def output_html(reader: Reader, events: Iterable[Event], labels: Mapping[int, str] | None, most: int) -> Html:
    """The last `most` characters of each stretch of text, and the latest displays. `labels` names the steps."""
    rows: list[Html] = []
    room = SHOWN_DISPLAYS
    stretches = [(key, list(same)) for key, same in itertools.groupby(events, lambda event: event[:2])]
    for place, ((kind, step), same) in reversed(list(enumerate(stretches))):
        if kind == OUTPUT:
            text = masked(b"".join(event.data for event in same).decode(errors="replace"))
            cut = "…" if len(text) > most else ""
            shown = tag("pre", cut + as_on_a_terminal(text[-most:]).rstrip("\n"))
        else:
            displays = []
            for event in reversed(same):
                if room > 0:
                    displays.append(bundle_html(bundles.unpack(event.data, reader.codec)))
                room -= len(event.data)
            shown = tag("div", displays[::-1] or tag("span.quiet", "An earlier display. Pick the step to see it."))
        goes_on = place > 0 and stretches[place - 1][0][1] == step
        rows.append(join(labels is not None and (tag("span") if goes_on else tag("code", labels[step])), shown))
    return tag("div.panel.tail", tag("div" if labels is None else "div.log", rows[::-1]))
