"""`table()` and `metrics()`: a group's members, and what they have recorded, as pandas DataFrames."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbtasks.core import plan
from nbtasks.core.reprs import short_name
from nbtasks.display.snapshot_reader import seconds_of
from nbtasks.display.step_arguments import ArgumentNames
from nbtasks.display.sweeps.columns import ColumnNames, import_pandas, series_of, transposed
from nbtasks.display.sweeps.parameters import Parameter, ParameterReader, by_name, is_among
from nbtasks.exceptions import CanvasError
from nbtasks.remote import starts
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.arguments import flattened
from nbtasks.results.members import links_in_place_of, links_of, steps_of_link
from nbtasks.results.metrics import read_metrics
from nbtasks.results.reader import Reader
from nbtasks.results.sweep import Member, Sweep
from nbtasks.store.records import Record, Value


def _sweep_of(handle: AsyncResult[Any]) -> tuple[Sweep, ParameterReader]:
    reference = reference_of(handle)
    sweep = Sweep(reference.reader, reference.place.number)
    return sweep, ParameterReader(sweep.reader, ArgumentNames(sweep.reader, handle.app.tasks, sweep.join))


# table()


def table(handle: AsyncResult[Any]) -> Any:
    pandas, (sweep, parameter_reader) = import_pandas("table"), _sweep_of(handle)
    if len(sweep.groups) > 1:
        raise CanvasError(
            f"table() is of one group, and this step takes the values of {len(sweep.groups)}. "
            "Pick one by the object that was sent, as in run[trials].table()."
        )
    is_interrupted = reference_of(handle).place.connection.is_interrupted(sweep.reader.info())
    parameters, results, facts, tasks = [], [], [], []
    for links, inputs in sweep.members:
        steps = {step.number: step for link in (*inputs, *links) for step in steps_of_link(sweep.reader, link)}
        calls = [step for step in steps.values() if not step.flags & plan.JOIN]
        result, error = _outcome(sweep.reader, links[-1])
        times = [seconds for seconds in map(seconds_of, calls) if seconds is not None]
        parameters.append(parameter_reader.of_links([*inputs, *links]))
        results.append(result)
        tasks.append(" | ".join(short_name(link.task) or "group" for link in links))
        facts.append(
            {
                "state": _state(sweep.reader, links[-1], calls, is_interrupted),
                "error": error,
                "seconds": sum(times) if times else float("nan"),
                "cached": bool(calls) and all(step.flags & plan.CACHED for step in calls),
            }
        )
    names = ColumnNames()
    columns = _parameter_columns(parameters, names)
    for path, values in transposed(results).items():
        columns[names.take(".".join(path) or "result", "result")] = values
    if len(set(tasks)) > 1:
        columns = {names.take("task", "run"): series_of(tasks), **columns}
    for name in ("state", "error", "seconds", "cached"):
        columns[names.take(name, "run")] = series_of([row[name] for row in facts])
    return pandas.DataFrame(columns).rename_axis(names.take("member", "run"))


def _parameter_columns(parameters: Sequence[Sequence[Parameter]], names: ColumnNames) -> dict[str, Any]:
    columns = transposed(by_name(parameters), keep_none=True)
    return {names.take(name, "parameter"): values for name, values in columns.items()}


def _outcome(reader: Reader, head: Record) -> tuple[dict[tuple[str, ...], Any], str | None]:
    """The parts of its result, and what went wrong."""
    if head.state in (plan.FAILURE, plan.SKIPPED) and reader.origin(head).state == plan.FAILURE:
        return {}, reader.summary(head)
    if head.state != plan.SUCCESS:
        return {}, None
    try:
        return dict(flattened(reader.value(head.number, Value(head.state, head.flags, head.value)))), None
    except Exception as cause:
        return {}, f"It cannot be loaded here. {type(cause).__name__}: {cause}"


def _state(reader: Reader, head: Record, calls: Sequence[Record], is_interrupted: bool) -> str:
    if head.flags & plan.TO_PRUNE and head.state < plan.SUCCESS:
        return "pruned"
    if head.state >= plan.SUCCESS:
        return plan.STATE_NAMES[reader.origin(head).state]
    if is_interrupted:
        return "interrupted"
    states = [starts.corrected(step, reader.codec).state for step in calls]
    return plan.STATE_NAMES[max((state for state in states if state < plan.SUCCESS), default=plan.WAITING)]


# metrics()


@dataclass
class Source:
    """A step that may have recorded, with what its rows are labelled with."""

    step: Record
    member: int | None
    parameters: list[Parameter]


def metrics(handle: AsyncResult[Any], last_attempt: bool) -> Any:
    pandas, (sweep, parameter_reader) = import_pandas("metrics"), _sweep_of(handle)
    sources = SourceFinder(sweep, parameter_reader).all()
    recorded = read_metrics(sweep.reader, [source.step.number for source in sources])
    rows, places, attempts = [], [], []
    for place, source in enumerate(sources):
        found = recorded.get(source.step.number, [])
        for attempt in found[-1:] if last_attempt else found:
            rows += [_flat(row) for row in attempt.rows]
            places += [place] * len(attempt.rows)
            attempts += [attempt.attempt] * len(attempt.rows)

    def for_each_row(values: Any) -> Any:
        return values.take(places).reset_index(drop=True)

    names = ColumnNames()
    # Steps outside the group that recorded nothing add no columns.
    shown = [it.parameters if it.member is not None or it.step.number in recorded else [] for it in sources]
    columns = {name: for_each_row(values) for name, values in _parameter_columns(shown, names).items()}
    for path, values in transposed(rows).items():
        columns[names.take(".".join(path), "metric")] = values
    if len({source.step.task for source in sources if source.step.number in recorded}) > 1:
        columns[names.take("task", "run")] = for_each_row(series_of([short_name(it.step.task) for it in sources]))
    columns[names.take("attempt", "run")] = series_of(attempts)
    if sweep.group:
        columns = {names.take("member", "run"): series_of([sources[place].member for place in places]), **columns}
    return pandas.DataFrame(columns)


def _flat(row: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    return {path: part for name, value in row.items() for path, part in flattened(value, (name,))}


class SourceFinder:
    """Finds each step once, the members' first. An input that only one member has a use for is that member's."""

    def __init__(self, sweep: Sweep, parameters: ParameterReader) -> None:
        self._sweep = sweep
        self._reader = sweep.reader
        self._parameters = parameters
        self._found: dict[int, Source] = {}
        self._uses = Counter(link.number for member in sweep.members for link in (*member.inputs, *member.links))

    def all(self) -> list[Source]:
        sweep = self._sweep
        if sweep.group:
            for index, member in enumerate(sweep.members):
                self._add_member(member, index)
            self._add([*sweep.whole.inputs, *sweep.whole.links], None, [])
        elif sweep.join != plan.NO_STEP:  # one member of a group
            self._add_member(sweep.whole, None)
        else:
            self._add(sweep.whole.inputs, None, [])
            self._add(sweep.whole.links, None, self._parameters.of_links(sweep.whole.links))
        return list(self._found.values())

    def _add_member(self, member: Member, index: int | None) -> None:
        parameters = self._parameters.of_links([*member.inputs, *member.links])
        own = [link for link in member.inputs if self._uses[link.number] == 1]
        self._add([*own, *member.links], index, parameters)

    def _add(self, links: Sequence[Record], member: int | None, outer: list[Parameter]) -> None:
        """These steps and all inside them. `outer` are the parameters of what they are part of."""
        for link in links:
            if link.number in self._found or link.number == self._sweep.join:
                continue
            if link.flags & plan.JOIN:
                for head in self._reader.members(link):
                    inner = links_of(self._reader, head)
                    self._add(inner, member, self._with_those_of(inner, outer))
            else:
                self._found[link.number] = Source(link, member, outer or self._with_those_of([link], outer))
                if link.flags & plan.REPLACED:
                    self._add(links_in_place_of(self._reader, link), member, outer)

    def _with_those_of(self, links: Sequence[Record], outer: list[Parameter]) -> list[Parameter]:
        return outer + [it for it in self._parameters.of_links(links) if not is_among(it, outer)]
