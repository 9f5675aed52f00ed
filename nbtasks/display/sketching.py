"""The figure of a canvas that has not been sent."""

from collections import Counter
from typing import Any, Final, cast

from nbtasks.app import App
from nbtasks.canvas import Canvas, Signature, group
from nbtasks.core.reprs import short_name
from nbtasks.display.folding import LONGEST_TEXT, Box, Figure, Folded, Frame, Row, fold
from nbtasks.display.words import one_line
from nbtasks.results.outline import Outline
from nbtasks.runs.compiler import Compiler, most_steps

MOST_COMPILED: Final = 50_000  # steps; compiling more would keep a person waiting
MOST_LINKS: Final = 5
MOST_TASKS: Final = 4


def fold_canvas(canvas: Canvas[Any]) -> Folded:
    if most_steps(canvas, canvas.app.conf) > MOST_COMPILED:
        return _sketch(canvas)
    app = cast(App, canvas.app)
    compiler = Compiler(app.tasks, app.router, app.conf, None)
    plan = compiler.plan(canvas)
    outline = Outline(dict(enumerate(plan.steps)), compiler.members.__getitem__)
    return fold(outline, plan.head, compiler.arguments.__getitem__)


def _sketch(canvas: Canvas[Any]) -> Folded:
    """Only the outermost chain, with how often each of its links calls each task."""
    known: dict[int, Counter[Any]] = {}  # a canvas may be used many times
    boxes: list[Box] = []

    def calls(part: Canvas[Any]) -> Counter[Any]:
        if id(part) not in known:
            inside = [part] if isinstance(part, Signature) else part._parts()
            known[id(part)] = found = Counter([one.target for one in inside if isinstance(one, Signature)])
            for one in inside if found.total() < len(inside) else ():
                found.update(() if isinstance(one, Signature) else calls(one))
        return known[id(part)]

    def figure(part: Canvas[Any]) -> Figure:
        counts = calls(part)
        common = counts.most_common(MOST_TASKS)
        named = [(one_line(short_name(getattr(task, "name", task)), LONGEST_TEXT), count) for task, count in common]
        rest = counts.total() - sum(count for _, count in common)
        named += [("others", rest)] if rest else []
        made = [Box(range(count), name + f" ×{count:,}" * (count > 1)) for name, count in named]
        boxes.extend(made := made or [Box((), "no members")])
        if isinstance(part, Signature):
            return made[0]
        return Frame(f"{'group' if isinstance(part, group) else 'chain'} of {len(part._parts()):,}", [*made])

    links = canvas._parts()
    in_a_row = not isinstance(canvas, group) and 0 < len(links) <= MOST_LINKS
    return Folded(Row([*map(figure, links if in_a_row else [canvas])]), boxes)
