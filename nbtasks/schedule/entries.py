"""An entry of a schedule, read from Celery's form."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any, Final, TypedDict

from nbtasks.canvas import Canvas, Signature
from nbtasks.canvas.base import as_canvas
from nbtasks.core import quantities
from nbtasks.core.quantities import Duration
from nbtasks.core.settings import checked
from nbtasks.engine import EngineApp
from nbtasks.exceptions import CanvasError, ConfigurationError, suggestion
from nbtasks.schedule.rules import Asked, Rule, read_rule
from nbtasks.tasks.task import Task

FLAGS: Final = {"relative": False, "catch_up": False, "overlap": True}
KEYS: Final = ("task", "schedule", "args", "kwargs", "options", *FLAGS)


class EntryOptions(TypedDict, total=False):
    """The options of a send, which each of an entry's ticks takes."""

    queue: Any
    exchange: Any
    routing_key: str | None
    priority: int | None
    task_id: str | None
    link: Any
    link_error: Any
    countdown: Duration | None
    eta: datetime | str | None
    expires: Duration | datetime | None
    time_limit: Duration | None
    soft_time_limit: Duration | None
    needs: Mapping[str, float | str] | None
    ignore_result: bool | None
    serializer: str | None
    headers: Mapping[str, Any] | None
    shadow: str | None


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    rule: Rule
    canvas: Canvas[Any]
    catch_up: bool
    overlap: bool


def read_entry(app: EngineApp, name: str, definition: Any, zone: tzinfo) -> Entry:
    try:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ConfigurationError("Its name must be printable text.")
        _check_keys(definition)
        relative = _flag(definition, "relative")
        catch_up = _flag(definition, "catch_up")
        overlap = _flag(definition, "overlap")
        rule = read_rule(definition["schedule"], zone, relative)
        if isinstance(rule, Asked):
            if catch_up:
                raise ConfigurationError("With an is_due of its own, missed ticks are not known. Drop catch_up.")
            if hasattr(type(rule.schedule), "app"):
                rule.schedule.app = app  # for its zone
        return Entry(name, rule, read_canvas(app, definition), catch_up, overlap)
    except (ConfigurationError, CanvasError) as error:
        raise type(error)(f"Schedule entry {name!r}: {error}") from None


def _check_keys(definition: Any) -> None:
    if not isinstance(definition, Mapping):
        raise ConfigurationError(f"It must be a dict with 'task' and 'schedule', not {type(definition).__name__}.")
    unknown = [key for key in definition if key not in KEYS]
    if unknown:
        hint = suggestion(str(unknown[0]), KEYS) or " The options of a send go in 'options'."
        raise ConfigurationError(f"There is no key {unknown[0]!r}.{hint}")
    missing = [key for key in ("task", "schedule") if key not in definition]
    if missing:
        raise ConfigurationError(f"It has no {missing[0]!r}.")


def _flag(definition: Mapping[str, Any], key: str) -> bool:
    value: bool = checked(key, definition.get(key, FLAGS[key]), quantities.flag, "Its")
    return value


def read_canvas(app: EngineApp, definition: Mapping[str, Any]) -> Canvas[Any]:
    """A copy with no fixed ids, so that every tick gets fresh ones."""
    canvas = definition["task"]
    if isinstance(canvas, str):
        canvas = Signature(canvas, app=app)
    elif isinstance(canvas, Task):
        canvas = canvas.s()
    kwargs = definition.get("kwargs") or {}
    options = definition.get("options") or {}
    if not isinstance(kwargs, Mapping) or not isinstance(options, Mapping):
        raise ConfigurationError("Its 'kwargs' and 'options' must be dicts.")
    return as_canvas(canvas)._sent_with(definition.get("args"), kwargs, options).clone()
