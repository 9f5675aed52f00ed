"""The server's address, each thread's connection to it, and what its errors mean."""

import math
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Final
from urllib.parse import urlsplit

import hiredis
import redis
from redis import exceptions
from redis.connection import PythonRespSerializer

from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.store.pieces import pieces, pieces_by_size
from nbtasks.store.redis import formats
from nbtasks.store.redis.layout import WAITER_SIZE

LONGEST_SLEEP: Final = 1.0  # a wake-up is lost with an executor that dies on receiving it
TIMEOUT: Final = 4.0
CHUNK: Final = 1 << 20  # a socket's timeout is for a whole write
TRANSIENT_ERRORS: Final = (
    "BUSY",
    "MISCONF",
    "MASTERDOWN",
    "NOREPLICAS",
    "UNBLOCKED",
)  # with no class in redis-py

# Unlike hiredis, this packer passes a memoryview on as it is.
_ZERO_COPY: Final[Any] = PythonRespSerializer(CHUNK, encode=lambda word: word)


class FullError(StoreUnavailableError):
    """The server has refused a write for want of memory."""


def command(*words: bytes) -> bytes:
    """One command, ready to be sent."""
    packed: bytes = hiredis.pack_command(words)  # type: ignore[arg-type]  # its stub allows only one word
    return packed


def upload(key: bytes, data: Any, seconds: int) -> list[Any]:
    """The parts of a command that sets an absent key for a while, with no copy of `data`."""
    try:
        view = memoryview(data).cast("B")
    except TypeError:  # it makes its bytes only when they are needed
        view = memoryview(bytes(data))
    parts = _ZERO_COPY.pack(b"SET", key, view, b"NX", b"EX", b"%d" % seconds)
    return [chunk for part in parts for chunk in pieces(part, CHUNK)]


def parse_info(info: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in info.decode(errors="replace").splitlines() if ":" in line)


def _verify_as_asked(options: dict[str, Any]) -> None:
    """redis-py 5 checks the host's name only if it is told to. Celery's URLs say CERT_NONE where it says none."""
    wanted = options["ssl_cert_reqs"] = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    options["ssl_check_hostname"] = wanted != "none" and options.get("ssl_check_hostname", True)


def _parse(url: str) -> dict[str, Any]:
    url = url.replace("redis+socket://", "unix://", 1)
    parts = urlsplit(url)
    if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
        raise ValueError  # a piece of the password would be taken for the host
    options: dict[str, Any] = redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
    if "virtual_host" in options:  # Celery's spelling
        options["db"] = int(options.pop("virtual_host"))
    if parts.scheme != "unix":
        options.setdefault("socket_keepalive", True)
        int(parts.path.strip("/") or 0)  # redis-py would take a mistyped database for the first
    if parts.scheme == "rediss":
        _verify_as_asked(options)
    options.setdefault("socket_connect_timeout", TIMEOUT)
    options["socket_timeout"] = options.get("socket_timeout", TIMEOUT) + LONGEST_SLEEP
    return options | {"protocol": 2, "decode_responses": False}


def start_of_keys(prefix: str) -> bytes:
    """No prefix's keys begin with another's."""
    return prefix.replace("%", "%25").replace("/", "%2F").encode() + b":/"


class Server:
    """A Redis server and a key prefix there. Hands each thread its session."""

    def __init__(self, url: str, prefix: str) -> None:
        self.prefix = start_of_keys(prefix)
        self._local = threading.local()
        try:
            self._options = _parse(url)
            self._kind = self._options.pop("connection_class", redis.Connection)
            self.connection()
        except (ValueError, TypeError, redis.RedisError):
            self._options = {}
        if not self._options:  # raised here, where it does not carry an error that quotes the URL
            raise StoreError(
                "The Redis URL cannot be used. Write it as redis://user:password@host:6379/0, rediss://… or "
                "unix:///path, with only redis-py's connection options, and percent-encode the password."
            )
        parts = urlsplit(url)
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def connection(self) -> Any:
        return self._kind(**self._options)

    def session(self) -> "Session":
        session: Session | None = getattr(self._local, "session", None)
        if session is None or session.pid != os.getpid():
            session = self._local.session = Session(self)
        return session

    def close(self) -> None:
        # Another thread may be inside a call, so its session closes when the thread lets go of it.
        self._local = threading.local()

    def explain(self, error: Exception) -> StoreError:
        said, where = str(error).rstrip("."), f"Redis at {self.location}"
        password = self._options.get("password")
        if password:
            said = said.replace(password, "***")
        if isinstance(error, exceptions.AuthenticationError | exceptions.AuthenticationWrongNumberOfArgsError):
            return StoreError(f"{where} refused the login. Check the user name and the password in the URL.")
        if isinstance(error, exceptions.NoPermissionError) or "The user executing the script" in said:
            return StoreError(
                f"{where} denied access: {said}. Give its user the keys ~{self.prefix.decode()}* and the commands "
                "+@all -@admin -@dangerous +info."
            )
        if "certificate is not valid for" in said:
            return StoreError(
                f"{where} is not trusted: {said}. Give the URL a host name that is in its certificate or, if any "
                "certificate from its authority will do, ?ssl_check_hostname=false."
            )
        if "CERTIFICATE_VERIFY_FAILED" in said:
            return StoreError(f"{where} is not trusted: {said}. Name its authority with ?ssl_ca_certs=FILE.")
        if isinstance(error, exceptions.OutOfMemoryError):
            return FullError(f"{where} is full. Raise its maxmemory, or forget some runs.")
        transient = exceptions.ConnectionError | exceptions.TimeoutError | exceptions.ReadOnlyError
        if isinstance(error, transient | exceptions.MasterDownError) or str(error).startswith(TRANSIENT_ERRORS):
            return StoreUnavailableError(f"{where} cannot be used for now: {said}.")
        return StoreError(f"{where} refused a command: {said}.")

    def check(self, info: bytes) -> None:
        """Refuse a server that cannot keep the store's promises, going by its reply to INFO."""
        facts = parse_info(info)
        where, version, policy = f"Redis at {self.location}", facts["redis_version"], facts.get("maxmemory_policy", "")
        if int(version.split(".")[0]) < 7:
            raise StoreError(f"{where} is version {version}. Use Redis 7.0 or later, or Valkey.")
        if facts.get("cluster_enabled") == "1":
            raise StoreError(f"{where} is part of a cluster. Use a server with cluster mode off.")
        if policy.startswith("allkeys") and facts.get("maxmemory") != "0":
            raise StoreError(
                f"{where} has maxmemory-policy {policy}, so it could drop an unfinished run. "
                "Set that to noeviction, or to one of the volatile policies."
            )


