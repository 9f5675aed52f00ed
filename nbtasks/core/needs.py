"""What a step needs and what a worker has: amounts by name, with memory in bytes."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, Final, NamedTuple, TypeAlias

from nbtasks.core import quantities

Amounts: TypeAlias = dict[str, float]
GivenAmounts: TypeAlias = Mapping[str, float | str]  # as people type them

CPU: Final = "cpu"
MEMORY: Final = "memory"
GPU: Final = "gpu"
VISIBLE_GPUS: Final = "CUDA_VISIBLE_DEVICES"

_NAME: Final = r"[A-Za-z][A-Za-z0-9_.-]{0,63}"
# As a name of the user's own, one of these would get no devices and no thread caps.
_MISSPELLINGS: Final = {
    **dict.fromkeys((CPU, "cpus", "core", "cores", "num_cpus"), CPU),
    **dict.fromkeys((MEMORY, "mem", "ram"), MEMORY),
    **dict.fromkeys((GPU, "gpus", "num_gpus"), GPU),
}
_LEAST_MEMORY: Final = 1 << 20


class DeclaredCapacity(NamedTuple):
    """All that a worker is told of its capacity. `nbtasks.core.capacity` finds the rest."""

    amounts: Mapping[str, float]
    visible_gpus: str | None  # CUDA_VISIBLE_DEVICES, if it is set


def declared_here(amounts: Mapping[str, float] | None) -> DeclaredCapacity:
    return DeclaredCapacity(dict(amounts or {}), os.environ.get(VISIBLE_GPUS))


def read_capacity(value: Any) -> Amounts:
    """On a command line or in the environment it is text, such as "gpu=2,memory=64GB"."""
    if isinstance(value, str):
        pairs = [word.partition("=") for word in value.split(",") if word.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("names with amounts, such as gpu=2,memory=64GB")
        value = {name.strip(): amount.strip() for name, _, amount in pairs}
    amounts = read_amounts(value)
    if amounts.get(GPU, 0) % 1:
        raise ValueError("amounts in which 'gpu' is a whole number")
    return amounts


def read_amounts(value: Any) -> Amounts:
    """Raises `ValueError`, as the readers in `quantities` do. A zero is kept, since it can replace another amount."""
    if not isinstance(value, Mapping):
        raise ValueError("a dict such as {'gpu': 1, 'memory': '8GB', 'cpu': 4}")
    for name in value:
        _check_name(name)
    return {name: _read_amount(name, value[name]) for name in sorted(value)}


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise ValueError("amounts whose names begin with a letter, and have up to 64 letters, digits, '_', '.' or '-'")
    meant = _MISSPELLINGS.get(name.lower(), name)
    if meant != name:
        raise ValueError(f"amounts that say {meant!r} in the place of {name!r}")


def _read_amount(name: str, value: Any) -> float:
    try:
        if value in (0, "0"):
            return 0
        if name == MEMORY:
            return _memory(value)
        if name == GPU:
            return _gpus(value)
        return quantities.amount(value)
    except ValueError as error:
        raise ValueError(f"amounts in which {name!r} is {error}") from None


def _memory(value: Any) -> int:
    size = quantities.size(value)
    if size < _LEAST_MEMORY:  # a bare 8 was not meant as bytes
        raise ValueError("a size of 1MB or more, such as '8GB'")
    return size


def _gpus(value: Any) -> float:
    count = quantities.amount(value)
    if count > 1 and count != int(count):
        raise ValueError("a whole number of devices, or a share of one such as 0.5")
    return count


def combined(of_task: Mapping[str, float] | None, of_send: Mapping[str, float] | None) -> Amounts | None:
    """What a step needs. The send's amounts replace the task's, name by name."""
    amounts = {**(of_task or {}), **(of_send or {})}
    return {name: amounts[name] for name in sorted(amounts) if amounts[name]} or None


def lacking(wanted: Mapping[str, float], has: Mapping[str, float]) -> Amounts:
    """Those of the wanted amounts that there is not enough of."""
    return {name: amount for name, amount in wanted.items() if amount > has.get(name, 0)}


def to_text(amounts: Mapping[str, float] | None) -> str:
    """The form that a store keeps. Equal needs have the same text."""
    return ",".join(f"{name}={amount}" for name, amount in sorted((amounts or {}).items()))


def from_text(text: str) -> Amounts:
    return read_amounts(dict(pair.split("=") for pair in text.split(",") if pair))


def as_typed(amounts: Mapping[str, float], is_capacity: bool = False) -> dict[str, float | str]:
    """As a person would write them. Memory is rounded so that a need which looks as if it fits does fit."""
    typed: dict[str, float | str] = {name: amount if amount % 1 else int(amount) for name, amount in amounts.items()}
    size = amounts.get(MEMORY, 0)
    if size:
        unit, name = (1 << 30, "GB") if size >= 1 << 30 else (1 << 20, "MB")
        # Reading "8.1GB" has moved it by up to half a byte.
        hundredths = math.floor((size + 0.5) * 100 / unit) if is_capacity else math.ceil((size - 0.5) * 100 / unit)
        typed[MEMORY] = f"{hundredths / 100:.12g}{name}"
    return typed


def describe(amounts: Mapping[str, float], is_capacity: bool = False) -> str:
    """Such as "gpu=1, memory=8GB"."""
    return ", ".join(f"{name}={amount}" for name, amount in as_typed(amounts, is_capacity).items())
