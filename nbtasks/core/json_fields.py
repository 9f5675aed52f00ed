"""Small JSON objects that most sends write just as the one before did."""

import functools
import json
from typing import Any, Final

_encode: Final = json.JSONEncoder(separators=(",", ":")).encode


def write_fields(fields: list[tuple[str, Any]]) -> str:
    try:
        return _written(*fields)
    except TypeError:  # one is a list or a dict
        return _encode(dict(fields))


@functools.lru_cache(maxsize=256)
def _written(*fields: tuple[str, Any]) -> str:
    return _encode(dict(fields))
