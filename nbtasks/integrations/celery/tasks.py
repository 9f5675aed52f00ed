"""A fleet's task, as a canvas sees it. It holds neither the fleet nor its URLs, so it can travel with a cell's code."""

from collections.abc import Mapping
from typing import Any, Final, TypedDict

from kombu import Exchange, Queue

from nbtasks.core import quantities
from nbtasks.core.quantities import Duration
from nbtasks.core.routing import ROUTE_OPTIONS, Route, overlay
from nbtasks.core.settings import SETTINGS, checked
from nbtasks.exceptions import CanvasError, ConfigurationError, RoutingError, suggestion
from nbtasks.tasks.options import TASK_OPTIONS
from nbtasks.tasks.remote import RemoteTask

DEFAULT_QUEUE: Final = "celery"
_SHARED: Final = (*ROUTE_OPTIONS, "expires", "time_limit", "soft_time_limit", "rate_limit", "ignore_result")
OPTIONS: Final = {name: TASK_OPTIONS[name] for name in _SHARED} | {"wait": quantities.flag}


class FleetTaskOptions(TypedDict, total=False):
    queue: str | Queue | None
    exchange: str | Exchange | None
    routing_key: str | None
    priority: int | None
    expires: Duration | None
    time_limit: Duration | None
    soft_time_limit: Duration | None
    rate_limit: str | float | None
    ignore_result: bool | None
    wait: bool | None


class FleetTask(RemoteTask):
    """A task that a Celery fleet runs, made by `fleet.task(name)`. Send it, or use it in a canvas, as any other.

    Args:
        name: Its name on the fleet.
        reserved_queue: Where its steps wait in the app's store.
        options: Those of `fleet.task`.

    Example:
        >>> from nbtasks.integrations.celery import CeleryFleet
        >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
        ...     (fleet.task("add").s(1, 2) | square.s()).delay().get()
        9
    """

    typing = False
    serializer = "json"
    acks_late = True  # a step that is handed back is picked up, not sent again
    ignore_result = False
    # The app's default limits are for its own workers.
    rate_limit = None
    time_limit = None
    soft_time_limit = None
    wait = True
    watches = False  # it sends nothing, and waits for the Celery id that is its argument

    def __init__(self, name: str, reserved_queue: str, options: Mapping[str, Any]) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigurationError(f"A fleet's task is given by its name, such as 'images.resize', not {name!r}.")
        self.name = name
        self._internals.bind = True  # so that as an errback it is given the failed step's id, which JSON can carry
        self.reserved_queue = reserved_queue
        for option, value in options.items():
            if option not in OPTIONS:
                hint = suggestion(option, OPTIONS) or f" It takes {', '.join(OPTIONS)}; the rest is the workers' own."
                raise ConfigurationError(f"A fleet's task has no option {option!r}.{hint}")
            if value is not None:
                setattr(self, option, checked(option, value, OPTIONS[option], "Task option"))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Raise `CanvasError`, since the task's code is on the fleet. Use `delay()`.

        Args:
            *args: Not used.
            **kwargs: Not used.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.task("add").delay(1, 2).get()
            3
        """
        raise CanvasError(f"{self.name} runs on a Celery fleet, so it cannot be called here. Use delay().")

    def _route(self, options: Mapping[str, Any]) -> Route:
        """The exchange "" stands for none: the routing key is then the name of the fleet's queue."""
        own = {name: getattr(self, name) for name in ROUTE_OPTIONS if getattr(self, name) is not None}
        route = overlay(own, options)
        queue = route.get("queue")
        exchange = route.get("exchange", "")
        key = route.get("routing_key")
        if key and not (exchange or queue):
            raise RoutingError(f"{self.name} has the routing key {key!r} and no exchange. Name one, or a queue.")
        if not (exchange and key):
            key = queue or DEFAULT_QUEUE
        priority = route.get("priority", self.app.conf.task_default_priority)
        return Route(self.reserved_queue, exchange, key, priority, "its Celery fleet")

    def _remote_fields(self) -> dict[str, Any]:
        limits = [self.time_limit, self.soft_time_limit]
        return {"wait": self.wait, "watches": self.watches, "limits": limits}

    def _fields_of_send(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A step always has a priority in the app's store. Its message has one only if somebody chose it."""
        is_chosen = options.get("priority") is not None or self.priority is not None
        has_own_default = self.app.conf.task_default_priority != SETTINGS["task_default_priority"].default
        return {"no_priority": not (is_chosen or has_own_default)}

    def __dir__(self) -> list[str]:
        # These two are the engine's, but stored pickles have them under these names.
        return [name for name in super().__dir__() if name not in ("reserved_queue", "watches")]

    def __repr__(self) -> str:
        return f"<task {self.name} on a Celery fleet>"
