"""A run's snapshot as text, where there is no notebook."""

from typing import Final

from nbtasks.core.tables import Table
from nbtasks.display import phrases, words
from nbtasks.display.snapshot import RunSnapshot

BAR: Final = 20
LONGEST_RESULT: Final = 2000


def run_text(run: RunSnapshot) -> str:
    lines = [f"{run.name}: {run.state}"]
    if run.totals.total() > 1:
        rows = [[box.title, words.tally(counts), run.marks.get(box, "")] for box, counts in run.counts.items()]
        lines.append(repr(Table("", ["task", "steps", ""], rows)))
    lines += phrases.waits(run) + phrases.warnings(run)
    lines += [f"{failure.label} failed: {failure.message}" for failure in run.failures]
    if run.result:
        lines.append(f"{phrases.result_title(run)}: {run.result['text/plain'][:LONGEST_RESULT]}")
    return words.printable("\n".join(lines))


def progress_line(run: RunSnapshot, columns: int) -> str:
    done = run.ended + sum(step.share or 0 for step in run.running)
    filled = int(BAR * done / max(run.totals.total(), 1))
    said = phrases.pace(run)
    if run.totals["failed"]:
        said.insert(1, f"{run.totals['failed']:,} failed")
    said[1:1] = phrases.warnings(run)
    bar = ("#" * filled).ljust(BAR, ".")
    line = words.one_line(f"{words.one_line(run.name, 24)} [{bar}] {', '.join(said)}", columns)
    while words.columns_of(line) > columns:
        line = line[:-1]
    return line
