"""A canvas becomes a flat plan. All that chains, groups, chords and callbacks mean is decided here."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from nbtasks import signals
from nbtasks.canvas import Canvas, Signature, chain, chord, group, is_call
from nbtasks.canvas.composites import check_complete
from nbtasks.canvas.nodes import Node, NodeFound, encoding_arguments, hidden_node_error
from nbtasks.canvas.options import OF_A_RUN, WHOLE, deadline, timestamp
from nbtasks.codec.parameter_names import pack_names
from nbtasks.codec.values import SHARED_SIZE, Packer
from nbtasks.core import needs, quantities
from nbtasks.core.calls import RESULT_OF, SAME_VALUE, amend_call, read_call, write_call
from nbtasks.core.context_variables import call_with
from nbtasks.core.plan import (
    ALONE,
    AT_MOST_ONCE,
    CAPPED,
    ERRBACK,
    HAS_NEEDS,
    JOIN,
    MAX_STEPS,
    NO_CAUSE,
    NO_STEP,
    SCOPED,
    TRANSIENT,
    Plan,
    Step,
)
from nbtasks.core.reprs import format_call
from nbtasks.core.routing import Router, overlay
from nbtasks.core.settings import Settings
from nbtasks.core.shown import shown_arguments
from nbtasks.exceptions import CanvasError, DuplicateIdError, EncodeError, LimitExceededError
from nbtasks.runs.scopes import is_of_a_cell
from nbtasks.tasks import models
from nbtasks.tasks.internals import argument_error, parameters_of, positional_names
from nbtasks.tasks.options import check_time_limits
from nbtasks.tasks.registry import Registry
from nbtasks.tasks.remote import RemoteTask
from nbtasks.tasks.request import pack_headers
from nbtasks.tasks.shipping import code_fields
from nbtasks.tasks.task import Task

NOTHING: Final[Mapping[str, Any]] = {}


class Entry(NamedTuple):
    """What the first steps of a canvas get from what is around it."""

    source: int = NO_STEP
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = NOTHING
    immutable: bool = False
    delay: float = 0
    eta: float = 0
    catches: int = NO_CAUSE  # in an errback: the first step whose failure it is for
    header: int | None = None  # in a chord's body: where the header begins, since its failure is the body's too


class Around(NamedTuple):
    """What all the steps of a canvas get."""

    options: Mapping[str, Any] = NOTHING
    join: int = NO_STEP


class Template(NamedTuple):
    """What the steps of one task with the same options have in common."""

    task: Task[Any, Any] | None
    name: str
    call: str
    queue: str
    priority: int
    flags: int
    interval: float
    as_json: bool
    cap: int
    needs: str
    scope: str


class Compiler:
    """Without a `packer` nothing is encoded or checked, and `arguments` holds each step's, for drawing."""

    expects_nodes = False

    def __init__(
        self,
        registry: Registry,
        router: Router,
        settings: Settings,
        packer: Packer | None,
        first: int = 0,
        known_tasks_only: bool = False,
        scope: str = "",
    ) -> None:
        self.registry = registry
        self.router = router
        self.settings = settings
        self.packer = packer
        self.first = first
        self.known_tasks_only = known_tasks_only
        self.scope = scope
        self.steps: list[Step] = []
        self.fixed_ids: dict[str, int] = {}
        self.members: dict[int, list[int]] = {}
        self.arguments: dict[int, tuple[tuple[Any, ...], Mapping[str, Any]]] = {}
        self.has_needs = False
        self.awaited_runs: set[str] = set()  # those of the handles among its inputs
        self._is_published = any(signals.PUBLISH_RECEIVERS)  # their receivers are given `arguments`
        self._templates: dict[Any, tuple[Template, Any]] = {}
        self._code: dict[int, dict[str, Any]] = {}
        self._names: dict[int, dict[str, list[str]]] = {}  # by join and task: its positional parameters

    def plan(self, canvas: Canvas[Any], head_id: str | None = "", join: int = NO_STEP, uses: int = 0) -> Plan:
        return call_with(encoding_arguments, True, self._plan_any, canvas, head_id, join, uses)

    def _plan_any(self, canvas: Canvas[Any], head_id: str | None, join: int, uses: int) -> Plan:
        """Few canvases have nodes, so each is compiled as if it had none until one turns up."""
        if self.packer:
            try:
                return self._plan(canvas, head_id, join, uses)
            except NodeFound:
                pass
        return self._plan_graph(canvas, head_id, join, uses)

    def _plan_graph(self, canvas: Canvas[Any], head_id: str | None, join: int, uses: int) -> Plan:
        from nbtasks.runs.graph_compiler import GraphCompiler  # it builds on this module
        from nbtasks.runs.graph_survey import GraphSurvey

        survey = GraphSurvey(canvas)
        if not (survey.has_nodes or self.packer):
            return self._plan(canvas, head_id, join, uses)
        graph = GraphCompiler(self, survey)
        plan = graph._plan(canvas, head_id, join, uses)
        vars(self).update({name: getattr(graph, name) for name in vars(self)})  # callers read what was compiled
        return plan

    def _plan(self, canvas: Canvas[Any], head_id: str | None, join: int, uses: int) -> Plan:
        self._sent = None if self.first else canvas  # steps that join a run later come after its first ones
        head = self._add_all(canvas, Around(NOTHING, join))
        step = self.steps[head - self.first]
        step.uses += uses
        if self.packer:
            if head_id is not None and head not in self.fixed_ids.values():
                step.call = amend_call(step.call, id=head_id)
            for number, members in sorted(self.members.items()):  # a join comes before those inside it
                joined = self.steps[number - self.first]
                joined.args = self.packer.value(spans(members), True, SHARED_SIZE)
                if number in self._names:
                    joined.call = amend_call(joined.call, names=pack_names(self._names[number], self.packer.codec))
                for member in members if joined.uses else ():
                    self.steps[member - self.first].uses += joined.uses
        return Plan(self.steps, head, self.first, self.fixed_ids, self.packer.blobs() if self.packer else {})

    def _add_all(self, canvas: Canvas[Any], around: Around) -> int:
        return self._add(canvas, Entry(), around)

    def _step(self, number: int) -> Step:
        return self.steps[number - self.first]

    def _add(self, canvas: Canvas[Any], entry: Entry, around: Around, is_header: bool = False) -> int:
        """Add a canvas's steps, and return the number of its head."""
        begins = self.first + len(self.steps)
        if canvas.options and canvas is not self._sent and not OF_A_RUN.isdisjoint(canvas.options):
            raise CanvasError(
                f"The option {min(OF_A_RUN.intersection(canvas.options))!r} is for a whole run, and is set on a part "
                "of one. Give it to apply_async()."
            )
        if is_call(canvas):
            head = self._add_call(canvas, entry, around)
            if not canvas.options:
                return head
        else:
            check_complete(canvas)
            inner, inside = self._entering(canvas, entry), self._inside(canvas, around)
            if isinstance(canvas, group):
                head = self._add_join(inner, around)
                errbacks = () if is_header else canvas.options.get("link_error", ())
                self._close_join(head, self._add_members(canvas, inner, inside._replace(join=head), errbacks), inner)
            elif isinstance(canvas, chord):
                assert canvas.body is not None
                header = self._add(canvas.header, inner, inside, is_header=True)
                if canvas.allow_failures:
                    self._allow_failures(header)
                head = self._add(canvas.body, Entry(header, header=self._header_from(header)), inside, is_header)
            else:
                assert isinstance(canvas, chain)
                for place, task in enumerate(canvas.tasks, 1):
                    head = self._add(task, inner, inside, is_header or place < len(canvas.tasks))
                    inner = Entry(head, header=self._header_from(head))
        self._finish(canvas, head)
        if is_header or not isinstance(canvas, group):
            self._add_errbacks(canvas.options.get("link_error", ()), head, begins, entry)
        elif entry.header is not None:  # its members' failures are seen to; this is for its header's
            self._add_errbacks(canvas.options.get("link_error", ()), entry.source, begins, entry)
        return head

    def _header_from(self, head: int) -> int | None:
        """Where the group begins that this step ends, if it ends one."""
        return head if self.steps[head - self.first].flags & JOIN else None

    def _allow_failures(self, header: int) -> None:
        if self.members[header]:
            self._step(header).floor = header

    def _entering(self, canvas: Canvas[Any], entry: Entry) -> Entry:
        if canvas.immutable:
            entry = entry._replace(args=canvas.args, kwargs=canvas.kwargs, immutable=True)
        elif canvas.args or canvas.kwargs:
            entry = entry._replace(args=(*entry.args, *canvas.args), kwargs={**canvas.kwargs, **entry.kwargs})
        if "countdown" in canvas.options:
            entry = entry._replace(delay=entry.delay + max(canvas.options["countdown"], 0))
        if "eta" in canvas.options:
            entry = entry._replace(eta=max(entry.eta, timestamp(canvas.options["eta"], self.settings.naive_zone())))
        return entry

    def _inside(self, canvas: Canvas[Any], around: Around) -> Around:
        own = {name: value for name, value in canvas.options.items() if name not in WHOLE}
        return around._replace(options=overlay(around.options, own)) if own else around

    def _finish(self, canvas: Canvas[Any], head: int) -> None:
        if (fixed := canvas.id) and self.packer:
            if self.fixed_ids.get(fixed, head) != head:
                raise DuplicateIdError(f"The id {fixed!r} is used twice in this canvas. Use a clone(), which drops it.")
            self.fixed_ids[fixed] = head
            self.steps[head - self.first].call = amend_call(self.steps[head - self.first].call, id=fixed)
        for callback in canvas.options.get("link", ()):
            self._add_side("link", callback, Entry(head))

    def _add_errbacks(self, errbacks: Sequence[Any], head: int, begins: int, entry: Entry) -> None:
        for errback in errbacks:
            catches = begins if entry.header is None else entry.header
            self._add_side("link_error", errback, Entry(head, catches=catches))

    def _add_side(self, kind: str, callback: Canvas[Any], entry: Entry) -> None:
        step = self.steps[self._add(callback, entry, Around()) - self.first]
        step.call = amend_call(step.call, side=(kind, entry.source))

    def _add_join(self, entry: Entry, around: Around) -> int:
        """A join is numbered before its members, so that they can name it and it can catch their failures."""
        call = write_call({"join": around.join})
        self.steps.append(Step("", call, b"", "", 0, entry.source, 0, [], JOIN))
        return self.first + len(self.steps) - 1

    def _add_members(self, canvas: group, entry: Entry, around: Around, errbacks: Sequence[Any]) -> list[int]:
        heads = []
        for member in canvas.tasks:
            if isinstance(member, group):  # spliced in; it has a join of its own only for its id and links
                inner = self._entering(member, entry)
                own = self._add_join(inner, around) if member.id or "link" in member.options else None
                more = [*errbacks, *member.options.get("link_error", ())]
                heads += (spliced := self._add_members(member, inner, self._inside(member, around), more))
                if own is not None:
                    self._close_join(own, spliced, inner)
                    self._finish(member, own)
            else:
                begins = self.first + len(self.steps)
                heads.append(self._add(member, entry, around))
                if errbacks:
                    self._add_errbacks(errbacks, heads[-1], begins, entry._replace(header=None))
        return heads

    def _close_join(self, number: int, members: list[int], entry: Entry) -> None:
        join, self.members[number] = self.steps[number - self.first], members
        for member in members:
            self.steps[member - self.first].next.append(number)
        join.waits = len(members)
        if not members:
            self._hang(join, number, entry)

    def _hang(self, step: Step, number: int, entry: Entry) -> None:
        if entry.source != NO_STEP:
            step.waits = 1
            self.steps[entry.source - self.first].next.append(number)
        if entry.catches != NO_CAUSE:
            step.flags |= ERRBACK
            step.floor = entry.catches

    def _add_call(self, signature: Signature[Any], entry: Entry, around: Around) -> int:
        args, kwargs = signature.args, signature.kwargs
        if signature.options or signature.immutable or entry.args or entry.kwargs:
            if isinstance(signature, Node) and not self.expects_nodes:
                raise NodeFound(signature)
            entry = self._entering(signature, entry)
            args, kwargs = entry.args, entry.kwargs  # type: ignore[assignment]
            around = self._inside(signature, around)
        template = self._template(signature, entry, around, args, kwargs)
        number = self.first + len(self.steps)
        step = Step(template.name, template.call, b"", template.queue, template.priority, entry.source, 0, [])
        step.flags, step.interval, step.delay, step.eta = template.flags, template.interval, entry.delay, entry.eta
        if entry.delay or entry.eta:
            step.call = amend_call(step.call, delayed=True)
        if template.cap:
            step.cap = template.cap
        if template.needs:
            step.needs = template.needs
        if template.scope:
            step.scope = template.scope
        given = 0
        if entry.source != NO_STEP:
            self._hang(step, number, entry)
            if not entry.immutable:
                given = 1
                self.steps[entry.source - self.first].uses += entry.catches == NO_CAUSE
        if self.packer:
            if (template.task and argument_error(template.task, given + len(args), tuple(kwargs))) or signature.over:
                _check_call(template.task, signature.over, step, given, args, kwargs)
            if template.as_json and template.task and template.task.pydantic and not signature.over:
                args, kwargs = models.as_json(template.task, given, args, kwargs)
            if self._is_published:
                self.arguments[number] = args, kwargs
            try:
                step.args = self.packer.arguments(args, kwargs, template.as_json)
            except (EncodeError, LimitExceededError) as error:
                call = format_call(template.name, *_shown(step, args, kwargs))
                raise type(error)(f"An argument of {call} cannot be sent: {error}") from None
            except NodeFound as found:
                if self.expects_nodes:  # and those that it could find have been taken out
                    raise hidden_node_error(
                        format_call(template.name, *_shown(step, args, kwargs)), found.node
                    ) from None
                raise
        else:
            self.arguments[number] = _shown(step, args, kwargs)
        self.steps.append(step)
        return number

    def _code_fields(self, task: Task[Any, Any], packer: Packer) -> dict[str, Any]:
        """A node among a task's globals travels with it, as any variable does."""
        if id(task) not in self._code:
            self._code[id(task)] = call_with(encoding_arguments, False, code_fields, task, packer)
        return self._code[id(task)]

    def _template(
        self, signature: Signature[Any], entry: Entry, around: Around, args: Any, kwargs: Mapping[str, Any]
    ) -> Template:
        options = around.options
        key = signature.target, entry.immutable, signature.over, around.join, repr(options) if options else ""
        if known := self._templates.get(key):
            return known[0]
        router = self.router
        task = self.registry.resolve(signature.target)
        if task is None and self.known_tasks_only and signature.name not in (RESULT_OF, SAME_VALUE):
            task = self.registry[signature.name]
        name = task.name if task else signature.name
        if isinstance(task, RemoteTask):
            route = task._route(options)
        else:
            route = router.resolve(name, task, options, args, kwargs)

        def option(name: str, setting: str) -> Any:
            if name in options:
                return options[name]
            return getattr(task, name) if task else self.settings[setting]

        fields: dict[str, Any] = {name: options[name] for name in _PASSED_ON if name in options}
        fields.update(
            immutable=entry.immutable, over=signature.over, join=around.join, locals=self.settings.capture_locals
        )
        if fields["locals"] is None and ("argsrepr" in options or "kwargsrepr" in options):
            fields["locals"] = False  # a failure's variables would show the arguments
        if signature.over == "each":
            _check_each(task)
            fields.update(over=None, each=True)
        if (route.exchange, route.routing_key) != (route.queue, route.queue):
            fields.update(exchange=route.exchange, routing_key=route.routing_key)
        if (expires := options.get("expires", task and task.expires)) is not None:
            fields["expires"] = deadline(expires, self.settings.naive_zone())
        if "needs" in options or (task and task.needs):
            sent = options.get("needs")
            fields.update(needs=needs.combined(task.needs if task else None, sent), sent_needs=sent)
        as_json = False
        if self.packer:
            if "headers" in fields:
                fields["headers"] = pack_headers(fields["headers"], self.packer.codec)
            fields["json"] = as_json = self.packer.wants_json(option("serializer", "task_serializer"))
            if task:
                fields.update(self._code_fields(task, self.packer))
                if isinstance(task, RemoteTask):
                    fields["foreign"] = fields["foreign"] | task._fields_of_send(options)
                if around.join != NO_STEP:
                    self._names.setdefault(around.join, {})[name] = positional_names(task)
        flags = TRANSIENT if option("ignore_result", "task_ignore_result") else 0
        if not option("acks_late", "task_acks_late"):
            flags |= AT_MOST_ONCE | ALONE
        hard = option("time_limit", "task_time_limit")
        if hard:
            flags |= ALONE
            if "soft_time_limit" in options or "time_limit" not in options:  # one send may cut a task short
                check_time_limits(name, option("soft_time_limit", "task_soft_time_limit"), hard)
        calls_task = signature.over != "each" and name not in (RESULT_OF, SAME_VALUE)
        cap = (task.concurrency or 0) if task and calls_task else 0
        if cap:  # that keeps it out of batches too, and ALONE would keep it from sharing an executor
            flags = flags & ~ALONE | CAPPED
        rate = option("rate_limit", "task_default_rate_limit")
        interval = quantities.interval(rate) if rate and calls_task else 0
        wanted = ""
        if fields.get("needs"):
            self.has_needs = True
            if calls_task:
                flags, wanted = flags | HAS_NEEDS, needs.to_text(fields["needs"])
        scope = ""
        if self.scope and task and is_of_a_cell(task):
            flags, scope = flags | SCOPED, self.scope
        template = Template(
            task, name, write_call(fields), route.queue, route.priority, flags, interval, as_json, cap, wanted, scope
        )
        if not router.reads_arguments:
            self._templates[key] = template, options  # holding the options keeps their repr their own
        return template


