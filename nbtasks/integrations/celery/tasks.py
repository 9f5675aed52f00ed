"""A fleet's task, as a canvas sees it. It holds neither the fleet nor its URLs, so it can travel with a cell's code."""

from collections.abc import Mapping
from typing import Any, Final

from nbtasks.core import quantities
from nbtasks.core.routing import ROUTE_OPTIONS, Route, overlay
from nbtasks.core.settings import checked
from nbtasks.exceptions import CanvasError, ConfigurationError, RoutingError, suggestion
from nbtasks.tasks.options import TASK_OPTIONS
from nbtasks.tasks.remote import RemoteTask

DEFAULT_QUEUE: Final = "celery"
_SHARED: Final = (*ROUTE_OPTIONS, "expires", "time_limit", "soft_time_limit", "rate_limit", "ignore_result")
OPTIONS: Final = {name: TASK_OPTIONS[name] for name in _SHARED} | {"wait": quantities.flag}


class FleetTask(RemoteTask):
    typing = False
    serializer = "json"
    acks_late = True  # a step that is handed back is picked up, not sent again
    ignore_result = False
    rate_limit = time_limit = soft_time_limit = None  # the app's defaults are for its own workers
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
        raise CanvasError(f"{self.name} runs on a Celery fleet, so it cannot be called here. Use delay().")

    def _route(self, options: Mapping[str, Any]) -> Route:
        """The exchange "" stands for none: the routing key is then the name of the fleet's queue."""
        own = {name: value for name in ROUTE_OPTIONS if (value := getattr(self, name)) is not None}
        route = overlay(own, options)
        queue, exchange, key = route.get("queue"), route.get("exchange", ""), route.get("routing_key")
        if key and not (exchange or queue):
            raise RoutingError(f"{self.name} has the routing key {key!r} and no exchange. Name one, or a queue.")
        key = (key or queue if exchange else queue) or DEFAULT_QUEUE
        priority = route.get("priority", self.app.conf.task_default_priority)
        return Route(self.reserved_queue, exchange, key, priority, "its Celery fleet")

    def _remote_fields(self) -> dict[str, Any]:
        limits = [self.time_limit, self.soft_time_limit]
        return {"wait": self.wait, "watches": self.watches, "limits": limits}

    def __repr__(self) -> str:
        return f"<task {self.name} on a Celery fleet>"
