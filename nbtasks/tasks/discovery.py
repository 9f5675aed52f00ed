"""Importing the modules that define a project's tasks, Django's too."""

import importlib
import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from nbtasks import signals

Packages: TypeAlias = Iterable[str] | Callable[[], Iterable[str]] | None


def import_tasks(packages: Packages, related_name: str | None) -> None:
    """Import each package, and its module `related_name` if it has one. With no packages, Django's apps."""
    if packages is None:
        packages = _django_packages()
    elif callable(packages):
        packages = packages()
    for package in [packages] if isinstance(packages, str) else packages:
        is_package = hasattr(importlib.import_module(package), "__path__")
        if related_name and is_package and importlib.util.find_spec(f"{package}.{related_name}"):
            importlib.import_module(f"{package}.{related_name}")


def set_up_django() -> None:
    """Make this process a worker of the project that DJANGO_SETTINGS_MODULE names, if any. Safe to repeat."""
    if not os.environ.get("DJANGO_SETTINGS_MODULE"):
        return
    from django.utils.module_loading import autodiscover_modules

    _load_django_apps()
    autodiscover_modules("tasks")
    signals.task_prerun.connect(_close_stale_connections)
    signals.task_postrun.connect(_close_stale_connections)


def _django_packages() -> list[str]:
    return [config.name for config in _load_django_apps().get_app_configs()]


def _load_django_apps() -> Any:
    import django
    from django.apps import apps

    if not apps.apps_ready:
        django.setup()
    return apps


def _close_stale_connections(sender: Any, **details: Any) -> None:
    """What Django does around a request. An eager step shares its caller's connection, and perhaps a transaction."""
    from django.db import close_old_connections

    if not sender.request.is_eager:
        close_old_connections()