_PASSED_ON: Final = ("time_limit", "soft_time_limit", "headers", "shadow", "argsrepr", "kwargsrepr")


def _shown(step: Step, args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    call = read_call(step.call)
    return shown_arguments(args, kwargs, call.argsrepr, call.kwargsrepr)


def _check_call(
    task: Task[Any, Any] | None, over: str | None, step: Step, given: int, args: Any, kwargs: Mapping[str, Any]
) -> None:
    if task is None:
        return
    if over == "each":
        why, given = argument_error(task, 1, tuple(kwargs)), 0
    elif over:
        counts = {1 if over == "map" else len(item) for item in args[0]}
        why = next(filter(None, (argument_error(task, count) for count in counts)), None)
    elif given and step.flags & ERRBACK and not task._internals.bind:
        why = argument_error(task, 3 + len(args), tuple(kwargs))
    else:
        why = argument_error(task, given + len(args), tuple(kwargs))
    if why:
        hint = " It is given the result before it as its first argument; .si() would leave that out." if given else ""
        call = format_call(f"{task.name}.{over}" if over else task.name, *_shown(step, args, kwargs))
        raise CanvasError(f"{call} does not fit {task.name}{parameters_of(task)}: {why}.{hint}")


def _check_each(task: Task[Any, Any] | None) -> None:
    if isinstance(task, RemoteTask):
        raise CanvasError(
            f"{task.name} runs elsewhere, so its each() cannot wait for a step's list. Have a bound task take the list "
            "and return self.replace(...) with the group."
        )


def spans(numbers: list[int]) -> list[int]:
    """Numbers as [start, stop, start, stop, ...]."""
    if numbers and numbers[-1] - numbers[0] == len(numbers) - 1 and numbers == sorted(numbers):
        return [numbers[0], numbers[-1] + 1]
    edges: list[int] = []
    for number in numbers:
        if edges and edges[-1] == number:
            edges[-1] += 1
        else:
            edges += (number, number + 1)
    return edges


def most_steps(canvas: Canvas[Any], conf: Settings) -> int:
    """No fewer steps than its plan will have, apart from a graph's inputs.

    A canvas past a limit is refused here, before any step is made.
    """
    sizes: dict[int, tuple[int, int]] = {}  # steps and depth of each composite, which may be used many times

    def measure(canvas: Canvas[Any], room: int) -> tuple[int, int]:
        if id(canvas) not in sizes and room >= 0:
            parts, callbacks = canvas._parts(), canvas._callbacks()
            steps, depth = int(is_call(canvas) or isinstance(canvas, group)), 0
            for part in parts:
                if part.options or type(part) is not Signature:
                    more, below = measure(part, room - 1)
                    steps, depth = steps + more, max(depth, below)
                else:
                    steps += 1
            members = steps
            for callback in callbacks:
                more, below = measure(callback, room - 1)
                per_member = isinstance(canvas, group) and any(
                    callback is e for e in canvas.options.get("link_error", ())
                )
                steps, depth = steps + more * (members if per_member else 1), max(depth, below)
            sizes[id(canvas)] = steps, depth + bool(parts or callbacks)
        if room < 0 or sizes[id(canvas)][1] > room:
            raise LimitExceededError(
                f"This canvas contains itself, or is nested more than {conf.max_nesting} deep (the setting "
                "max_nesting)."
            )
        return sizes[id(canvas)]

    count = 1 if type(canvas) is Signature and not canvas.options else measure(canvas, conf.max_nesting)[0]
    check_size(count, conf)
    return count


def check_size(count: int, conf: Settings) -> None:
    if count > (limit := min(conf.max_steps, MAX_STEPS)):
        raise LimitExceededError(
            f"This run would have {count:,} steps, and the limit is {limit:,} (the setting max_steps). "
            "Split it, or put several items in each step with chunks()."
        )
