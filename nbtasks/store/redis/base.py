"""What all parts of the Redis store work with."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from redis.exceptions import NoScriptError

from nbtasks.exceptions import DuplicateIdError, ResumeError, StoreUnavailableError, UnknownResultError
from nbtasks.store.redis.connection import Server, command
from nbtasks.store.redis.layout import name, text
from nbtasks.store.redis.memory import LARGE, read_memory
from nbtasks.store.redis.scripts import script

logger = logging.getLogger("nbtasks.store")


class MissingBlobsError(Exception):
    """A script did nothing, for want of the blobs at these positions."""


def _refusal(reason: bytes, detail: Any, first_argument: bytes) -> Exception:
    if reason == b"missing":
        return MissingBlobsError(*detail)
    which = text(detail or first_argument)
    return {
        b"duplicate": DuplicateIdError(f"The id {which!r} was sent before. Send a clone(), which drops fixed ids."),
        b"unknown": UnknownResultError(f"The store has no run {which}."),
        b"given up": StoreUnavailableError(f"Run {which} was given up while it was being written. Send it again."),
        b"paused": StoreUnavailableError(f"Run {which} is being resumed. Try again in a moment."),
        b"not paused": ResumeError(f"Run {which} was cancelled while it was being resumed. Resume it again."),
    }[reason]


class RedisBase:
    """The server, and the ways to send it commands and to call scripts."""

    def __init__(self, url: str, prefix: str, clock: Callable[[], float] | None = None) -> None:
        """Connects at the first call. `clock` replaces the server's, for tests."""
        self._server = Server(url, prefix)
        self._prefix = self._server.prefix
        self._clock = clock
        self.location = self._server.location

    def _ask(self, verb: bytes, key: bytes, *words: bytes) -> Any:
        return self._server.session().ask(command(verb, self._prefix + key, *words))

    def _ask_all(self, verb: bytes, requests: Iterable[Sequence[bytes]]) -> list[Any]:
        """Pipeline one command for each request, which is a key and the words after it."""
        return self._server.session().ask_all(command(verb, self._prefix + key, *words) for key, *words in requests)

    def _call(self, operation: str, *words: bytes, once: bool = False, sleep: float = 0, wake_key: bytes = b"") -> Any:
        """Run an operation of a script. With `once`, repeating it after a failure does not do it twice."""
        session, (sha, source) = self._server.session(), script(operation)
        if once and session.unanswered != (operation, words):
            session.unanswered = operation, words
            session.serial += 1
        now = serial = b""
        if self._clock:
            now = b"%r" % self._clock()
        if once:
            serial = b"%d" % session.serial
        arguments = b"0", operation.encode(), self._prefix, now, session.waiter, serial, *words
        try:
            reply = session.ask(command(b"EVALSHA", sha, *arguments), sleep, wake_key)
        except NoScriptError:
            reply = session.ask(command(b"EVAL", source, *arguments))
        if once:
            session.unanswered = None
        refusal, result, *set_aside = reply
        for damaged in set_aside:
            logger.error("Set aside malformed data in %s: %r", self.location, text(damaged))
        if refusal:
            raise _refusal(refusal, result, words[0])
        return result

    def _check_room(self, inline: int, blobs: Mapping[str, Any]) -> None:
        """Refuse a large write that would not fit. `inline` is its size without the blobs."""
        sizes = {digest: len(data) for digest, data in blobs.items() if data is not None}
        if inline + sum(sizes.values()) <= LARGE:
            return
        memory = read_memory(self._server.session().ask(command(b"INFO", b"memory")), self.location)
        needed = inline + memory.room_for(sizes.values())
        memory.refuse_if_never_fits(needed)
        if memory.lacks_room_for(needed):
            stored = self._ask_all(b"EXISTS", [[b"blob:" + name(digest)] for digest in sizes])
            missing = [size for size, is_stored in zip(sizes.values(), stored, strict=True) if not is_stored]
            needed = inline + memory.room_for(missing)
            if memory.lacks_room_for(needed):
                raise memory.too_full_for(needed)
