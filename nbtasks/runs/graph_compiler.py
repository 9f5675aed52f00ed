"""Compiling a canvas that has nodes.

The canvas that is sent is compiled first, then each input that has no place in it, and the edges between them last.
So nothing recurses along a graph, and a step may have inputs with higher numbers than its own.
"""

from collections import ChainMap, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbtasks.canvas import Canvas, Signature
from nbtasks.canvas.inputs import Input, key_of
from nbtasks.canvas.nodes import Each, Node
from nbtasks.core.calls import RESULT_OF, SAME_VALUE, amend_call, read_call
from nbtasks.core.plan import GREW, JOIN, NO_CAUSE, NO_STEP, TRANSIENT
from nbtasks.exceptions import CanvasError
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.status import refuse_if_ignored
from nbtasks.runs.compiler import Around, Compiler, Entry, Template, check_size, most_steps
from nbtasks.runs.graph_starts import Part, Start, StartFinder, Use, within
from nbtasks.runs.graph_survey import GraphSurvey
from nbtasks.store.records import is_reserved
from nbtasks.tasks.internals import positional_names
from nbtasks.tasks.task import Task


class Taker(NamedTuple):
    """A step with inputs."""

    number: int
    inputs: list[str]  # their keys
    known: Mapping[str, int]  # where to look those up
    start: Start
    barrier: int | None


