"""Finding settings in the environment and in a project's configuration, among names that are the project's own."""

import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any, Final

from nbtasks.core import celery_settings
from nbtasks.exceptions import ConfigurationError, suggestion

ENVIRONMENT_PREFIX: Final = "NBTASKS_"
CELERY_PREFIX: Final = "celery_"
# Kubernetes and Docker make these for every service whose name begins with "nbtasks".
_SERVICE_VARIABLE: Final = re.compile(r"(.*_)?(service_host|service_port(_.*)?|port|port_\d+_.*)")
_FAMILIES: Final = ("task_", "worker_", "result_", "broker_", "beat_", "celery_", "celeryd_", "celerybeat_")


def variable(name: str) -> str:
    """Some tools that read an env file leave its quotes on, and the comment at the end of a line."""
    text = os.environ.get(name, "").strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if re.search(r"\s#", text) and not text.startswith(("{", "[")) and name != "NBTASKS_SECRET":
        raise ConfigurationError(f"{name} seems to end in a comment. Move that to its own line, or quote the value.")
    return text


def from_environment(settings: Collection[str], may_be_none: Collection[str]) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for full_name in os.environ:
        if full_name.startswith(ENVIRONMENT_PREFIX):
            name = full_name.removeprefix(ENVIRONMENT_PREFIX).lower()
            text = variable(full_name) if _is_meant_as_a_setting(name, settings) else ""
            if text:
                found[name] = None if text.lower() == "none" and name in may_be_none else text
    return found


def _is_meant_as_a_setting(name: str, settings: Collection[str]) -> bool:
    """A near miss counts, so that it is refused. Other programs may use the prefix too."""
    if name in settings:
        return True
    if _SERVICE_VARIABLE.fullmatch(name):
        return False
    is_shortened = any(setting.startswith(f"{name}_") or setting.endswith(f"_{name}") for setting in settings)
    return is_shortened or is_celerys(name) or bool(suggestion(name, settings, likeness=0.75))


def is_celerys(name: str) -> bool:
    """Whether it is one of Celery's settings that nbtasks does not have."""
    return name in celery_settings.REFUSED or celery_settings.has_no_effect(name)


def contents(source: Any, is_wanted: Callable[[str], object]) -> dict[str, Any]:
    """What a mapping, an object or a module has under the wanted names, without a module's imports."""
    if isinstance(source, Mapping):
        return {name: source[name] for name in source if is_wanted(name)}
    names = [name for name in dir(source) if name[0] != "_" and is_wanted(name)]
    found = {name: getattr(source, name) for name in names}
    return {name: value for name, value in found.items() if not _is_an_import(name, value)}


def is_safe_to_read(name: str) -> bool:
    """Django raises when an empty SECRET_KEY is read."""
    return name != "SECRET_KEY"


def _is_an_import(name: str, value: Any) -> bool:
    """As in `from datetime import timezone`. A class can also be a setting's value, such as a scheduler."""
    return isinstance(value, ModuleType) or (isinstance(value, type) and not name.lower().startswith(_FAMILIES))


def looks_like_a_setting(name: str, value: Any, settings: Collection[str]) -> bool:
    """A module also holds its helpers, so only what looks like a setting has to be one."""
    return name in settings or is_celerys(name) or (name.startswith(_FAMILIES) and not callable(value))


def likely_meant(name: str, settings: Collection[str]) -> str:
    """The sentence that names the setting of which a project's own name may be a typo, or nothing."""
    longer = [setting for setting in settings if setting.endswith(f"_{name}") and setting.count("_") < 3]
    if len(longer) == 1 and name not in ("url", "host", "port", "user", "password", "key", "prefix", "size"):
        return f" Did you mean {longer[0]!r}?"
    return suggestion(name, settings, likeness=0.85)


def is_djangos(source: Any) -> bool:
    return source is getattr(sys.modules.get("django.conf"), "settings", sys)
