"""Canvases as the JSON that Celery 5 writes and reads."""

from collections.abc import Mapping
from datetime import datetime
from itertools import islice
from typing import Any, Final, Unpack

from nbtasks.canvas.base import Canvas, as_arguments
from nbtasks.canvas.composites import Composite, chain, chord, group
from nbtasks.canvas.inputs import InputFinder
from nbtasks.canvas.nodes import Node
from nbtasks.canvas.options import SendOptions
from nbtasks.canvas.protocols import CanvasApp, CanvasTask, is_task
from nbtasks.canvas.signatures import Signature, argument_tuples, is_call
from nbtasks.exceptions import CanvasError

# What Celery adds to a signature's options to find its own way; the plan makes all of it needless.
_BOOKKEEPING: Final = frozenset(
    {"chord", "chord_size", "group_id", "group_index", "parent_id", "root_id", "reply_to", "stamped_headers"}
    | {"groups", "use_link", "add_to_parent", "compression", "delivery_mode", "retry", "retry_policy"}
)


def signature(
    source: "Canvas[Any] | Mapping[str, Any] | CanvasTask[Any] | str",
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    immutable: bool = False,
    app: CanvasApp | None = None,
    **more: Unpack[SendOptions],
) -> Canvas[Any]:
    """A signature for a task or a task's name, or the canvas that a dict from `to_dict()` describes.

    Args:
        source: A task, a task's name, a dict in Celery's form, or a canvas, which is copied with its fixed ids.
        args: The task's positional arguments, as a tuple or a list.
        kwargs: The task's keyword arguments, as a dict.
        options: Options as a dict.
        immutable: Whether it ignores arguments that come later, such as the result before it.
        app: The app that sends it. By default its tasks' own, or else the current app.
        **more: `countdown`, `eta`, `expires`, `queue`, `exchange`, `routing_key`, `priority`, `time_limit`,
            `soft_time_limit`, `link`, `link_error`, `task_id`, `headers`, `shadow`, `ignore_result`,
            `serializer` and `needs`.

    Example:
        >>> signature(add.name, (1, 2)).delay().get()
        3
    """
    options = {**(options or {}), **more}
    if isinstance(source, Mapping):
        try:
            source = _from_dict(source, app)
        except (KeyError, AttributeError) as error:
            raise CanvasError(f"This dict is not a signature as to_dict() writes it: {error!r}.") from None
    elif isinstance(source, Canvas):
        source = source._deep_copy()
    if isinstance(source, Canvas):
        if immutable:
            options = {**options, "immutable": True}
        return source._called_with(args, kwargs, options)
    if not isinstance(source, str) and not is_task(source):
        raise CanvasError(f"signature() takes a task, its name or a dict, not {type(source).__name__}.")
    return Signature(source, args, kwargs, options, immutable=immutable, app=app)


def chunks(task: Signature[Any], items: Any, size: int) -> group:
    if not isinstance(size, int) or size < 1:
        raise CanvasError(f"chunks() takes how many items go in each step, 1 or more, not {size!r}.")
    rest = iter(argument_tuples(items, "chunks"))
    return group(_over(task, "starmap", chunk) for chunk in iter(lambda: list(islice(rest, size)), []))


def _over(task: Signature[Any], how: str, items: list[Any]) -> Signature[Any]:
    return Signature(task.target, (items,), None, task.options, immutable=True, app=task._app, over=how)


def _from_dict(form: Mapping[str, Any], app: CanvasApp | None) -> Canvas[Any]:
    def read(part: Any) -> Any:
        return [read(item) for item in part] if isinstance(part, list | tuple) else signature(part, app=app)

    name = form["task"]
    kind = form.get("subtask_type")
    args = as_arguments(form.get("args"))
    kwargs = dict(form.get("kwargs") or {})
    options = dict(form.get("options") or {})
    dropped = _BOOKKEEPING | set(options.get("stamped_headers") or ())
    options = {key: value for key, value in options.items() if key not in dropped}
    canvas: Canvas[Any]
    if kind in ("chain", "_chain") or name == "celery.chain":
        canvas = chain(read(kwargs.pop("tasks")))
    elif kind == "group" or name == "celery.group":
        members = read(kwargs.pop("tasks"))
        canvas = members if isinstance(members, group) else group(members)
    elif kind in ("chord", "_chord") or name == "celery.chord":
        body = kwargs.pop("body", None)
        canvas = chord(
            read(kwargs.pop("header")), body and read(body), allow_failures=options.pop("allow_failures", False)
        )
        if options.get("task_id") == canvas.header.id:  # a frozen chord borrows its header's id
            options.pop("task_id", None)
        kwargs = dict(kwargs.pop("kwargs", None) or {})
        if kwargs.keys() == {"kwargs"}:  # Celery nests it anew
            kwargs = dict(kwargs["kwargs"] or {})
    elif name == "celery.chunks":
        return chunks(read(kwargs["task"]), kwargs["it"], kwargs["n"]).set(**options)
    elif name in ("celery.map", "celery.starmap"):
        return _over(read(kwargs["task"]), name.removeprefix("celery."), list(kwargs["it"])).set(**options)
    else:
        canvas = Signature(name, app=app)
    canvas.args = args
    canvas.kwargs = kwargs
    return canvas.set(bool(form.get("immutable")) or canvas.immutable, **options)


def to_dict(canvas: Canvas[Any]) -> dict[str, Any]:
    if isinstance(canvas, Node) or InputFinder().find(canvas.args, canvas.kwargs, is_lazy=False).inputs:
        raise CanvasError(
            f"{canvas!r} is part of a graph, and Celery's form has no shared steps. Pickle the graph instead."
        )
    options = {name: _option(name, value) for name, value in canvas.options.items()}
    args = list(canvas.args)
    kwargs = dict(canvas.kwargs)
    kind = None
    if is_call(canvas):
        name = canvas.name
        if canvas.over:
            kwargs = {"task": Signature(name).to_dict(), "it": args[0]}
            args = []
            name = f"celery.{canvas.over}"
    elif isinstance(canvas, chord):
        name = "celery.chord"
        kind = "chord"
        is_plain = isinstance(canvas.header, group) and canvas.header._is_plain
        header = [to_dict(member) for member in canvas.header._parts()] if is_plain else to_dict(canvas.header)
        kwargs = {"kwargs": kwargs, "header": header, "body": None if canvas.body is None else to_dict(canvas.body)}
        if canvas.allow_failures:
            options["allow_failures"] = True
    else:
        assert isinstance(canvas, Composite)
        kind = "group" if isinstance(canvas, group) else "chain"
        name = f"celery.{kind}"
        kwargs["tasks"] = [to_dict(task) for task in canvas.tasks]
    return {
        "task": name,
        "args": args,
        "kwargs": kwargs,
        "options": options,
        "subtask_type": kind,
        "immutable": canvas.immutable,
    }


def _option(name: str, value: Any) -> Any:
    if name in ("link", "link_error"):
        return [to_dict(callback) for callback in value]
    return value.isoformat() if isinstance(value, datetime) else value
