"""`Celery`: the app of a project that has moved from Celery by changing its imports."""

import os
from collections.abc import Mapping
from typing import Any, Final

from nbtasks.app import App
from nbtasks.core.migrated_settings import MigratedSettings
from nbtasks.core.settings import import_object
from nbtasks.exceptions import ConfigurationError

_REPLACEABLE_PARTS: Final = ("loader", "amqp", "events", "log", "control", "tasks")
_WITHOUT_EFFECT: Final = ("autofinalize", "fixups", "strict_typing")


class Celery(App):
    """An `App` with Celery's defaults, so that a project means what it meant after `from nbtasks import Celery`.

    Its default queue is "celery", its default priority is 0, `task_acks_late` is off, and an `eta` with no zone is in
    UTC. CELERY_BROKER_URL and CELERY_RESULT_BACKEND win over what the program sets, which wins over
    `config_from_object`. A name that is no setting is kept as the project's own.

    Args:
        main: The app's name.
        config_source: What to give to `config_from_object`.
        namespace: The prefix of the names in that source.
        changes: Settings as a mapping.
        **options: The arguments of `App`, and any setting.

    Example:
        >>> Celery("shop", set_as_current=False).conf.task_default_queue
        'celery'
    """

    _settings_class = MigratedSettings

    def __init__(
        self,
        main: str | None = None,
        *,
        config_source: Any = None,
        namespace: str | None = None,
        changes: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        for name in _REPLACEABLE_PARTS:
            if options.pop(name, None) is not None:
                raise ConfigurationError(f"nbtasks has no {name!r} to replace. Leave that argument out.")
        silent = options.pop("config_source_silent", False)
        given = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
        super().__init__(main, **given, **(changes or {}))
        self._namespace = namespace
        source = config_source or os.environ.get("CELERY_CONFIG_MODULE")
        if source:
            self.config_from_object(source, silent)

    def config_from_object(
        self, source: Any, silent: bool = False, force: bool = False, namespace: str | None = None
    ) -> None:
        """Take settings from a mapping, an object or a module, in place of any that were taken before.

        Args:
            source: The mapping, object or module, or its import path, which is read when first needed.
            silent: Do nothing if it cannot be imported.
            force: Import a source that is given by name now.
            namespace: The prefix of its names, such as "CELERY".

        Example:
            >>> shop = Celery("shop", set_as_current=False)
            >>> shop.config_from_object({"CELERY_TASK_DEFAULT_QUEUE": "orders"}, namespace="CELERY")
            >>> shop.conf.task_default_queue
            'orders'
        """
        if silent and isinstance(source, str):
            try:
                source = import_object(source)
            except ImportError:
                return
        self._namespace = namespace or self._namespace
        self._sources.clear()
        super().config_from_object(source, namespace=self._namespace, force=force)

    def config_from_envvar(self, variable_name: str, silent: bool = False, force: bool = False) -> None:
        """Take settings from the module that an environment variable names.

        Args:
            variable_name: The variable's name.
            silent: Do nothing if it is not set, or the module cannot be imported.
            force: Import the module now.

        Example:
            >>> Celery("shop", set_as_current=False).config_from_envvar("SHOP_CONFIG", silent=True)
        """
        module = os.environ.get(variable_name)
        if module:
            self.config_from_object(module, silent, force)
        elif not silent:
            raise ConfigurationError(f"The variable {variable_name} is not set. Set it to the settings' module.")

    def _look_for_celerys_broker(self) -> None:
        """It takes that broker instead, which may have been put into the environment since the app was made."""
        self.conf.update()