class GraphCompiler(Compiler):
    """Takes over from a compiler that has met a node."""

    expects_nodes = True

    def __init__(self, plain: Compiler, survey: GraphSurvey) -> None:
        super().__init__(
            plain.registry, plain.router, plain.settings, plain.packer, plain.first, plain.known_tasks_only, plain.scope
        )
        self._code = plain._code
        self._survey = survey
        self._numbers: dict[str, int] = {}  # of each node and input, by its key
        self._known = ChainMap(self._numbers)  # in an errback, its own nodes come first
        self._takers: list[Taker] = []
        self._wanted: deque[tuple[str, Mapping[str, int]]] = deque()
        self._parts: list[Part] = []  # of each step
        self._starts: dict[int, Start] = {}  # of each call and each group with members, within its part
        self._part_canvas: Canvas[Any] | None = None  # of the part that is being compiled
        self._trigger = NO_STEP  # of the errback that is being compiled
        self._triggers: dict[int, int] = {}  # of each step that begins an errback
        self._each_begins: dict[int, int] = {}  # by the step of an `Each`: its first number, as a group's is its join
        self._ungrouped: dict[str, Task[Any, Any]] = {}  # the tasks of the steps that are in no group, by name
        self._tolerant: list[int] = []  # the headers of chords with `allow_failures` that are an `Each`

    def _add_all(self, canvas: Canvas[Any], around: Around) -> int:
        survey = self._survey
        canvases = {key: source for key, source in survey.inputs.items() if isinstance(source, Canvas)}
        check_size(
            self.first + sum(most_steps(it, self.settings) for it in [canvas, *canvases.values()]), self.settings
        )
        head = self._add_part(canvas, around)
        for key, source in canvases.items():  # before the nodes, some of which have their place in these
            if not isinstance(source, Node):
                self._add_input(key)
        while self._wanted:
            key, known = self._wanted.popleft()
            if key not in known:
                self._add_input(key)
        check_size(self.first + len(self.steps), self.settings)
        self._connect()
        self._name_inputs_parameters()
        self._refuse_cycles()
        return head

    def _add_part(self, canvas: Canvas[Any], around: Around) -> int:
        part = Part()
        self._part_canvas = canvas
        head = self._add(canvas, Entry(), around)
        self._parts += [part] * (len(self.steps) - len(self._parts))
        return head

    def _add_input(self, key: str) -> None:
        source = self._survey.inputs[key]
        canvas = source if isinstance(source, Canvas) else self._step_for(source)
        self._name(self._add_part(canvas, Around(self._survey.options[key])), key)

    def _name(self, number: int, key: str) -> None:
        if key not in self._known:
            self._known[key] = number
        step = self._step(number)
        keys = read_call(step.call).keys or []
        if key not in keys:
            step.call = amend_call(step.call, keys=(*keys, key))

    def _step_for(self, handle: AsyncResult[Any]) -> Signature[Any]:
        """A value that exists is copied, since its run may expire first. Workers can wait only in their own store."""
        if not self.packer:
            return Signature(RESULT_OF, (handle.id,))
        reference = reference_of(handle)
        refuse_if_ignored(reference)
        if handle.successful() or not self._is_in_the_store(handle):
            if not handle.ready():
                raise CanvasError(f"{handle!r} is in another store, and has not ended. Pass its get() instead.")
            return Signature(SAME_VALUE, (handle.get(disable_sync_subtasks=False),))
        if reference.has_place():
            self.awaited_runs.add(reference.place.run)
        return Signature(RESULT_OF, (handle.id,))

    def _is_in_the_store(self, handle: AsyncResult[Any]) -> bool:
        store = reference_of(handle).place.connection.store
        return store.location == self._survey.app._engine.sending_connection.store.location

    # The places where it differs from a plain compiler

    def _add(self, canvas: Canvas[Any], entry: Entry, around: Around, is_header: bool = False) -> int:
        """A node runs at its first place. Another place gets a step that only hands its value on."""
        if not isinstance(canvas, Node):
            return super()._add(canvas, entry, around, is_header)
        key, begins = canvas._node_key(), self.first + len(self.steps)
        if key in self._known.maps[0]:
            head = super()._add(Signature(SAME_VALUE, (canvas,), immutable=True), entry, around, is_header)
        else:
            self._known[key] = NO_STEP  # its own callbacks may use it
            head = self._known[key] = super()._add(canvas, entry, around, is_header)
            self._name(head, key)
        if isinstance(canvas, Each):
            self._each_begins[head] = begins
        return head

    def _header_from(self, head: int) -> int | None:
        return self._each_begins.get(head, super()._header_from(head))

    def _close_join(self, number: int, members: list[int], entry: Entry) -> None:
        super()._close_join(number, members, entry)
        if members:
            self._starts[number] = Start(entry.source, entry.delay, entry.eta)

    def _add_side(self, kind: str, callback: Canvas[Any], entry: Entry) -> None:
        """An errback may never run, so nothing else can count on a node that has its place there."""
        if kind != "link_error":
            super()._add_side(kind, callback, entry)
            return
        # An empty group beside the errback succeeds only if that is needed, so its inputs can wait for this.
        trigger = self._add_join(entry, Around())
        self._close_join(trigger, [], entry)
        outside = self._known, self._trigger
        self._known, self._trigger = self._known.new_child(), trigger
        super()._add_side(kind, callback, entry)
        self._known, self._trigger = outside
        for number in range(trigger + 1, self.first + len(self.steps)):
            if self._step(number).source == entry.source:
                self._triggers[number] = trigger

    def _add_call(self, signature: Signature[Any], entry: Entry, around: Around) -> int:
        whole = self._entering(signature, entry)
        opened = self._survey.finder.find(whole.args, whole.kwargs, isinstance(signature, Node))
        start = Start(entry.source, entry.delay, entry.eta)
        if not opened.inputs:
            number = super()._add_call(signature, entry, around)
            self._starts[number] = start
            return number
        barrier = None
        if self._survey.catches_failures and not self._is_alone(signature):
            barrier = self._add_join(Entry(), Around())
        call = signature._copy()
        call.args, call.kwargs = opened.args, opened.kwargs
        number = super()._add_call(call, entry._replace(args=(), kwargs={}), around)
        if entry.catches != NO_CAUSE:  # or else an input's failure would be taken for the one that it catches
            self._wait(number, self._trigger)
            start = start._replace(after=self._trigger)
        self._starts[number] = start
        self._take(number, opened.inputs, start, barrier)
        return number

    def _template(
        self, signature: Signature[Any], entry: Entry, around: Around, args: Any, kwargs: Mapping[str, Any]
    ) -> Template:
        template = super()._template(signature, entry, around, args, kwargs)
        if template.task and around.join == NO_STEP:
            self._ungrouped[template.name] = template.task
        return template

    def _name_inputs_parameters(self) -> None:
        """A group's table also has the parameters of its members' inputs, and those are in no group."""
        names = {name: positional_names(task) for name, task in self._ungrouped.items()}
        for join in {read_call(self._step(taker.number).call).join for taker in self._takers} & self._names.keys():
            self._names[join] = names | self._names[join]

    def _is_alone(self, signature: Signature[Any]) -> bool:
        """Whether it is a whole part, so that no errback or chord is around it."""
        return signature is self._part_canvas and not signature._callbacks()

    def _take(self, number: int, inputs: list[Input], start: Start, barrier: int | None) -> None:
        keys = [key_of(source) for source in inputs]
        self._takers.append(Taker(number, keys, self._known, start, barrier))
        self._wanted.extend((key, self._known) for key in keys)

    def _allow_failures(self, header: int) -> None:
        step = self._step(header)
        if step.flags & JOIN:
            super()._allow_failures(header)
        else:
            step.call = amend_call(step.call, allow_failures=True)
            self._tolerant.append(header)

    # Edges

    def _wait(self, number: int, before: int) -> None:
        self._step(before).next.append(number)
        self._step(number).waits += 1

    def _part(self, number: int) -> Part:
        return self._parts[number - self.first]

    def _connect(self) -> None:
        inputs = {taker.number: [taker.known[key] for key in taker.inputs] for taker in self._takers}
        uses = []
        for taker in self._takers:
            self._connect_inputs(taker, inputs[taker.number])
            uses += [Use(self._part(taker.number), taker.start, self._part(used)) for used in inputs[taker.number]]
        taken = {number for some in inputs.values() for number in some}
        for header in self._tolerant:
            if self._step(header).task == SAME_VALUE or header in taken:
                raise CanvasError(
                    "This each() is the header of a chord with allow_failures, and is also used where failures are "
                    "not allowed. Give the chord a clone() of it."
                )
        finder = StartFinder(self.steps, self._parts, self._starts, self._triggers, self.first)
        finder.set_starts(uses)
        self._apply_starts(finder, inputs)

    def _connect_inputs(self, taker: Taker, inputs: list[int]) -> None:
        step = self._step(taker.number)
        step.call = amend_call(step.call, inputs=tuple(inputs))
        for number in inputs:
            source = self._step(number)
            source.uses += 1
            if source.task == RESULT_OF:
                self._route_like(number, taker.number)
        if step.task == SAME_VALUE:
            self._route_like(taker.number, inputs[0])
            step.flags = (step.flags & ~TRANSIENT) | (self._step(inputs[0]).flags & TRANSIENT)
        if taker.barrier is None:
            for number in inputs:
                self._wait(taker.number, number)
        else:
            # Failures are caught by their steps' numbers, and an input may have any. A join that GREW passes a
            # member's failure on under its own number, which is right before the step's.
            self._close_join(taker.barrier, inputs, Entry())
            self._step(taker.barrier).flags |= GREW
            self._wait(taker.number, taker.barrier)

    def _route_like(self, number: int, other: int) -> None:
        """The default queue may have no worker."""
        step, model = self._step(number), self._step(other)
        if model.queue and not is_reserved(model.queue):
            step.queue, step.priority = model.queue, model.priority

    def _apply_starts(self, finder: StartFinder, inputs: Mapping[int, list[int]]) -> None:
        for number, step in enumerate(self.steps, self.first):
            start = self._part(number).start
            if step.source != NO_STEP or start == Start():
                continue
            step.delay += start.delay
            step.eta = max(step.eta, start.eta)
            if start.after != NO_STEP and not (step.flags & JOIN and self.members[number]):
                self._wait(number, start.after)
                step.call = amend_call(step.call, after=start.after)
        for taker in self._takers:  # a countdown that an input has waited for is not waited for again
            own = within(self._part(taker.number), taker.start)
            if own.delay and any(finder.has_waited_for(number, own) for number in inputs[taker.number]):
                step = self._step(taker.number)
                step.delay = max(step.delay - own.delay, 0)

    def _refuse_cycles(self) -> None:
        waits = [step.waits for step in self.steps]
        ready = [step for step in self.steps if not step.waits]
        for step in ready:
            for after in step.next:
                waits[after - self.first] -= 1
                if not waits[after - self.first]:
                    ready.append(self._step(after))
        if len(ready) < len(self.steps):
            stuck = next(step for step, left in zip(self.steps, waits, strict=True) if left and step.task)
            raise CanvasError(
                f"{stuck.task} could never start: this graph has a step that waits for itself. A node runs at its "
                "first place in a chain, so no link before that place can take its value."
            )
