"""Errors that the engine itself reports. They need no secret, blobs or pickling, so a supervisor can write them."""

import json
from typing import Any, Final

from nbtasks.core.credentials import masked

LONGEST_TEXT: Final = 1 << 16


def error_record(error: BaseException) -> dict[str, Any]:
    try:
        message = masked(str(error))[:LONGEST_TEXT]
    except BaseException:
        message = "<the exception's str() failed>"
    kind = type(error)
    return {"module": kind.__module__, "type": kind.__qualname__, "message": message, "args": ""} | {
        "notes": [],
        "caused": False,
        "frames": [],
        "pickle": None,
        "class": None,
    }


def plain_error(error: BaseException) -> bytes:
    """A stored error with one record and no parts: see `nbtasks.codec.errors`."""
    return b"m%s\n" % json.dumps([[error_record(error)]]).encode()
