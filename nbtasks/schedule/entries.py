"""An entry of a schedule, read from Celery's form."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, Final

from nbtasks.canvas import Canvas, Signature
from nbtasks.canvas.base import as_canvas
from nbtasks.core import quantities
from nbtasks.core.settings import checked
from nbtasks.engine import EngineApp
from nbtasks.exceptions import CanvasError, ConfigurationError, suggestion
from nbtasks.schedule.rules import Rule, read_rule
from nbtasks.tasks.task import Task

FLAGS: Final = {"relative": False, "catch_up": False, "overlap": True}
KEYS: Final = ("task", "schedule", "args", "kwargs", "options", *FLAGS)


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    rule: Rule
    canvas: Canvas[Any]
    catch_up: bool
    overlap: bool


def read_entry(app: EngineApp, name: str, form: Any, zone: tzinfo) -> Entry:
    try:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ConfigurationError("Its name must be printable text.")
        if not isinstance(form, Mapping):
            raise ConfigurationError(f"It must be a dict with 'task' and 'schedule', not {type(form).__name__}.")
        for key in form.keys() - KEYS:
            hint = suggestion(str(key), KEYS) or " The options of a send go in 'options'."
            raise ConfigurationError(f"There is no key {key!r}.{hint}")
        for key in {"task", "schedule"} - form.keys():
            raise ConfigurationError(f"It has no {key!r}.")
        relative, catch_up, overlap = (
            checked(key, form.get(key, default), quantities.flag, "Its") for key, default in FLAGS.items()
        )
        return Entry(name, read_rule(form["schedule"], zone, relative), read_canvas(app, form), catch_up, overlap)
    except (ConfigurationError, CanvasError) as error:
        raise type(error)(f"Schedule entry {name!r}: {error}") from None


def read_canvas(app: EngineApp, form: Mapping[str, Any]) -> Canvas[Any]:
    """A copy with no fixed ids, so that every tick gets fresh ones."""
    task = form["task"]
    canvas = Signature(task, app=app) if isinstance(task, str) else task.s() if isinstance(task, Task) else task
    kwargs, options = (form.get(key) or {} for key in ("kwargs", "options"))
    if not isinstance(kwargs, Mapping) or not isinstance(options, Mapping):
        raise ConfigurationError("Its 'kwargs' and 'options' must be dicts.")
    return as_canvas(canvas)._called_with(form.get("args"), kwargs, options).clone()
