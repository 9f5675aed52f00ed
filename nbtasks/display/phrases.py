"""What is said about a run. The HTML, the text and the terminal's bar all take their sentences from here."""

import shlex

from nbtasks.display import words
from nbtasks.display.snapshot import RunningStep, RunSnapshot
from nbtasks.display.words import counted
from nbtasks.results import doubt


def warnings(run: RunSnapshot) -> list[str]:
    """What holds the run up, or casts doubt on its results, each with what to do."""
    said = []
    if run.state == "interrupted" and run.lost_system:
        said.append(run.lost_system)
    elif run.state == "interrupted":
        said.append("The process that sent this run has ended, and its workers with it. Resume goes on here.")
    elif run.state == "in doubt":
        said.append(doubt.ADVICE)
    if run.lost_workers:
        advice = "Any worker takes them back: start one with nbtasks worker."
        if run.is_local:
            advice = "get(), or the next send, starts the local workers again."
        said.append(f"Worker {', '.join(run.lost_workers)} is lost, and the steps that it held wait. {advice}")
    for queue in run.unserved_queues:
        command = f"nbtasks worker -Q {shlex.quote(queue)}"
        said.append(f"No worker serves the queue {queue!r}, so its steps wait. Start one with: {command}")
    said += [wait.text for wait in run.needs_waits if wait.is_hopeless]
    said += run.held_up_by
    if run.stale_steps:
        kept = counted(run.stale_steps, "kept step")
        said.append(f"{kept} ran older code or data. resume(stale=True) runs those again.")
    return said


def waits(run: RunSnapshot) -> list[str]:
    """Needs that will be met once running steps end."""
    return [wait.text for wait in run.needs_waits if not wait.is_hopeless]


def pace(run: RunSnapshot, with_forecast: bool = True) -> list[str]:
    """How far it is, and how fast it goes. A copy that may be read much later leaves out the forecast."""
    total = run.totals.total()
    if not run.is_active:
        if run.seconds is None:
            return [counted(total, "step")]
        return [f"{counted(total, 'step')} in {words.duration(run.seconds)}"]
    said = [f"{run.ended:,} of {total:,}"]
    if not with_forecast:
        return said
    if run.seconds_left is not None:
        if run.rate:
            said.append(words.rate(run.rate))
        said.append(f"{words.rough_duration(run.seconds_left)} left")
    elif run.sent is not None:
        said.append(f"sent {words.rough_duration(run.taken - run.sent)} ago")
    return said


def progress(step: RunningStep) -> list[str]:
    said = []
    if step.current is not None and step.total:
        said.append(f"{step.current:,.10g} of {step.total:,.10g}")
    elif step.current is not None:
        said.append(f"{step.current:,.10g}")
    if step.remark:
        said.append(step.remark)
    if step.seconds >= 1:
        said.append(words.rough_duration(step.seconds))
    return said


def cache_hits(run: RunSnapshot) -> str:
    """Nothing for a single hit, which its box tells of."""
    if run.cache_hits < 2 or run.oldest_hit is None:
        return ""
    age = words.age(run.oldest_hit, run.taken)
    return f"{run.cache_hits:,} results came from the cache. The oldest was made {age}."


def result_title(run: RunSnapshot) -> str:
    if run.result_of:
        return f"Result of {run.result_of}"
    return "Result"


def fetch_line(id: str) -> str:
    return f"app.AsyncResult({id!r})"
