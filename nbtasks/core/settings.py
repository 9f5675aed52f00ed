"""An app's settings: their names, defaults and checks."""

import copy
import importlib
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import tzinfo
from typing import Any, Final, NamedTuple, TypedDict, Unpack

from nbtasks.core import credentials
from nbtasks.core import quantities as read
from nbtasks.core.completion import names_without
from nbtasks.core.current import current_app
from nbtasks.core.needs import GivenAmounts, read_capacity
from nbtasks.core.quantities import Duration
from nbtasks.exceptions import ConfigurationError, suggestion


class Setting(NamedTuple):
    default: Any
    read: Callable[[Any], Any]
    nullable: bool = False


def _structure(value: Any) -> Any:
    """In the environment, a mapping or a list is written as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except ValueError:
            raise ValueError("valid JSON") from None
    return value


def _names(value: Any) -> tuple[str, ...]:
    value = _structure(value)
    names = value.split(",") if isinstance(value, str) else value
    return tuple(read.text(name).strip() for name in names if name)


def _secret(value: Any) -> str | None:
    return read.text(value).strip() or None  # one read from a file ends in a newline


def _timezone(value: Any) -> Any:
    from zoneinfo import ZoneInfo

    try:
        return value if isinstance(value, tzinfo) else ZoneInfo(value.strip()).key
    except (AttributeError, KeyError, ValueError, OSError):
        raise ValueError("the name of a time zone, such as 'Europe/Paris'") from None


BY_STORE: Final = "default"

SETTINGS: Final = {
    "broker_url": Setting(None, lambda value: read.text(value).strip() or None),
    "result_backend": Setting(None, lambda value: read.text(value).strip() or None),
    "secret": Setting(None, _secret),
    "home": Setting(None, os.fspath),
    "key_prefix": Setting(None, read.text),
    "broker_connection_timeout": Setting(4.0, read.positive_seconds),
    "result_expires": Setting(BY_STORE, lambda value: value if value == BY_STORE else read.seconds(value), True),
    "capture_locals": Setting(None, read.flag),
    "max_steps": Setting(2_000_000, read.positive),
    "max_nesting": Setting(200, read.positive),
    "max_value_size": Setting(None, read.size),
    "max_output_size": Setting(1 << 20, read.size),
    "imports": Setting((), _names),
    "include": Setting((), _names),
    "timezone": Setting(None, _timezone),
    "beat_schedule": Setting({}, _structure),
    "task_routes": Setting(None, _structure),
    "task_queues": Setting(None, _structure),
    "task_create_missing_queues": Setting(True, read.flag),
    "task_default_queue": Setting("default", read.text),
    "task_default_exchange": Setting(None, read.text),
    "task_default_exchange_type": Setting("direct", read.text),
    "task_default_routing_key": Setting(None, read.text),
    "task_default_priority": Setting(5, read.priority),
    "task_default_rate_limit": Setting(None, read.rate),
    "task_default_retry_delay": Setting(180.0, read.seconds),
    "task_max_retries": Setting(3, read.count, True),
    "task_acks_late": Setting(True, read.flag),
    "task_ignore_result": Setting(False, read.flag),
    "task_serializer": Setting(None, read.serializer),
    "task_time_limit": Setting(None, read.seconds),
    "task_soft_time_limit": Setting(None, read.seconds),
    "task_always_eager": Setting(False, read.flag),
    "task_eager_propagates": Setting(False, read.flag),
    "worker_concurrency": Setting(None, read.positive),
    "worker_capacity": Setting(None, lambda value: read_capacity(_structure(value))),
    "worker_max_tasks_per_child": Setting(None, read.positive),
    "worker_lease": Setting(10.0, read.positive_seconds),
}
HIDDEN: Final = ("broker_url", "result_backend", "secret")  # may hold passwords


class SettingValues(TypedDict, total=False):
    """The keys of `SETTINGS`, for editors and type checkers."""

    broker_url: str | None
    result_backend: str | None
    secret: str | None
    home: str | os.PathLike[str] | None
    key_prefix: str | None
    broker_connection_timeout: Duration | None
    result_expires: Duration | None
    capture_locals: bool | None
    max_steps: int | None
    max_nesting: int | None
    max_value_size: int | str | None
    max_output_size: int | str | None
    imports: Iterable[str] | None
    include: Iterable[str] | None
    timezone: str | tzinfo | None
    beat_schedule: Mapping[str, Any] | None
    task_routes: Any
    task_queues: Any
    task_create_missing_queues: bool | None
    task_default_queue: str | None
    task_default_exchange: str | None
    task_default_exchange_type: str | None
    task_default_routing_key: str | None
    task_default_priority: int | None
    task_default_rate_limit: float | str | None
    task_default_retry_delay: Duration | None
    task_max_retries: int | None
    task_acks_late: bool | None
    task_ignore_result: bool | None
    task_serializer: str | None
    task_time_limit: Duration | None
    task_soft_time_limit: Duration | None
    task_always_eager: bool | None
    task_eager_propagates: bool | None
    worker_concurrency: int | None
    worker_capacity: GivenAmounts | str | None
    worker_max_tasks_per_child: int | None
    worker_lease: Duration | None


# Celery's settings that mean nothing here: by the start of their name, and by their whole name.
_CELERY_FAMILIES: Final = (
    "arangodb_", "azureblockblob_", "beat_cron_", "beat_logfile", "beat_max_", "beat_scheduler", "beat_sync_",
    "broker_channel_", "broker_connection_max_", "broker_connection_retry", "broker_failover_", "broker_heartbeat",
    "broker_login_", "broker_native_", "broker_pool_", "broker_transport", "cache_backend", "cassandra_",
    "control_", "cosmosdbsql_", "couchbase_", "database_", "elasticsearch_", "event_", "gcs_", "mongodb_",
    "redis_", "result_backend_", "s3_", "security_", "task_publish_", "worker_cancel_long_", "worker_enable_",
    "worker_log_", "worker_pool", "worker_redirect_", "worker_soft_shutdown", "worker_timer",
)  # fmt: skip
_CELERY_NAMES: Final = frozenset(
    """accept_content beat_schedule_filename enable_utc override_backends result_accept_content result_cache_max
    result_chord_join_timeout result_chord_retry_interval result_compression result_exchange result_exchange_type
    result_extended result_persistent result_serializer task_acks_on_failure_or_timeout
    task_allow_error_cb_on_chord_header task_annotations task_compression task_default_delivery_mode
    task_default_queue_type task_inherit_parent_priority task_protocol task_queue_max_priority
    task_reject_on_worker_lost task_remote_tracebacks task_send_sent_event task_store_eager_result
    task_store_errors_even_if_ignored task_track_started worker_agent worker_autoscaler worker_consumer
    worker_deduplicate_successful_tasks worker_detect_quorum_queues worker_direct worker_disable_prefetch
    worker_disable_rate_limits worker_eta_task_limit worker_hijack_root_logger worker_lost_wait
    worker_max_memory_per_child worker_prefetch_multiplier worker_proc_alive_timeout worker_send_task_events
    worker_state_db worker_task_log_format""".split()  # noqa: SIM905
)
_UNSAFE_TO_IGNORE: Final = ("broker_use_ssl", "redis_backend_use_ssl")
ENVIRONMENT_PREFIX: Final = "NBTASKS_"
# Kubernetes and Docker make these for every service whose name begins with "nbtasks".
_SERVICE_VARIABLE: Final = re.compile(r"(.*_)?(service_host|service_port(_.*)?|port|port_\d+_.*)")


def checked(name: str, value: Any, reader: Callable[[Any], Any], what: str = "Setting") -> Any:
    try:
        return reader(value)
    except (TypeError, ValueError) as error:
        given = "" if name in HIDDEN else f", not {value!r}"
        wanted = error if isinstance(error, ValueError) else "of another type"
        raise ConfigurationError(f"{what} {name!r} must be {wanted}{given}.") from None


class Settings(Mapping[str, Any]):
    """An app's settings, `app.conf`, to read and set as attributes or as items.

    Each can also come from the environment as NBTASKS_<SETTING>. What a program sets wins.

    Example:
        >>> app.conf.task_time_limit = "1h"
        >>> app.conf["task_time_limit"]
        3600.0
    """

    def __init__(self, on_schedule: Callable[[], None] | None = None) -> None:
        self.__dict__.update({name: setting.default for name, setting in SETTINGS.items()})
        self.__dict__.update(beat_schedule={}, revision=0, _on_schedule=None)
        try:
            self.update(_from_environment())
        except ConfigurationError as error:
            raise ConfigurationError(f"{error} It comes from an {ENVIRONMENT_PREFIX}* variable.") from None
        self.__dict__["_on_schedule"] = on_schedule

    def update(self, settings: Mapping[str, Any] | None = None, /, **more: Unpack[SettingValues]) -> None:
        """Change several settings. If one is refused, none changes.

        Args:
            settings: Settings as a mapping.
            **more: Settings by keyword.

        Example:
            >>> app.conf.update(task_max_retries=5, task_default_priority=3)
        """
        values: dict[str, Any] = {}
        ignored = []
        for given, value in {**(settings or {}), **more}.items():
            name = given.lower()
            setting = SETTINGS.get(name)
            if setting:
                if value is None:
                    values[name] = None if setting.nullable else copy.copy(setting.default)
                else:
                    values[name] = checked(name, value, setting.read)
            elif name in _UNSAFE_TO_IGNORE and value:
                raise ConfigurationError(f"Setting {given!r} is not read. For TLS, use a rediss:// or amqps:// URL.")
            elif name in _CELERY_NAMES or name.startswith(_CELERY_FAMILIES + _UNSAFE_TO_IGNORE):
                ignored.append(name)
            else:
                raise ConfigurationError(f"There is no setting {given!r}.{suggestion(name, SETTINGS)}")
        if ignored:
            warnings.warn(
                f"These Celery settings have no meaning in nbtasks: {', '.join(ignored)}.", stacklevel=_users_frame()
            )
        for name in HIDDEN:
            if values.get(name):
                credentials.remember(name, values[name])
        rescheduled = "beat_schedule" in values and (values["beat_schedule"] or self.beat_schedule)
        self.__dict__.update(values, revision=self.revision + 1)
        if rescheduled and self._on_schedule:
            self._on_schedule()

    def load(self, source: Any, namespace: str | None = None) -> None:
        """Take settings from a mapping, an object or a module, which may be given as "module" or "module:name"."""
        if isinstance(source, str):
            source = import_object(source)
        prefix = f"{namespace.rstrip('_')}_".lower() if namespace else ""
        if isinstance(source, Mapping):
            found = {name[len(prefix) :]: source[name] for name in source if name.lower().startswith(prefix)}
        else:
            names = [name for name in dir(source) if name[0] != "_" and name.lower().startswith(prefix)]
            found = {name[len(prefix) :]: getattr(source, name) for name in names}
        # A module also holds its imports and helpers, so only what looks like a setting has to be one.
        if not prefix and not isinstance(source, Mapping):
            found = {name: value for name, value in found.items() if _looks_like_a_setting(name.lower(), value)}
        self.update(found)

    def __setattr__(self, name: str, value: Any) -> None:
        self.update({name: value})

    __setitem__ = __setattr__

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"There is no setting {name!r}.{suggestion(name, SETTINGS)}")

    def __getitem__(self, name: str) -> Any:
        if name not in SETTINGS:
            raise KeyError(name)
        return self.__dict__[name]

    def __iter__(self) -> Iterator[str]:
        return iter(SETTINGS)

    def __len__(self) -> int:
        return len(SETTINGS)

    def changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults, without those that may hold a password."""
        return {name: self[name] for name in self if name not in HIDDEN and self[name] != SETTINGS[name].default}

    def __dir__(self) -> list[str]:
        return names_without(self, "changed", "load", "revision")

    def __reduce__(self) -> Any:
        return _current_settings, ()  # a copy would store the secret

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in self.changed().items()]
        return f"Settings({', '.join(shown + [f'{name}=…' for name in HIDDEN if self[name]])})"


