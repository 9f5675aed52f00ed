"""`task_revoked` for steps that were waiting. No worker ever sees those, so the process that revokes them sends it."""

import contextlib
import types
from collections.abc import Collection, Iterator

from nbtasks import signals
from nbtasks.core import current
from nbtasks.core.calls import calls_a_task, read_call
from nbtasks.core.plan import DELAYED, QUEUED, REVOKED
from nbtasks.results.reader import Reader


@contextlib.contextmanager
def announcing(reader: Reader, numbers: Collection[int] | None) -> Iterator[None]:
    """Around the revoking of these steps, or with None of all."""
    if not signals.task_revoked.receivers:
        yield
        return
    known = list(reader.outline().steps if numbers is None else numbers)
    steps = zip(known, reader.steps.values(known), strict=True)
    waiting = [number for number, stored in steps if DELAYED <= stored.state <= QUEUED]
    yield
    while reader.store.drain():
        pass
    for record in reader.steps.records(waiting):
        if record.state == REVOKED and calls_a_task(record.task, read_call(record.call)):
            args: tuple[object, ...] = ()
            kwargs: dict[str, object] = {}
            with contextlib.suppress(Exception):  # they may be of a class that this process lacks
                args, kwargs = reader.sent_arguments(record)
            retries = record.retries - read_call(record.call).requeues
            request = types.SimpleNamespace(
                id=reader.id_of(record), task=record.task, args=args, kwargs=kwargs, retries=retries
            )
            request.get = vars(request).get
            task = current.current_app().tasks.get(record.task, record.task)
            signals.task_revoked.send(task, request=request, terminated=False, signum=None, expired=False)
