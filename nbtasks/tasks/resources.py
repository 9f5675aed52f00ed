"""Values that cannot travel, or are costly to make, and are built once in each executor."""

import concurrent.futures
import contextlib
import functools
import inspect
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, cast

from nbtasks.codec import classes
from nbtasks.codec.fingerprint import CannotFingerprint, Fingerprinter, code_version
from nbtasks.codec.pickling import is_importable
from nbtasks.core.forks import fork_safe_lock
from nbtasks.exceptions import EncodeError
from nbtasks.tasks.files.sources import Sources
from nbtasks.tasks.files.watching import current_watches
from nbtasks.tasks.request import running_request

P = ParamSpec("P")
R = TypeVar("R")


class _Version(NamedTuple):
    digest: bytes
    tokens: tuple[str, ...]  # of the classes that the function reaches


class _Key(NamedTuple):
    name: tuple[str, str, bool]
    version: _Version
    arguments: Any


class _Built(NamedTuple):
    value: Any
    pinned: list[type]
    sources: Sources
    when: float


_built: dict[_Key, _Built] = {}
_building: dict[_Key, concurrent.futures.Future[None]] = {}  # async ones, for other callers to wait on
_build_locks: "weakref.WeakValueDictionary[_Key, threading.RLock]" = weakref.WeakValueDictionary()  # for the others
_lock = fork_safe_lock()  # for these tables; never held during a build, which may wait for threads that need it

# An executor sets these two. What a build changes in the process has to last as long as its value does.
around_build: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
modules_revision = 0  # goes up when the globals of the user's modules may have been changed


@functools.lru_cache(maxsize=64)
def _code_version(function: Callable[..., Any], revision: int) -> bytes:
    return code_version(function).encode()


def _is_outdated(built: _Built) -> bool:
    """A cached step and a resumed run vouch for the files behind their results, so they need them as they are now."""
    request = running_request()
    resumed = request.attempt.context.resumed if request and request.attempt else None
    if any(watch.is_cached for watch in current_watches()) or (resumed and resumed > built.when):
        return built.sources.have_changed()
    return False


class resource(Generic[P, R]):
    """Decorates a function whose value each process builds once and keeps: a connection, a model, a token.

    Call it where the value is needed. It is built again when its code, or a global that it reads, changes.
    For an `async def` function, await the call.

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
            return _Version(b"%d %s" % (id(self.function), _code_version(self.function, modules_revision)), ())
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
        key = _Key(name, self._version(), (args, tuple(sorted(kwargs.items()))))
        if inspect.iscoroutinefunction(self.function):
            return cast(R, self._get_async(key, args, kwargs))
        return cast(R, self._get(key, args, kwargs))

    def _get(self, key: _Key, args: Any, kwargs: Any) -> Any:
        with _lock:
            built = self._kept(key)
            if built:
                return built.value
            build_lock = _build_locks.setdefault(key, fork_safe_lock())
        with build_lock:
            with _lock:
                built = self._kept(key)
            if built:  # by the thread that it waited for
                return built.value
            with Sources(self.function, args, kwargs) as sources, around_build():
                value = self.function(*args, **kwargs)
            with _lock:
                return self._keep(key, value, sources).value

    async def _get_async(self, key: _Key, args: Any, kwargs: Any) -> Any:
        import asyncio

        while True:
            with _lock:
                built = self._kept(key)
                if built:
                    return built.value
                other = _building.get(key)
                if other is None:
                    mine = _building[key] = concurrent.futures.Future()
                    mine.set_running_or_notify_cancel()  # so that a waiter's cancellation does not end it
                    break
            await asyncio.wrap_future(other)
        try:
            with Sources(self.function, args, kwargs) as sources, around_build():
                value = await cast(Any, self.function(*args, **kwargs))
            with _lock:
                return self._keep(key, value, sources).value
        finally:
            del _building[key]
            mine.set_result(None)

    def _kept(self, key: _Key) -> _Built | None:
        built = _built.get(key)
        if built and not _is_outdated(built):
            built.sources.count_as_read()
            return built
        _built.pop(key, None)  # it may hold a lock or memory that the new one needs
        if "<" not in self.__qualname__:  # an edited resource lets go of its old value first
            for old in [other for other in _built if other.name == key.name and other.version != key.version]:
                del _built[old]
        return None

    def _keep(self, key: _Key, value: Any, sources: Sources) -> _Built:
        pinned = self._pin(key.version) if running_request() else []
        built = _built[key] = _Built(value, pinned, sources, time.time())
        sources.count_as_read()
        return built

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