class Session:
    """One thread's connection, and the name by which scripts wake it up (`waiter`)."""

    def __init__(self, server: Server) -> None:
        self.pid = os.getpid()
        self.waiter = os.urandom(WAITER_SIZE // 2).hex().encode()
        self.wake_key = server.prefix + b"bell:" + self.waiter
        self.expects: tuple[str, int, float] = "", 0, 0  # the step whose end wakes it, and until when to rely on it
        self.serial = 0
        self.unanswered: object = None  # the last call that must not be done twice, until its reply has come
        self._explain, self._check, self._format_key = server.explain, server.check, server.prefix + b"format"
        self._location = server.location
        self._connection = server.connection()
        self._is_ready = False

    def ask(self, request: bytes, sleep: float = 0, wake_key: bytes = b"") -> Any:
        """Send a command and return its reply. With `sleep`, the server first waits that long for a wake-up."""
        if sleep <= 0:
            return self.exchange((request,), 1)[0]
        sleep, self.expects = math.ceil(min(sleep, LONGEST_SLEEP) * 1000) / 1000, ("", 0, 0)
        block = command(b"BZPOPMIN", wake_key or self.wake_key, b"%.4f" % (sleep + 1e-4))  # zero would be forever
        return self.exchange((block + request,), 2, sleep)[1]

    def ask_all(self, requests: Iterable[bytes]) -> list[Any]:
        """Pipeline commands. The server holds the replies until all are sent, so a long list is split."""
        replies = []
        for some in pieces_by_size(requests, len, CHUNK):
            replies += self.exchange((b"".join(some),), len(some))
        return replies

    def exchange(self, parts: Sequence[Any], count: int, sleep: float = 0) -> list[Any]:
        """Send `count` commands and return their replies. Lets `NoScriptError` through."""
        while True:
            was_ready, self._is_ready = self._is_ready, False  # whatever interrupts it, no reply is left for the next
            try:
                if not was_ready:
                    self._connect()
                replies = self._send(parts, count, sleep)
            except exceptions.NoScriptError:
                raise
            except redis.RedisError as error:
                if was_ready and isinstance(error, exceptions.ConnectionError):
                    continue
                failure = self._explain(error)
            except BaseException:
                self._connection.disconnect()  # or a blocked command's successor would still be run
                raise
            else:
                self._is_ready = True
                return replies
            self._connection.disconnect()
            raise failure

    def _connect(self) -> None:
        self._connection.disconnect()
        info, found_format = self._send((command(b"INFO") + command(b"GET", self._format_key),), 2, 0)
        self._check(info)
        if formats.needs_upgrade(found_format):
            [found_format] = self._send((command(b"EVAL", formats.UPGRADE, b"1", self._format_key),), 1, 0)
        formats.check_format(found_format, self._location)

    def _send(self, parts: Iterable[Any], count: int, sleep: float) -> list[Any]:
        connection = self._connection
        connection.send_packed_command(parts, check_health=False)
        # An idle server notices a timeout only ten times a second, or when it is spoken to.
        is_late = 0 < sleep < LONGEST_SLEEP and not connection.can_read(sleep + 0.002)
        if is_late:
            connection.send_packed_command((command(b"PING"),), check_health=False)
        replies = [connection.read_response() for _ in range(count)]
        if is_late:
            connection.read_response()
        return replies
