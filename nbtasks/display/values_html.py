"""Values, errors and output as HTML."""

import base64
from collections.abc import Sequence

from markupsafe import Markup

from nbtasks.codec.bundles import RASTER
from nbtasks.display.markup import join, sends, tag
from nbtasks.display.snapshot import Bundle, Failure, OutputBlock
from nbtasks.display.words import as_on_a_terminal, encodable


def bundle_html(bundle: Bundle) -> Markup:
    """The bundle is one that this process made, or that `bundles.unpack` has vetted."""
    text = bundle["text/plain"]
    if "text/html" in bundle:
        return Markup(f'<div class="jp-RenderedHTMLCommon">{encodable(bundle["text/html"])}</div>')
    if "image/svg+xml" in bundle:
        return _image("image/svg+xml", base64.b64encode(encodable(bundle["image/svg+xml"]).encode()).decode(), text)
    for mime in RASTER:
        if mime in bundle:
            return _image(mime, bundle[mime], text)
    return tag("pre", bundle.get("text/markdown") or bundle.get("text/latex") or text)


def _image(mime: str, encoded: str, description: str) -> Markup:
    return tag("div", tag("img", src=f"data:{mime};base64,{encoded}", alt=description[:200]))


def step_link(number: int, label: str) -> Markup:
    return tag("code", label, title=label, **sends({"step": number}))


def result_html(bundle: Bundle) -> Markup:
    return tag("div.panel", bundle_html(bundle))


def failure_html(failure: Failure) -> Markup:
    """The message comes first, since a library's frames can fill the screen."""
    parts = [tag("pre.message", as_on_a_terminal(failure.message))]
    if failure.traceback:
        parts.append(tag("pre.traceback", as_on_a_terminal(failure.traceback)))
    return tag("div.panel.failed", parts)


def output_html(blocks: Sequence[OutputBlock], labelled: bool) -> Markup:
    if not labelled:
        return tag("div.panel.tail", tag("div", list(map(_block, blocks))))
    rows = []
    previous = None
    for block in blocks:
        if block.number == previous:
            rows.append(join(tag("span"), _block(block)))
        else:
            rows.append(join(step_link(block.number, block.label), _block(block)))
        previous = block.number
    return tag("div.panel.tail", tag("div.log", rows))


def _block(block: OutputBlock) -> Markup:
    if block.text is not None:
        return tag("pre", block.text)
    if not block.displays:
        return tag("div.quiet", "An earlier display, left out for its size.")
    return tag("div", list(map(bundle_html, block.displays)))
