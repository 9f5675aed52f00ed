"""JSON for values that it carries unchanged, and a refusal for the rest."""

import json
from collections.abc import Callable
from typing import Any, Final

from nbtasks.exceptions import EncodeError

ATOMS: Final = frozenset({int, float, str, bool, type(None)})
_SMALL: Final = ATOMS - {str}
_KOMBU_TYPES: Final = frozenset(
    {"datetime.datetime", "datetime.date", "datetime.time", "decimal.Decimal", "uuid.UUID", "builtins.bytes"}
)
_ENVELOPE: Final = {"__type__", "__value__"}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().decode

_own_types: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {}


def register(marker: str, kind: type, write: Callable[[Any], Any], read: Callable[[Any], Any]) -> None:
    """Carry one of nbtasks' own types. kombu's table of types is shared with any Celery in the process."""
    _own_types[marker] = kind, write, read


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is list or kind is tuple:
        return value if ATOMS.issuperset(map(type, value)) else [_plain(item) for item in value]
    if kind is dict:
        for key in value:
            if type(key) is not str:
                raise EncodeError(f"JSON would turn the dict key {key!r:.40} into a string")
        if value.keys() == _ENVELOPE:
            raise EncodeError("JSON keeps dicts with just the keys __type__ and __value__ for its own use")
        return {key: _plain(item) for key, item in value.items()}
    if f"{kind.__module__}.{kind.__name__}" in _KOMBU_TYPES:
        from kombu.utils import json as kombu_json

        return _decode(kombu_json.dumps(value))
    for marker, (own, write, _) in _own_types.items():
        if isinstance(value, own):
            return {"__type__": marker, "__value__": _plain(write(value))}
    raise EncodeError(f"JSON cannot carry a value of type {kind.__name__} unchanged")


def _least_size(value: Any, seen: dict[int, int]) -> int:
    """Found without writing it out, which could fill the memory: JSON repeats a part each time that it is used."""
    kind = type(value)
    if kind is not list and kind is not tuple and kind is not dict:
        return len(value) if kind is str or kind is bytes else 1
    if id(value) not in seen:
        items = value.values() if kind is dict else value
        flat = _SMALL.issuperset(map(type, items))
        seen[id(value)] = len(value) + (0 if flat else sum([_least_size(item, seen) for item in items]))
    return seen[id(value)]


def dumps(value: Any, limit: int | None = None) -> bytes:
    """Raises OverflowError for a value that is sure to take more than `limit` bytes."""
    if type(value) is int and abs(value) < 1 << 63:
        return b"%d" % value
    try:
        if limit and _least_size(value, {}) > limit:
            raise OverflowError
        return _encode(_plain(value)).encode()
    except RecursionError:
        raise EncodeError("it is nested too deeply for JSON, or contains itself") from None
    except ValueError as error:
        raise EncodeError(f"JSON cannot carry it ({error})") from None


def _unwrap(item: dict[str, Any]) -> Any:
    if item.keys() != _ENVELOPE:
        return item
    if own := _own_types.get(item["__type__"]):
        return own[2](item["__value__"])
    from kombu.utils import json as kombu_json

    return kombu_json.object_hook(item)


def loads(data: bytes) -> Any:
    if data.isdigit():
        return int(data)
    return json.loads(data, object_hook=_unwrap) if b'"__type__"' in data else _decode(data.decode())
