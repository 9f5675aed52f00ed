"""What one attempt read and wrote, as it is stored among its step's notes."""

import json
import socket
import zlib
from dataclasses import dataclass, field
from typing import Any, Final

from nbtasks.codec.values import Codec
from nbtasks.store.records import FILES
from nbtasks.tasks.files.stamps import Stamp
from nbtasks.tasks.request import Attempt

_PURPOSE: Final = b"list of files"


@dataclass
class Usage:
    read: dict[str, Stamp] = field(default_factory=dict)  # as each was before it was read
    listings: dict[str, list[str]] = field(default_factory=dict)  # what each pattern matched
    written: dict[str, Stamp] = field(default_factory=dict)  # as the step left each
    covers_native: bool = False  # whether it also has what native code may have read and written
    host: str = field(default_factory=socket.gethostname)

    def pack(self, codec: Codec) -> bytes:
        return codec.encrypt(_PURPOSE, compressed(vars(self)))

    @classmethod
    def unpack(cls, data: bytes, codec: Codec) -> "Usage":
        return cls.from_json(decompressed(codec.decrypt(_PURPOSE, data)))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Usage":
        return cls(**{**stored, "read": stamps(stored["read"]), "written": stamps(stored["written"])})


def stamps(stored: dict[str, Any]) -> dict[str, Stamp]:
    return {path: Stamp(*stamp) for path, stamp in stored.items()}


def compressed(value: Any) -> bytes:
    return b"z" + zlib.compress(json.dumps(value).encode(), 1)


def decompressed(data: bytes) -> Any:
    try:
        return json.loads(zlib.decompress(data[1:]))
    except zlib.error as error:
        raise ValueError(error) from None


def note_usage(attempt: Attempt, usage: Usage) -> None:
    attempt.notes.append((FILES, usage.pack(attempt.codec)))
