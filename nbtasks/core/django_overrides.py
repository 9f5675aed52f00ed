"""Following Django's `override_settings`, which pytest-django's `settings` fixture uses too."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from django.core.signals import setting_changed


class DjangoOverrides:
    """It follows them for as long as it is referred to. `name_of` gives the app's name for one of Django's."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        name_of: Callable[[str], str | None],
        change: Callable[[Mapping[str, Any]], None],
    ) -> None:
        self._settings = settings
        self._name_of = name_of
        self._change = change
        self._underneath: defaultdict[str, list[Any]] = defaultdict(list)
        setting_changed.connect(self._follow)

    def _follow(self, setting: str, value: Any, enter: bool, **details: Any) -> None:
        name = self._name_of(setting)
        if name is None:
            return
        if enter:
            self._underneath[name].append(self._settings.get(name))
        elif self._underneath[name]:  # not so if the app first read its settings inside the override
            value = self._underneath[name].pop()
        self._change({name: value})
