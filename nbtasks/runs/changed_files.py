"""The input files that have changed since a run's finished steps read them. To `resume()` they are changed data."""

import socket
from collections.abc import Iterable
from typing import Final

from nbtasks.core.plan import STARTED
from nbtasks.results.reader import Reader
from nbtasks.runs.step_files import StepFiles
from nbtasks.store.records import Record, is_reserved
from nbtasks.tasks.files.places import ignore_store, shown
from nbtasks.tasks.files.stamps import changed_at, is_current
from nbtasks.tasks.files.usage import Usage
from nbtasks.tasks.files.watching import matches

MOST_NAMED: Final = 10  # files, for one step


def changed_files(reader: Reader, steps: Iterable[Record], folder: str) -> dict[int, tuple[str, ...]]:
    """The files' names, for each of these steps that has any. `folder` is the run's working folder."""
    ignore_store(reader.store.location)
    files = StepFiles(reader, folder)
    is_output: dict[str, bool] = {}
    found = {}
    for step in steps:
        changed = _changed_for(step, files)
        is_output.update({path: files.wrote(path) for path in changed - is_output.keys()})
        names = sorted(shown(path, folder) for path in changed if not is_output[path])
        if names:
            found[step.number] = tuple(names[:MOST_NAMED])
    return found


def _changed_for(step: Record, files: StepFiles) -> set[str]:
    usage = files.usages.get(step.number, Usage())
    if step.state == STARTED:  # its notes are an earlier attempt's
        usage = Usage()
    may_be_elsewhere = not files.reader.store.private or is_reserved(step.queue)
    if may_be_elsewhere and usage.host != socket.gethostname():
        return set()  # another machine's files cannot be looked at from here
    changed = {path for path, stamp in usage.read.items() if not is_current(path, stamp)}
    for pattern, before in usage.listings.items():
        changed |= set(before) ^ set(matches(pattern))
    for path in files.named_by(step) - usage.read.keys() - usage.written.keys():
        if (changed_at(path) or 0) > step.started:
            changed.add(path)
    return changed
