"""From an app's settings to an open store."""

import errno
import functools
import gc
import hashlib
import logging
import os
import re
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple, cast
from urllib.parse import unquote

from nbtasks.core.celery_settings import KEY_PREFIX, transport_options
from nbtasks.core.routing import Binding, Router
from nbtasks.core.settings import TRANSPORT_OPTIONS, Settings, checked
from nbtasks.exceptions import ConfigurationError, StoreUnavailableError
from nbtasks.store.contract import Store
from nbtasks.store.records import Relay

REDIS: Final = ("redis", "rediss", "unix", "redis+socket")
AMQP: Final = ("amqp", "amqps", "pyamqp")
DEFAULT_PREFIX: Final = "nbtasks"  # not the app's name, which a worker with no -A does not know
LONG_OUTAGE: Final = 10.0

Patience = float | Callable[[], float]  # seconds, or what gives them, for a setting that may change


class Address(NamedTuple):
    """All that another process needs to open the same store."""

    main: str
    broker: str | None
    backend: str | None
    prefix: str
    folder: str | None  # of the embedded store, where that is the one
    bindings: tuple[Binding, ...] = ()  # to declare at an AMQP broker
    relay: Relay | None = None

    def __repr__(self) -> str:
        if self.broker:
            return without_password(self.broker)
        return str(self.folder)


def scheme(url: str) -> str:
    if "://" not in url:
        return ""
    return url.partition("://")[0].lower()


def without_password(url: str) -> str:
    """Greedy, since a password that is not escaped may hold any character."""
    if not scheme(url):
        return "…"
    return re.sub(r"(?<=://)([^:@/]*):.*@", r"\1:***@", url, flags=re.DOTALL).partition("?")[0]


def address_of(main: str | None, conf: Settings, working_folder: str) -> Address:
    """Which store an app's settings name. Raises `ConfigurationError` if its URLs do not go together."""
    return address_at(main, conf, working_folder, conf.broker_url, conf.result_backend)


def address_at(
    main: str | None, conf: Settings, working_folder: str, broker: str | None, backend: str | None
) -> Address:
    """Which store they would name with these URLs."""
    name = main or "nbtasks"
    if backend and (backend.startswith("rpc") or backend == broker):
        backend = None
    state = backend if broker is None or scheme(broker) in AMQP else broker
    if broker and scheme(broker) not in (*REDIS, *AMQP, "sqlite"):
        raise ConfigurationError(
            f"The broker URL ({without_password(broker)}) must begin with redis://, rediss://, unix://, amqp://, "
            "amqps:// or sqlite:///."
        )
    if backend and (broker is None or scheme(state or "") not in (*REDIS, "sqlite")):
        raise ConfigurationError(
            f"A backend ({without_password(backend)}) goes with an amqp:// broker, and must be Redis or sqlite:///. "
            "Redis alone is given as the broker."
        )
    if backend and state != backend:
        warnings.warn("result_backend has no meaning with this broker, which keeps the results itself.", stacklevel=1)
    folder = None
    if state is None:
        place = working_folder
        if broker:
            place = re.sub(r"^.*(://|@)|:5672|/+$", "", broker)  # its host and virtual host, however they are spelled
        folder = os.path.join(home_of(conf, working_folder), store_name(name, place))
    elif scheme(state) == "sqlite":
        path = unquote(state.partition("://")[2]).removeprefix("/")
        folder = os.path.join(working_folder, os.path.expanduser(path))
    bindings: Sequence[Binding] = ()
    if broker and scheme(broker) in AMQP:
        bindings = Router(conf, lambda task: None).bindings
    return Address(name, broker, state, _site_prefix(conf) + _own_prefix(conf), folder, tuple(bindings))


def _own_prefix(conf: Settings) -> str:
    prefix: str = conf.key_prefix or DEFAULT_PREFIX
    return prefix


