"""A step's output, progress and metrics, as they are logged."""

import json
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from nbtasks.codec.values import Codec, join_parts, split_parts
from nbtasks.core.credentials import masked
from nbtasks.exceptions import TrustError

_OUTPUT: Final = b"output"
_PROGRESS: Final = b"progress"
_METRICS: Final = b"metrics"


def pack_output(text: str, codec: Codec) -> bytes:
    return codec.encrypt(_OUTPUT, masked(text).encode())


def unpack_output(data: bytes, codec: Codec) -> bytes:
    try:
        return codec.decrypt(_OUTPUT, data)
    except TrustError as error:
        return f"[{error}]\n".encode()


class Progress(NamedTuple):
    state: str = "PROGRESS"
    current: float | None = None
    total: float | None = None
    label: str = ""
    meta: bytes = b""  # what `update_state` was given, encoded as a result

    def pack(self, codec: Codec) -> bytes:
        header = self.state, self.current, self.total, masked(self.label)
        return codec.encrypt(_PROGRESS, join_parts(header, [self.meta]))

    @classmethod
    def unpack(cls, data: bytes, codec: Codec) -> "Progress":
        try:
            data = codec.decrypt(_PROGRESS, data)
        except TrustError:  # a reader with no secret can still follow the run's states
            return cls("STARTED")
        (state, current, total, label), (meta,) = split_parts(data)
        return cls(str(state), as_number(current), as_number(total), str(label), meta)


class MetricsBatch(NamedTuple):
    """Some of the rows that an attempt has recorded. One that was stored twice is known by `writer` and `first`."""

    token: int  # of the attempt's claim
    earlier_tries: int  # since the send, or the last resume
    writer: int  # the process: the executor, or a child that it forked
    first: int  # how many rows the writer had recorded before these
    rows: Sequence[dict[str, Any]]

    def pack(self, codec: Codec) -> bytes:
        return codec.encrypt(_METRICS, json.dumps(self, separators=(",", ":")).encode())

    @classmethod
    def unpack(cls, data: bytes, codec: Codec) -> "MetricsBatch":
        return cls(*json.loads(codec.decrypt(_METRICS, data)))


def as_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return int(number) if number.is_integer() else number