def _users_frame() -> int:
    """The stack level of the nearest caller outside nbtasks."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(names, 1) if name.partition(".")[0] != "nbtasks"), 1)


def _current_settings() -> Settings:
    settings: Settings = current_app().conf
    return settings


def _unquoted(text: str) -> str:
    """Some tools that read an env file leave its quotes on."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _from_environment() -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for variable in os.environ:
        if variable.startswith(ENVIRONMENT_PREFIX):
            name = variable.removeprefix(ENVIRONMENT_PREFIX).lower()
            text = _unquoted(os.environ[variable].strip())
            if text and _is_meant_as_a_setting(name):
                found[name] = None if text.lower() == "none" and name not in HIDDEN else text
    return found


def _is_meant_as_a_setting(name: str) -> bool:
    """A near miss counts, so that it is refused. Other programs may use the prefix too."""
    if name in SETTINGS or name in _CELERY_NAMES or name in _UNSAFE_TO_IGNORE:
        return True
    if _SERVICE_VARIABLE.fullmatch(name):
        return False
    is_shortened = any(setting.startswith(f"{name}_") or setting.endswith(f"_{name}") for setting in SETTINGS)
    return is_shortened or name.startswith(_CELERY_FAMILIES) or bool(suggestion(name, SETTINGS, likeness=0.75))


def _looks_like_a_setting(name: str, value: Any) -> bool:
    if name in SETTINGS:
        return not isinstance(value, type | type(os))  # `from datetime import timezone`
    families = ("task_", "worker_", "result_", "broker_", "beat_", "celery_", "celeryd_", *_CELERY_FAMILIES)
    return name in _CELERY_NAMES or (name.startswith(families) and not callable(value))


def import_object(path: str) -> Any:
    """What "module", "module:name" or "module.name" names."""
    import pkgutil

    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        return importlib.import_module(path)  # its error says what is missing
