"""The names of the positional parameters of a group's tasks, which its join keeps for `table()`.

A later kernel may not have those tasks, or may have them with other parameters.
"""

import json
from collections.abc import Mapping
from typing import Final

from nbtasks.codec.values import Codec

_PURPOSE: Final = b"parameter names"


def pack_names(names_by_task: Mapping[str, list[str]], codec: Codec) -> str:
    return codec.encrypt(_PURPOSE, json.dumps(names_by_task, separators=(",", ":")).encode()).hex()


def unpack_names(text: str | None, codec: Codec) -> dict[str, list[str]]:
    if text is None:
        return {}
    return dict(json.loads(codec.decrypt(_PURPOSE, bytes.fromhex(text))))
