"""The figure of a canvas that has not been sent."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Final, cast

from nbtasks.app import App
from nbtasks.canvas import Canvas, group, is_call
from nbtasks.core.reprs import short_name
from nbtasks.display.drawings.figures import Box, Figure, Folded, Frame, Row
from nbtasks.display.drawings.folding import LONGEST_TEXT, fold
from nbtasks.display.words import one_line
from nbtasks.results.arguments import Arguments
from nbtasks.results.outline import Outline
from nbtasks.runs.compiler import Compiler, most_steps

MOST_COMPILED: Final = 50_000  # steps; compiling more would keep a person waiting
MOST_LINKS: Final = 5
MOST_TASKS: Final = 4


class _CompiledCalls:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def arguments(self, numbers: Sequence[int]) -> list[Arguments]:
        return [self._compiler.arguments[number] for number in numbers]

    def floor(self, number: int) -> int:
        return self._compiler.steps[number].floor


def fold_canvas(canvas: Canvas[Any]) -> Folded:
    if most_steps(canvas, canvas.app.conf) > MOST_COMPILED:
        return _sketch(canvas)
    app = cast(App, canvas.app)
    compiler = Compiler(app.tasks, app.router, app.conf, None)
    plan = compiler.plan(canvas)
    outline = Outline(dict(enumerate(plan.steps)), compiler.members.__getitem__)
    return fold(outline, plan.head, _CompiledCalls(compiler))


def _sketch(canvas: Canvas[Any]) -> Folded:
    """Only the outermost chain, with how often each of its links calls each task."""
    known: dict[int, Counter[Any]] = {}  # a canvas may be used many times
    boxes: list[Box] = []

    def calls(part: Canvas[Any]) -> Counter[Any]:
        if id(part) not in known:
            if is_call(part):
                return Counter([part.target])
            inside = part._parts()
            found = Counter(one.target for one in inside if is_call(one))
            if found.total() < len(inside):
                for one in inside:
                    if not is_call(one):
                        found.update(calls(one))
            known[id(part)] = found
        return known[id(part)]

    def figure(part: Canvas[Any]) -> Figure:
        counts = calls(part)
        common = counts.most_common(MOST_TASKS)
        named = [(one_line(short_name(getattr(task, "name", task)), LONGEST_TEXT), count) for task, count in common]
        rest = counts.total() - sum(count for _, count in common)
        if rest:
            named.append(("others", rest))
        made = [_counted_box(name, count) for name, count in named] or [Box((), "no members")]
        boxes.extend(made)
        if is_call(part):
            return made[0]
        return Frame(f"{'group' if isinstance(part, group) else 'chain'} of {len(part._parts()):,}", [*made])

    links = canvas._parts()
    if isinstance(canvas, group) or not 0 < len(links) <= MOST_LINKS:
        links = [canvas]
    return Folded(Row(list(map(figure, links))), boxes)


def _counted_box(name: str, count: int) -> Box:
    if count > 1:
        name += f" ×{count:,}"
    return Box(range(count), name)