def _site_prefix(conf: Settings) -> str:
    """Celery's `global_keyprefix`: the broker's, or else the backend's. They may have been changed in place."""
    prefixes = (checked(name, conf[name], transport_options).get(KEY_PREFIX) for name in TRANSPORT_OPTIONS)
    return next(filter(None, prefixes), "")


def tell_of_runs_left_behind(address: Address, conf: Settings) -> None:
    """Version 0.1 ignored `global_keyprefix`. What is stored without it may be this site's, or another's."""
    earlier = _own_prefix(conf)
    if address.folder or address.prefix == earlier:
        return
    from nbtasks.store.redis.prefixes import may_have_left_runs

    assert address.backend
    if may_have_left_runs(address.backend, earlier, address.prefix):
        warnings.warn(
            f"With global_keyprefix, this app's keys begin with {address.prefix!r}. Redis also has runs under "
            f"{earlier!r}, which it will neither run nor find. If they are this app's, start a worker with no "
            "global_keyprefix to finish them.",
            stacklevel=1,
        )


def home_of(conf: Settings, working_folder: str) -> str:
    """The folder of this user's embedded stores. A relative one stays where it is after a `chdir`."""
    if conf.home:
        return os.path.abspath(os.path.join(working_folder, os.path.expanduser(conf.home)))
    import platformdirs

    return platformdirs.user_state_dir("nbtasks", appauthor=False)


def store_name(app: str, place: str) -> str:
    """Of an embedded store's folder, within the home."""
    digest = hashlib.sha256(os.fsencode(f"{app}\0{place}")).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', app)[:40]}-{digest}"


def open_store(address: Address) -> Store:
    """Imports only the store that is used, since redis-py and kombu are slow to load."""
    store: Store
    if address.relay:
        from nbtasks.store.relay import open_relay

        return open_relay(address.relay)
    if address.folder:
        from nbtasks.store.sqlite import SQLiteStore

        store = SQLiteStore(Path(address.folder))
    else:
        from nbtasks.store.redis import RedisStore

        assert address.backend
        store = RedisStore(address.backend, address.prefix)
    if address.broker and scheme(address.broker) in AMQP:
        from nbtasks.store.amqp import BrokeredStore

        prefix = "" if address.prefix == DEFAULT_PREFIX else f"{address.prefix}."
        return cast(Store, BrokeredStore(store, address.broker, prefix, address.bindings, address.main))
    return store


def patiently(call: Callable[..., Any], patience: Patience) -> Callable[..., Any]:
    """Repeat a call while the store is unavailable, for up to `patience` seconds."""

    @functools.wraps(call)
    def patient(*args: Any, **kwargs: Any) -> Any:
        since, pause, has_warned = None, 0.01, False
        while True:
            try:
                return call(*args, **kwargs)
            except StoreUnavailableError as error:
                if os.strerror(errno.EMFILE) in str(error):
                    gc.collect()  # what a step has left behind may hold every file descriptor
                since = since or time.monotonic()
                seconds = patience() if callable(patience) else patience
                if time.monotonic() - since + pause > seconds:
                    raise
                if time.monotonic() - since > LONG_OUTAGE and not has_warned:  # a full store still takes heartbeats
                    has_warned = True
                    logging.getLogger("nbtasks.worker").warning("%s Still waiting for it.", error)
            time.sleep(pause)
            pause = min(pause * 2, 0.5)

    return patient


def patient_store(store: Store, patience: Patience) -> Store:
    """The same store, riding out outages. Every call of the contract is safe to repeat."""

    class Patient:
        private, max_value_size, keep_success = store.private, store.max_value_size, store.keep_success
        location = store.location

    patient = Patient()
    vars(patient).update({name: patiently(getattr(store, name), patience) for name in Store.__abstractmethods__})
    return cast(Store, patient)


def check_reachable(store: Store, queues: Sequence[str]) -> None:
    """Raise now what the store, or the broker in front of it, would raise at first use."""
    store.workers()
    declare = getattr(store, "declare", None)
    if declare:
        declare(queues)
