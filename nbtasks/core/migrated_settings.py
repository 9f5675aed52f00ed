"""The settings of a `Celery(...)`, with Celery's defaults and its order of precedence."""

from collections.abc import Mapping
from typing import Any, ClassVar, Final

from nbtasks.core import setting_sources as sources
from nbtasks.core.settings import OLD_NAMES, Settings, is_known
from nbtasks.exceptions import ConfigurationError

_URLS: Final = ("broker_url", "result_backend")


def urls_from_environment() -> dict[str, str]:
    """Read each time, since a project's settings module may be what loads its env file."""
    found = {}
    for name in _URLS:
        url = sources.variable(f"NBTASKS_{name.upper()}") or sources.variable(f"CELERY_{name.upper()}")
        if url:
            found[name] = url
    one_way = {sources.variable("CELERY_BROKER_READ_URL"), sources.variable("CELERY_BROKER_WRITE_URL")}
    if one_way != {""} and not sources.variable("NBTASKS_BROKER_URL"):
        urls = {url or found.get("broker_url", "") for url in one_way}
        if len(urls) > 1:
            raise ConfigurationError(
                "CELERY_BROKER_READ_URL and CELERY_BROKER_WRITE_URL differ, and senders and workers use the same "
                "broker. Set only CELERY_BROKER_URL."
            )
        found["broker_url"] = urls.pop()
    return found


class MigratedSettings(Settings):
    # The environment's URLs win over what the program sets, and that wins over a configuration that it loads.

    _DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Settings._DEFAULTS,
        "enable_utc": True,
        "task_acks_late": False,
        "task_default_priority": 0,
        "task_default_queue": "celery",
    }

    def _start(self) -> None:
        self.__dict__.update(_set_outright=set(), _loaded=set())
        super()._start()
        self._change({})  # takes Celery's variables
        self.__dict__["_before_loading"] = dict(self)

    def update(self, settings: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        given = {**(settings or {}), **more}
        super().update(given)
        self._set_outright.update(filter(None, map(self._name_of, given)))

    def _name_of(self, given: str) -> str | None:
        """Case matters, since all of Flask's configuration may be given, with a HOME or a TIMEZONE of its own."""
        if given == "CELERY_BROKER_URL":  # Flask projects keep it under this name
            return "broker_url"
        return given if is_known(given) else OLD_NAMES.get(given)

    def _may_be_own(self, given: str) -> bool:
        return True

    def _unprefixed(self, source: Any) -> dict[str, Any]:
        return sources.contents(source, sources.is_safe_to_read)

    def _take(self, found: Mapping[str, Any]) -> None:
        """A configuration replaces the one before it."""
        names = {given: self._name_of(given) for given in found}
        earlier = {name: self._before_loading.get(name) for name in self._loaded - self._set_outright}
        self._change(earlier | {given: found[given] for given in found if names[given] not in self._set_outright})
        self.__dict__["_loaded"] = set(filter(None, names.values()))

    def _change(self, given: Mapping[str, Any]) -> None:
        urls = urls_from_environment()
        kept = {name: value for name, value in given.items() if self._name_of(name) not in urls}
        super()._change(kept | urls)
