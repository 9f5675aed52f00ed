"""An app's settings: their names, defaults and checks."""

import copy
import importlib
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, tzinfo
from typing import Any, ClassVar, Final, NamedTuple, TypedDict, Unpack

from nbtasks.core import celery_settings, credentials
from nbtasks.core import quantities as read
from nbtasks.core import setting_sources as sources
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


def _transport_options(value: Any) -> dict[str, Any]:
    return celery_settings.transport_options(_structure(value))


BY_STORE: Final = "default"

SETTINGS: Final = {
    "broker_url": Setting(None, lambda value: read.text(value).strip() or None),
    "result_backend": Setting(None, lambda value: read.text(value).strip() or None),
    "secret": Setting(None, _secret),
    "home": Setting(None, os.fspath),
    "key_prefix": Setting(None, read.text),
    "broker_transport_options": Setting({}, _transport_options),
    "result_backend_transport_options": Setting({}, _transport_options),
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
    "enable_utc": Setting(None, read.flag),
    "beat_schedule": Setting({}, _structure),
    "task_routes": Setting(None, _structure),
    "task_queues": Setting(None, _structure),
    "task_create_missing_queues": Setting(True, read.flag),
    "task_default_queue": Setting("default", lambda value: read.text(value).strip()),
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
TRANSPORT_OPTIONS: Final = ("broker_transport_options", "result_backend_transport_options")  # and so may these
NOT_IN_CELERY: Final = frozenset(
    """secret home key_prefix capture_locals max_steps max_nesting max_value_size max_output_size
    task_default_retry_delay task_max_retries worker_capacity worker_lease""".split()  # noqa: SIM905
)
OLD_NAMES: Final = celery_settings.old_names(
    [*(SETTINGS.keys() - NOT_IN_CELERY), *celery_settings.REFUSED, *celery_settings.WITHOUT_EFFECT]
)


class SettingValues(TypedDict, total=False):
    """The keys of `SETTINGS`, for editors and type checkers."""

    broker_url: str | None
    result_backend: str | None
    secret: str | None
    home: str | os.PathLike[str] | None
    key_prefix: str | None
    broker_transport_options: Mapping[str, Any] | None
    result_backend_transport_options: Mapping[str, Any] | None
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
    enable_utc: bool | None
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


def is_known(name: str) -> bool:
    return name in SETTINGS or sources.is_celerys(name)


def checked(name: str, value: Any, reader: Callable[[Any], Any], what: str = "Setting") -> Any:
    try:
        return reader(value)
    except (TypeError, ValueError) as error:
        given = "" if name in HIDDEN or name in TRANSPORT_OPTIONS else f", not {value!r}"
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

    _DEFAULTS: ClassVar[Mapping[str, Any]] = {name: setting.default for name, setting in SETTINGS.items()}

    def __init__(self, on_schedule: Callable[[], None] | None = None) -> None:
        self.__dict__.update({name: copy.copy(default) for name, default in self._DEFAULTS.items()})
        self.__dict__.update(revision=0, _on_schedule=None, _django_overrides=None)
        self.__dict__["_kept"] = {}  # only to be read back: the project's own names, and Celery's with no effect
        self._start()
        self.__dict__["_on_schedule"] = on_schedule

    def _start(self) -> None:
        found = sources.from_environment(SETTINGS, may_be_none=SETTINGS.keys() - HIDDEN)
        try:
            Settings._change(self, found)
        except ConfigurationError as error:
            raise ConfigurationError(f"{error} It comes from an {sources.ENVIRONMENT_PREFIX}* variable.") from None
        self.__dict__["_included_by_environment"] = self.include

    def update(self, settings: Mapping[str, Any] | None = None, /, **more: Unpack[SettingValues]) -> None:
        """Change several settings. If one is refused, none changes.

        Args:
            settings: Settings as a mapping.
            **more: Settings by keyword.

        Example:
            >>> app.conf.update(task_max_retries=5, task_default_priority=3)
        """
        self._change({**(settings or {}), **more})

    def _name_of(self, given: str) -> str | None:
        """The setting that a name stands for, if any."""
        return given.lower() if is_known(given.lower()) else OLD_NAMES.get(given.upper())

    def _may_be_own(self, given: str) -> bool:
        """Whether a name that is no setting may be the project's own."""
        return given.lower().startswith(sources.CELERY_PREFIX) and not is_known(_short(given))

    def _change(self, given: Mapping[str, Any]) -> None:
        values: dict[str, Any] = {}
        celerys: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for spelling, value in given.items():
            name = self._name_of(spelling)
            if name in SETTINGS:
                values[name] = self._checked(name, value)
            elif name:
                celerys[name] = value
            elif self._may_be_own(spelling):
                own[spelling] = value
            else:
                raise ConfigurationError(f"There is no setting {spelling!r}.{_hint(spelling)}")
        for name in celerys:
            if name in celery_settings.REFUSED:
                celery_settings.check_harmless(name, celerys[name], values.get("broker_url", self.broker_url))
        _warn_of_no_effect(celerys, values)
        self._keep(own)
        self._kept.update(celerys)
        for name in HIDDEN:
            if values.get(name):
                credentials.remember(name, values[name])
        rescheduled = "beat_schedule" in values and (values["beat_schedule"] or self.beat_schedule)
        self.__dict__.update(values, revision=self.revision + 1)
        if rescheduled and self._on_schedule:
            self._on_schedule()

    def _checked(self, name: str, value: Any) -> Any:
        setting = SETTINGS[name]
        if value is None:
            return None if setting.nullable else copy.copy(self._DEFAULTS[name])
        return checked(name, value, setting.read)

    def _keep(self, own: Mapping[str, Any], prefix: str = sources.CELERY_PREFIX) -> None:
        for spelling, value in own.items():
            name = spelling.lower().removeprefix(prefix)
            self._kept[name] = value
            if spelling.isupper() and not spelling.lower().startswith((prefix, "celery")):
                continue  # one of Flask's or Django's
            if name in SETTINGS:
                hint = f" With no namespace, write it as {name!r}."
            else:
                hint = sources.likely_meant(name, [*SETTINGS, *celery_settings.REFUSED])
            if hint:
                warnings.warn(f"{spelling!r} is no setting, and changes nothing.{hint}", stacklevel=_users_frame())

    def load(self, source: Any, namespace: str | None = None) -> None:
        """Take settings from a mapping, an object or a module, which may be given as "module" or "module:name"."""
        if isinstance(source, str):
            source = import_object(source)
        prefix = f"{namespace.rstrip('_')}_".lower() if namespace else ""
        found = self._prefixed(source, prefix) if prefix else self._unprefixed(source)
        has_a_zone = self.timezone or any(found[name] for name in found if self._name_of(name) == "timezone")
        if not has_a_zone:
            found = {name: value for name, value in found.items() if self._name_of(name) != "timezone"}
            djangos = sources.contents(source, lambda name: name == "TIME_ZONE").get("TIME_ZONE")
            if djangos:
                found["timezone"] = djangos
        self._take(found)
        if sources.is_djangos(source):
            self._follow_django(prefix, with_time_zone=not has_a_zone)

    def _take(self, found: Mapping[str, Any]) -> None:
        self._change(found)

    def _unprefixed(self, source: Any) -> dict[str, Any]:
        if isinstance(source, Mapping):
            return sources.contents(source, lambda name: name != "TIME_ZONE")
        found = sources.contents(source, sources.is_safe_to_read)
        return {name: it for name, it in found.items() if sources.looks_like_a_setting(name.lower(), it, SETTINGS)}

    def _prefixed(self, source: Any, prefix: str) -> dict[str, Any]:
        found = {}
        own = {}
        given = sources.contents(source, lambda name: name.lower().startswith(prefix) or _name_under(prefix, name))
        # The spelling with the prefix comes last, so that it wins.
        for spelling in sorted(given, key=lambda spelling: is_known(spelling.lower()[len(prefix) :])):
            name = _name_under(prefix, spelling)
            if name:
                found[name] = given[spelling]
            elif spelling.lower().startswith(prefix):
                own[spelling] = given[spelling]
        self._keep(own, prefix)
        return found

    def _follow_django(self, prefix: str, with_time_zone: bool) -> None:
        from nbtasks.core.django_overrides import DjangoOverrides

        def name_of(spelling: str) -> str | None:
            if spelling == "TIME_ZONE" and with_time_zone:
                return "timezone"
            return _name_under(prefix, spelling) if prefix else self._name_of(spelling)

        self.__dict__["_django_overrides"] = DjangoOverrides(self, name_of, self._change)

    def modules(self) -> tuple[str, ...]:
        """Those that have the app's tasks. A worker's -I adds to the ones that the program names."""
        return (*self.imports, *self.include, *self._included_by_environment)

    def schedule_zone(self) -> tzinfo:
        """UTC unless `timezone` is set, so that schedulers on different machines agree."""
        from zoneinfo import ZoneInfo

        if self.enable_utc is False and not self.timezone:
            raise ConfigurationError(
                "With enable_utc off, Celery keeps schedules in each machine's own zone. Name the zone with the "
                "setting 'timezone', such as 'Europe/Paris'."
            )
        zone: tzinfo = ZoneInfo(self.timezone) if isinstance(self.timezone, str) else self.timezone or UTC
        return zone

    def naive_zone(self) -> str | tzinfo | None:
        """The zone of an `eta` that has none. None is this machine's."""
        return UTC if self.enable_utc else self.timezone

    def __setattr__(self, name: str, value: Any) -> None:
        self.update({name: value})

    __setitem__ = __setattr__

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self:
            return self[name]
        raise AttributeError(f"There is no setting {name!r}.{suggestion(name, SETTINGS)}")

    def __getitem__(self, name: str) -> Any:
        if name in SETTINGS:
            return self.__dict__[name]
        spelling = str(name)
        short = OLD_NAMES.get(spelling, _short(spelling))
        if short in self._kept:
            return self._kept[short]
        if short in SETTINGS:
            return self.__dict__[short]
        if short in celery_settings.REFUSED:
            return None  # Celery's own schedules read one of these
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(SETTINGS)

    def __len__(self) -> int:
        return len(SETTINGS)

    def changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults, without those that may hold a password."""
        changed = {name: self[name] for name in self if name not in HIDDEN and self[name] != SETTINGS[name].default}
        for name in changed.keys() & TRANSPORT_OPTIONS:
            changed[name] = {key: it for key, it in changed[name].items() if key == celery_settings.KEY_PREFIX}
        return changed

    def __dir__(self) -> list[str]:
        return names_without(self, "changed", "load", "modules", "naive_zone", "revision", "schedule_zone")

    def __reduce__(self) -> Any:
        return _current_settings, ()  # a copy would store the secret

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in self.changed().items()]
        return f"Settings({', '.join(shown + [f'{name}=…' for name in HIDDEN if self[name]])})"


def _short(spelling: str) -> str:
    return spelling.lower().removeprefix(sources.CELERY_PREFIX)


def _name_under(prefix: str, spelling: str) -> str | None:
    """The setting that a name stands for in a namespace. In its own, Celery also reads the old and the plain names."""
    name = spelling.lower()
    if name.startswith(prefix) and is_known(name[len(prefix) :]):
        return name[len(prefix) :]
    if prefix != sources.CELERY_PREFIX:
        return None
    return spelling if is_known(spelling) and spelling not in NOT_IN_CELERY else OLD_NAMES.get(spelling)


def _hint(spelling: str) -> str:
    if is_known(_short(spelling)):
        return f" Write it as {_short(spelling)!r}, or load it with namespace='CELERY'."
    return suggestion(spelling.lower(), SETTINGS)


def _warn_of_no_effect(celerys: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    names = [name for name in celerys if name not in celery_settings.REFUSED]
    for setting in TRANSPORT_OPTIONS:
        names += [f"{setting}[{key!r}]" for key in values.get(setting, ()) if key != celery_settings.KEY_PREFIX]
    if names:
        message = f"These Celery settings have no meaning in nbtasks: {', '.join(names)}."
        warnings.warn(message, stacklevel=_users_frame())


def _users_frame() -> int:
    """The stack level of the nearest caller outside nbtasks."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(names, 1) if name.partition(".")[0] != "nbtasks"), 1)


def _current_settings() -> Settings:
    settings: Settings = current_app().conf
    return settings


def import_object(path: str) -> Any:
    """What "module", "module:name" or "module.name" names."""
    import pkgutil

    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        return importlib.import_module(path)  # its error says what is missing
