"""Which queue a step goes to, and why."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypedDict, Unpack

from nbtasks.core import quantities
from nbtasks.core.celery_settings import FOR_PRIORITIES
from nbtasks.core.completion import names_without
from nbtasks.core.current import Shown
from nbtasks.core.settings import Settings, checked, import_object
from nbtasks.exceptions import ConfigurationError, RoutingError, suggestion

DESTINATION: Final[tuple[str, ...]] = ("queue", "exchange", "routing_key")
ROUTE_OPTIONS: Final = (*DESTINATION, "priority")
RESERVED: Final = "@"  # begins the name of a queue that ordinary workers never serve
LONGEST_NAME: Final = 255  # bytes, as in AMQP
_UNHONOURED_ARGUMENTS: Final = {
    "max_priority": FOR_PRIORITIES,
    "message_ttl": "Give its tasks or their sends expires=.",
    "max_length": "A queue drops no steps.",
    "max_length_bytes": "A queue drops no steps.",
    "dead_letter_exchange": "A failed step stays in the store, and link_error can act on it.",
    "single_active_consumer": "For one step at a time, give its task concurrency=1.",
}


class Route(NamedTuple):
    queue: str
    exchange: str
    routing_key: str
    priority: int
    reason: str  # what chose the queue

    def __str__(self) -> str:
        return f"queue {self.queue!r}, priority {self.priority}, chosen by {self.reason}"


class Binding(NamedTuple):
    queue: str
    exchange: str
    kind: str
    key: str

    def matches(self, exchange: str, routing_key: str) -> bool:
        if exchange != self.exchange:
            return False
        return topic_matches(self.key, routing_key) if self.kind == "topic" else self.key == routing_key


class Rule(NamedTuple):
    """One entry of `task_routes`: a name, a glob or a regex with its route, or a function with none."""

    pattern: str | re.Pattern[str] | Callable[..., Any]
    route: Mapping[str, Any] | None

    def route_for(
        self, name: str, task: Any, options: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Mapping[str, Any] | None:
        """None if the rule does not apply to this call."""
        if isinstance(self.pattern, str):
            glob = re.sub(r"[\[?]", r"[\g<0>]", self.pattern)  # only `*` is special
            return self.route if fnmatch.fnmatchcase(name, glob) else None
        if isinstance(self.pattern, re.Pattern):
            return self.route if self.pattern.match(name) else None
        found = self.pattern(name, args, kwargs, dict(options), task=task)
        return _checked_route(found) if found else None

    def __str__(self) -> str:
        if isinstance(self.pattern, re.Pattern):
            return f"regex {self.pattern.pattern!r}"
        if isinstance(self.pattern, str):
            return f"{'glob' if '*' in self.pattern else 'name'} {self.pattern!r}"
        return f"function {getattr(self.pattern, '__name__', type(self.pattern).__name__)}"


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


def topic_matches(pattern: str, routing_key: str) -> bool:
    """As AMQP: words are split at dots, `*` is one word, and `#` is any number of them, even none."""
    words = _words(routing_key)
    reached = {0}  # how many of the words the pattern so far can stand for
    for part in _words(pattern):
        if not reached:
            return False
        if part == "#":
            reached = set(range(min(reached), len(words) + 1))
        else:
            reached = {done + 1 for done in reached if done < len(words) and part in ("*", words[done])}
    return len(words) in reached


def overlay(older: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    """Merge options. A newer destination replaces an older one, however each is spelled."""
    dropped: Sequence[str] = ()
    if "queue" in newer:
        dropped = DESTINATION
    elif "exchange" in newer or "routing_key" in newer:
        dropped = ["queue"]
    return {**{name: value for name, value in older.items() if name not in dropped}, **newer}


def name_of(entity: Any) -> str:
    """The name of a kombu `Queue` or `Exchange`, or the string itself."""
    name = getattr(entity, "name", entity)
    if not isinstance(name, str):
        raise ValueError("a name, or a kombu Queue or Exchange")
    return name


def queue_name(queue: Any) -> str:
    name = name_of(queue)
    if not name or name[0] == RESERVED or not name.isprintable() or len(name.encode()) > LONGEST_NAME:
        raise ValueError(f"a printable name of 1 to {LONGEST_NAME} bytes that does not begin with '@'")
    return name


class RouteOptions(TypedDict, total=False):
    """The keys of `READERS`, for editors and type checkers."""

    queue: Any  # a name or a kombu Queue
    exchange: Any  # a name or a kombu Exchange
    routing_key: str | None
    priority: int | None


READERS: Final[Mapping[str, Callable[[Any], Any]]] = {
    "queue": queue_name,
    "exchange": name_of,
    "routing_key": quantities.text,
    "priority": quantities.priority,
}


def _checked_route(route: Any) -> dict[str, Any]:
    options = dict(route) if isinstance(route, Mapping) else {"queue": route}
    for celery_only in ("exchange_type", "delivery_mode"):  # the declared queues say the first
        options.pop(celery_only, None)
    unknown = options.keys() - READERS.keys()
    if unknown:
        name = unknown.pop()
        raise ConfigurationError(f"A route has no option {name!r}.{suggestion(name, READERS)}")
    return {
        name: checked(name, value, READERS[name], "Route option")
        for name, value in options.items()
        if value is not None
    }


def _check_declaration(queue: str, declared: Mapping[str, Any]) -> None:
    """RabbitMQ holds no steps, so it cannot order, drop or divert them."""
    given = {**declared, **(declared.get("queue_arguments") or {})}
    for name, value in given.items():
        advice = _UNHONOURED_ARGUMENTS.get(name.removeprefix("x-").replace("-", "_"))
        if advice and value is not None:
            raise ConfigurationError(f"Queue {queue!r} has {name!r}, which nbtasks cannot honour. Remove it. {advice}")


def _is_pair(entry: Any) -> bool:
    return (
        isinstance(entry, tuple | list)
        and len(entry) == 2
        and isinstance(entry[0], str | re.Pattern)
        and not callable(entry[1])
    )


def _rules(routes: Any) -> Iterator[Rule]:
    if isinstance(routes, Mapping) or (isinstance(routes, list | tuple) and all(map(_is_pair, routes))):
        pairs = routes.items() if isinstance(routes, Mapping) else routes
        rules = [Rule(pattern, _checked_route(route)) for pattern, route in pairs]
        # Within one table an exact name wins over a pattern, wherever it stands.
        yield from sorted(rules, key=lambda rule: not isinstance(rule.pattern, str) or "*" in rule.pattern)
    elif isinstance(routes, list | tuple):
        for entry in routes:
            yield from _rules([entry] if _is_pair(entry) else entry)
    elif isinstance(routes, str):
        yield from _rules(import_object(routes))
    elif callable(routes):
        yield Rule(routes, None)
    else:
        raise ConfigurationError(f"task_routes takes a mapping, pairs, a function, or a list of those, not {routes!r}.")


class Router(Shown):
    """Chooses each step's queue: `app.router`. It has the routing settings as they were when it was made.

    Example:
        >>> app.conf.task_routes = {"mail.*": "mail"}
        >>> app.router.explain("mail.send").queue
        'mail'
    """

    def __init__(
        self, conf: Settings, find_task: Callable[[str], Any], tasks: Callable[[], Iterable[Any]] = tuple
    ) -> None:
        self._find_task = find_task
        self._tasks = tasks
        self._create_missing: bool = conf.task_create_missing_queues
        self._default_priority: int = conf.task_default_priority
        self._exchange_kind: str = conf.task_default_exchange_type
        self.default_queue: str = checked("task_default_queue", conf.task_default_queue, queue_name)
        self.default_exchange: str = conf.task_default_exchange or self.default_queue
        self.rules = list(_rules(conf.task_routes)) if conf.task_routes else []
        self.reads_arguments = any(rule.route is None for rule in self.rules)
        self.bindings = list(self._declared(conf.task_queues or ()))
        if all(binding.queue != self.default_queue for binding in self.bindings):
            key = conf.task_default_routing_key or self.default_queue
            self.bindings.append(Binding(self.default_queue, self.default_exchange, self._exchange_kind, key))

    @property
    def queues(self) -> list[str]:
        """The declared queues and the default one.

        Example:
            >>> app.router.queues
            ['default']
        """
        return list(dict.fromkeys(binding.queue for binding in self.bindings))

    def _declared(self, queues: Any) -> Iterator[Binding]:
        if isinstance(queues, str) or hasattr(queues, "name"):
            queues = [queues]
        for queue in queues:
            name = checked("task_queues", queue, queue_name)
            if isinstance(queues, Mapping):
                entry = queues[queue] or {}
                _check_declaration(name, entry)
                kind = entry.get("exchange_type", self._exchange_kind)
                exchange = name_of(entry.get("exchange") or self.default_exchange)
                yield self._binding(name, exchange, kind, entry.get("binding_key") or entry.get("routing_key"))
                continue
            _check_declaration(name, getattr(queue, "__dict__", {}))
            for link in getattr(queue, "bindings", None) or [queue]:
                entity = getattr(link, "exchange", None)
                key = getattr(link, "routing_key", None)
                if entity and entity.name:
                    yield self._binding(name, entity.name, entity.type, key)
                else:
                    yield self._binding(name, self.default_exchange, self._exchange_kind, key)

    def _binding(self, queue: str, exchange: str, kind: str, key: str | None) -> Binding:
        if kind not in ("direct", "topic"):
            raise ConfigurationError(
                f"Exchange {exchange!r} is of type {kind!r}. A step runs once, so use 'direct' or 'topic'."
            )
        return Binding(queue, exchange, kind, key or queue)

    def explain(
        self,
        task: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[RouteOptions],
    ) -> Route:
        """Say where a call would go, and by which rule.

        Args:
            task: A task, or its name.
            args: The task's positional arguments, as a tuple or a list.
            kwargs: The task's keyword arguments, as a dict.
            **options: `queue`, `exchange`, `routing_key` and `priority`, as at a send.

        Example:
            >>> print(app.router.explain(add, queue="math"))
            queue 'math', priority 5, chosen by the options of the call
        """
        name = task if isinstance(task, str) else task.name
        return self.resolve(name, self._find_task(name), _checked_route(options), args, kwargs or {})

    def resolve(
        self, name: str, task: Any, options: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Route:
        own = {}
        for option in ROUTE_OPTIONS:
            value = getattr(task, option, None)
            if value is not None:
                own[option] = value
        layers = (
            *self._first_rule(name, task, options, args, kwargs),
            ("the task's own options", own and _checked_route(own)),
            ("the options of the call", options),
        )
        queue: str | None = self.default_queue
        exchange = key = None
        priority = self._default_priority
        reason = "task_default_queue"
        for source, layer in layers:
            priority = layer.get("priority", priority)
            if "queue" in layer:
                queue = layer["queue"]
                exchange = layer.get("exchange")
                key = layer.get("routing_key")
                reason = source
            elif "exchange" in layer or "routing_key" in layer:
                if queue:
                    exchange, key = self._to_queue(queue, exchange, key, name)
                exchange = layer.get("exchange", exchange)
                key = layer.get("routing_key", key)
                queue = None
                reason = source
        if queue:
            return Route(queue, *self._to_queue(queue, exchange, key, name), priority, reason)
        assert exchange is not None and key is not None
        for binding in self.bindings:
            if binding.matches(exchange, key) or (not exchange and binding.queue == key):
                return Route(binding.queue, exchange, key, priority, reason)
        raise RoutingError(
            f"Task {name!r} goes to exchange {exchange!r} with routing key {key!r} (chosen by {reason}), and no "
            "queue in task_queues is bound to that. Declare one, or name a queue."
        )

    def _to_queue(self, queue: str, exchange: str | None, key: str | None, task: str) -> tuple[str, str]:
        for binding in self.bindings:
            if binding.queue == queue:
                return exchange or binding.exchange, key or binding.key
        if not self._create_missing:
            raise RoutingError(
                f"Task {task!r} goes to queue {queue!r}, which is not in task_queues, and "
                f"task_create_missing_queues is off.{suggestion(queue, self.queues)}"
            )
        return exchange or queue, key or queue

    def _first_rule(
        self, name: str, task: Any, options: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[tuple[str, Mapping[str, Any]]]:
        for rule in self.rules:
            route = rule.route_for(name, task, options, args, kwargs)
            if route is not None:
                return [(f"task_routes ({rule})", route)]
        return []

    def __dir__(self) -> list[str]:
        return names_without(
            self, "bindings", "default_exchange", "default_queue", "reads_arguments", "resolve", "rules"
        )

    def __repr__(self) -> str:
        rules = [f"{rule} -> {rule.route or 'what it returns'}" for rule in self.rules]
        own = [f"task {task.name!r} -> queue {task.queue!r}" for task in self._tasks() if task.queue]
        return "\n".join([*own, *rules, f"anything else -> queue {self.default_queue!r}"])
