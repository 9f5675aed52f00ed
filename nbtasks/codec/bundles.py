"""An object's rich forms as a MIME bundle, and a bundle as a step's note."""

import base64
import contextlib
import io
import json
import pprint
import re
import sys
from typing import Any, Final

from nbtasks.codec.values import Codec
from nbtasks.core.credentials import masked
from nbtasks.core.reprs import brief, format_size
from nbtasks.exceptions import DecodeError

PURPOSE: Final = b"display"
LARGEST: Final = 4 << 20
LONGEST_TEXT: Final = 10_000
RASTER: Final = ("image/png", "image/jpeg")
_METHODS: Final = {
    "text/html": "_repr_html_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
}


def is_figure(value: Any) -> bool:
    figures = sys.modules.get("matplotlib.figure")
    return bool(figures and isinstance(value, figures.Figure))


def bundle_of(value: Any) -> dict[str, str]:
    """IPython's display protocol, without IPython, which an executor should not have to import."""
    found: dict[str, Any] = {}
    if is_figure(value):
        value.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
        found["image/png"] = file.getvalue()
    elif not isinstance(value, type):
        whole = _ask(value, "_repr_mimebundle_", include=None, exclude=None)
        found = dict(whole) if isinstance(whole, dict) else {}
        found.update({mime: _ask(value, method) for mime, method in _METHODS.items() if mime not in found})
    return normalized({**found, "text/plain": found.get("text/plain") or text_of(value)})


def _ask(value: Any, method: str, **options: Any) -> Any:
    """A form that fails leaves the others. One may come with metadata."""
    with contextlib.suppress(Exception):
        answer = getattr(value, method)(**options)
        return answer[0] if isinstance(answer, tuple) else answer


def text_of(value: Any) -> str:
    if isinstance(value, str | bytes | list | tuple | dict | set) and len(value) > LONGEST_TEXT:
        return f"{brief(value)} of length {len(value):,}"
    try:
        text = repr(value)
        safe = masked(text)
        if len(text) >= LONGEST_TEXT or safe != text:  # pprint may break a credential over two lines
            return safe
        return pprint.pformat(value, width=100, compact=True, sort_dicts=False)
    except Exception:
        return brief(value)


def normalized(forms: dict[str, Any]) -> dict[str, str]:
    """Only the kinds that a view can show, as text, and of bounded size."""
    known = {
        mime: base64.b64encode(form).decode() if isinstance(form, bytes) and mime in RASTER else form
        for mime, form in forms.items()
        if mime in _METHODS and isinstance(form, str | bytes)
    }
    bundle = {mime: form if mime in RASTER else masked(form) for mime, form in known.items() if isinstance(form, str)}
    text = masked(str(forms.get("text/plain", "")))
    text = text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"
    if sum(map(len, bundle.values())) > LARGEST:
        return {"text/plain": f"{text}\n[Its rich form is over {format_size(LARGEST)}, and was left out.]"}
    return {**bundle, "text/plain": text}


def pack(bundle: dict[str, str], codec: Codec) -> bytes:
    return codec.encrypt(PURPOSE, json.dumps(bundle).encode())


def unpack(data: bytes, codec: Codec) -> dict[str, str]:
    """Markup can run code in the notebook, so it is kept only where a pickle would be loaded."""
    try:
        data, trusted = codec.verify(PURPOSE, data)
        bundle = normalized(dict(json.loads(data)))
    except (DecodeError, ValueError, TypeError) as error:
        return {"text/plain": f"[A display was left out: {error}]"}
    return {
        mime: form
        for mime, form in bundle.items()
        if (re.fullmatch(r"[A-Za-z0-9+/=\n]*", form) if mime in RASTER else trusted or mime == "text/plain")
    }
