"""What Cancel, Prune and Resume do. A click that comes too late for its button does nothing."""

from typing import Any

from markupsafe import Markup

from nbtasks.core.plan import PRUNED
from nbtasks.display.markup import button, notice, tag
from nbtasks.exceptions import CanvasError, StaleDataError
from nbtasks.results import AsyncResult, reference_of, revoking


def cancel(handle: AsyncResult[Any], step: int | None = None) -> None:
    """Stop the whole run that the handle belongs to, or one of its steps."""
    connection, run, _ = reference_of(handle).place
    if not connection.reader(run).info().open:
        return
    if step is None:
        revoking.revoke(connection, run, connection.reader(run).info().head, terminate=True)
    else:
        revoking.revoke_steps(connection, run, step, terminate=True)


def prune(handle: AsyncResult[Any], step: int) -> Markup | None:
    """Leave out the member that the step is part of. Returns what to tell, where nothing would show."""
    connection, run, _ = reference_of(handle).place
    try:
        is_pruned = revoking.prune(connection, run, step)
    except CanvasError as refusal:
        return notice(str(refusal))
    if not is_pruned:
        return notice("That member had already succeeded, so it keeps its result.")
    if connection.reader(run).record(step).state != PRUNED:
        return notice("That step had already stopped. Resume goes on without its member.")
    return None


def resume(handle: AsyncResult[Any], stale: bool | None) -> Markup | None:
    """Returns the choice to make, if data that finished steps read has changed."""
    reference = reference_of(handle)
    run = reference.reader.info()
    if not (reference.place.connection.is_interrupted(run) or (run.failed and not run.open)):
        return None
    try:
        handle.resume(stale=stale)
    except StaleDataError as refusal:
        choices = [
            button("Run those steps again", {"do": "resume", "run": run.id, "stale": True}),
            button("Keep their results", {"do": "resume", "run": run.id, "stale": False}),
        ]
        return notice(str(refusal), tag("div.switches", choices))
    return None
