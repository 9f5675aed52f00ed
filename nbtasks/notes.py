"""A step's progress, as it is logged."""

from typing import Any, NamedTuple

from nbtasks.codec.values import join_parts, split_parts


class Progress(NamedTuple):
    state: str = "PROGRESS"
    current: float | None = None
    total: float | None = None
    label: str = ""
    meta: bytes = b""  # what `update_state` was given, encoded as a result

    def pack(self) -> bytes:
        return join_parts(self[:4], [self.meta])

    @classmethod
    def unpack(cls, data: bytes) -> "Progress":
        (state, current, total, label), (meta,) = split_parts(data)
        return cls(str(state), as_number(current), as_number(total), str(label), meta)


def as_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return int(number) if number.is_integer() else number
