"""Values that cannot travel, or are costly to make, and are built once in each executor."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from nbtasks.codec import classes
from nbtasks.codec.fingerprint import CannotFingerprint, Fingerprinter
from nbtasks.codec.pickling import is_importable
from nbtasks.core.forks import fork_safe_lock
from nbtasks.exceptions import EncodeError
from nbtasks.tasks import files
from nbtasks.tasks.request import running_request

P = ParamSpec("P")
R = TypeVar("R")


class _Version(NamedTuple):
    digest: bytes
    tokens: tuple[str, ...]  # of the classes that the function reaches


class _Built(NamedTuple):
    value: Any
    pinned: list[type]
    read: dict[str, files.Status]  # the files that it was made from


_built: dict[tuple[Any, _Version, Any], _Built] = {}  # by name, version and arguments
_lock = fork_safe_lock()


class resource(Generic[P, R]):
    """Decorates a function whose value each process builds once and keeps: a connection, a model, a token.

    Call it where the value is needed. It is built again when its code, or a global that it reads, changes.

    Args:
        function: Builds the value. Each set of arguments has a value of its own.

    Example:
        >>> @resource
        ... def prices():
        ...     return {"tea": 3}
        >>> prices() is prices()
        True
    """

    __qualname__: str

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.version: _Version | None = None  # fixed once it has travelled

    def _version(self) -> _Version:
        if self.version is not None:
            return self.version
        if is_importable(self):
            return _Version(b"%d" % id(self.function), ())
        reach = Fingerprinter()
        try:
            return _Version(reach.digest(self.function), tuple(map(classes.token_of, reach.classes)))
        except CannotFingerprint as failure:
            raise EncodeError(
                f"the resource {self.__qualname__} reads a global that cannot be sent ({failure.__cause__}). "
                "Build that inside the function."
            ) from None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        name = self.__module__, self.__qualname__, self.version is None
        version = self._version()
        key = name, version, (args, tuple(sorted(kwargs.items())))
        with _lock:
            # A cached step records which files its result came from, so the value has to be of them as they are.
            cached_step = files.watched.get()
            if key not in _built or (cached_step is not None and not files.are_unchanged(_built[key].read)):
                if "<" not in self.__qualname__:  # an edited resource lets go of its old value first
                    for old in [other for other in _built if other[0] == name and other[1] != version]:
                        del _built[old]
                _built[key] = self._build(version, args, kwargs)
            if cached_step is not None:
                cached_step.update(_built[key].read)
            value: R = _built[key].value
        return value

    def _build(self, version: _Version, args: Any, kwargs: Any) -> _Built:
        if not running_request():
            return _Built(self.function(*args, **kwargs), [], {})
        reach = Fingerprinter(paths=True)
        opened = files.Opened()
        with contextlib.suppress(CannotFingerprint):
            reach.digest([args, kwargs, self.function])
        named = files.named_files(reach.texts, False)
        watching = files.watch(opened)
        try:
            value = self.function(*args, **kwargs)
        finally:
            files.watched.reset(watching)
        read = {path: status for path, status in {**named, **opened}.items() if status is not None}
        return _Built(value, self._pin(version), read)

    def _pin(self, version: _Version) -> list[type]:
        """Later steps have to see the value as an instance of their own classes."""
        loaded = {classes.token_of(cls): cls for cls in (classes.scope.get() or {}).values()}
        own = {token: loaded[token] for token in version.tokens if token in loaded}
        classes.pinned.update(own)
        return list(own.values())

    def _fingerprint_parts_(self) -> Any:
        return [self.function]

    def __reduce__(self) -> Any:
        if is_importable(self):
            return self.__qualname__
        return object.__new__, (resource,), {**vars(self), "version": self._version()}

    def __repr__(self) -> str:
        return f"<resource {self.__qualname__}>"
