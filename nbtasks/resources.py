"""Values that cannot travel, or are costly to make, and are built once in each executor."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from nbtasks.codec.fingerprint import Doubt, Fingerprinter
from nbtasks.codec.pickling import is_importable
from nbtasks.exceptions import EncodeError

P = ParamSpec("P")
R = TypeVar("R")

_built: dict[tuple[str, bytes, Any], Any] = {}  # by name, version and arguments
_lock = threading.RLock()


class resource(Generic[P, R]):
    """Decorates a function whose value each process builds once and keeps: a connection, a model, a token.

    Call it where the value is needed. It is built again when its code, or a global that it reads, changes.
    """

    __qualname__: str

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.version: bytes | None = None  # fixed once it has travelled

    def _version(self) -> bytes:
        if self.version is not None:
            return self.version
        if is_importable(self):
            return b"%d" % id(self.function)
        try:
            return Fingerprinter().digest(self.function)
        except Doubt as doubt:
            raise EncodeError(
                f"the resource {self.__qualname__} reads a global that cannot be sent ({doubt.__cause__}). "
                "Build that inside the function."
            ) from None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        name = f"{self.__module__}.{self.__qualname__}"
        key = name, self._version(), (args, tuple(sorted(kwargs.items())))
        with _lock:
            if key not in _built:
                if "<locals>" not in name:  # an edited resource lets go of its old value first
                    for old in [other for other in _built if other[0] == name and other[1] != key[1]]:
                        del _built[old]
                _built[key] = self.function(*args, **kwargs)
            value: R = _built[key]
        return value

    def fingerprint_parts(self) -> Any:
        return [self.function]

    def __reduce__(self) -> Any:
        if is_importable(self):
            return self.__qualname__
        return object.__new__, (resource,), {**vars(self), "version": self._version()}

    def __repr__(self) -> str:
        return f"<resource {self.__qualname__}>"
