"""`table()` and `metrics()`: a group's members, and what they have recorded, as pandas DataFrames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbtasks.core import plan
from nbtasks.core.reprs import short_name
from nbtasks.display.columns import ColumnNames, flattened, import_pandas, series_of, transposed
from nbtasks.display.parameters import Parameter, ParameterReader, by_name, is_among
from nbtasks.display.snapshot_reader import seconds_of
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.members import links_of, steps_of_link
from nbtasks.results.metrics import read_metrics
from nbtasks.results.reader import Reader
from nbtasks.store.records import Record, Value


class Sweep:
    """The chain that ends in a handle's step, and the last group in it. With no group, it is the only member."""

    def __init__(self, handle: AsyncResult[Any]) -> None:
        connection, run, number = reference_of(handle).place
        reader = connection.reader(run)
        self.is_interrupted = connection.is_interrupted(reader.info())
        self.reader = reader.preloaded([number])
        self.links = links_of(self.reader, number)
        self.join = _last_group(self.reader, self.links)
        self.heads: Sequence[int] = [number]
        if self.join:
            self.heads = reader.members(self.join)
            self.reader = reader.preloaded(self.heads)
        self.parameters = ParameterReader(self.reader, handle.app.tasks)


def _links_in_place_of(reader: Reader, replaced: Record) -> list[Record]:
    return links_of(reader, reader.replacement(replaced.number, replaced.value))


def _last_group(reader: Reader, links: Sequence[Record]) -> Record | None:
    for link in reversed(links):
        if link.flags & plan.JOIN:
            return link
        if link.flags & plan.REPLACED:
            join = _last_group(reader, _links_in_place_of(reader, link))
            if join:
                return join
    return None


# table()


def table(handle: AsyncResult[Any]) -> Any:
    pandas, sweep = import_pandas("table"), Sweep(handle)
    parameters, results, facts, tasks = [], [], [], []
    for head in sweep.heads:
        links = links_of(sweep.reader, head)
        calls = [step for link in links for step in steps_of_link(sweep.reader, link) if not step.flags & plan.JOIN]
        result, error = _outcome(sweep.reader, links[-1])
        times = [seconds for seconds in map(seconds_of, calls) if seconds is not None]
        parameters.append(sweep.parameters.of_links(links))
        results.append(result)
        tasks.append(" | ".join(short_name(link.task) or "group" for link in links))
        facts.append(
            {
                "state": _state(sweep, links[-1], calls),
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


def _state(sweep: Sweep, head: Record, calls: Sequence[Record]) -> str:
    if head.flags & plan.TO_PRUNE and head.state < plan.SUCCESS:
        return "pruned"
    if head.state >= plan.SUCCESS:
        return plan.STATE_NAMES[sweep.reader.origin(head).state]
    if sweep.is_interrupted:
        return "interrupted"
    return plan.STATE_NAMES[max((step.state for step in calls if step.state < plan.SUCCESS), default=plan.WAITING)]


# metrics()


@dataclass
class Source:
    """A step that may have recorded, with what its rows are labelled with."""

    step: Record
    member: int | None
    parameters: list[Parameter]


def metrics(handle: AsyncResult[Any], last_attempt: bool) -> Any:
    pandas, sweep = import_pandas("metrics"), Sweep(handle)
    outer = [] if sweep.join else sweep.parameters.of_links(sweep.links)
    sources = list(_sources(sweep, sweep.links, None, outer))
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
    if sweep.join:
        columns = {names.take("member", "run"): series_of([sources[place].member for place in places]), **columns}
    return pandas.DataFrame(columns)


def _flat(row: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    return {path: part for name, value in row.items() for path, part in flattened(value, (name,))}


def _sources(sweep: Sweep, links: Sequence[Record], member: int | None, outer: list[Parameter]) -> Iterator[Source]:
    """The steps of a chain and all inside it. `outer` are the parameters of what they are part of."""

    def with_those_of(inner: Sequence[Record]) -> list[Parameter]:
        return outer + [it for it in sweep.parameters.of_links(inner) if not is_among(it, outer)]

    for link in links:
        if link.flags & plan.JOIN:
            is_the_sweep = sweep.join is not None and link.number == sweep.join.number
            for index, head in enumerate(sweep.reader.members(link)):
                inner = links_of(sweep.reader, head)
                yield from _sources(sweep, inner, index if is_the_sweep else member, with_those_of(inner))
            continue
        yield Source(link, member, outer or with_those_of([link]))
        if link.flags & plan.REPLACED:
            yield from _sources(sweep, _links_in_place_of(sweep.reader, link), member, outer)
