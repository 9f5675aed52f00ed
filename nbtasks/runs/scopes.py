"""A notebook's *scope*, which keeps the rate limits and caps of its cells' tasks apart from other notebooks'.

The store's gate for such a task is named by the task's name followed by the scope. Any other task has one gate for all
senders, under its name alone.
"""

import contextlib
import hashlib
import json
import weakref
from typing import Any, Final

from nbtasks.core import current
from nbtasks.core.run_context import RunContext, read_context
from nbtasks.results import owners
from nbtasks.results.connection import Connection
from nbtasks.runs import notebooks
from nbtasks.tasks.request import running_request
from nbtasks.tasks.task import Task

SCOPE_MARK: Final = "@"
RECENT_RUNS: Final = 100

_scopes: "weakref.WeakKeyDictionary[Connection, str]" = weakref.WeakKeyDictionary()


def is_of_a_cell(task: Task[Any, Any]) -> bool:
    return task.__module__ == "__main__"


def own_scope(connection: Connection) -> str:
    """Empty in a script. What a step sends has the scope of the step's run."""
    if current.in_executor:
        parent = running_request()
        return parent.attempt.context.scope if parent and parent.attempt else ""
    if connection.pool.is_eager or not (current.this_notebook() or current.is_interactive()):
        return ""
    if connection not in _scopes:
        here = RunContext(
            notebook=current.this_notebook(), notebook_marks=notebooks.marks(), folder=connection.pool.working_folder()
        )
        _scopes[connection] = _earlier_scope(connection, here) or _new_scope(here)
    return _scopes[connection]


def _new_scope(here: RunContext) -> str:
    """The same after a restart, also where none of the notebook's runs is left to tell it."""
    marks = here.notebook_marks
    identity = [here.notebook, marks.get("inode")] if here.notebook else marks.get("kernel", marks["process"])
    return SCOPE_MARK + hashlib.sha256(json.dumps([marks["host"], identity]).encode()).hexdigest()[:12]


def _earlier_scope(connection: Connection, here: RunContext) -> str | None:
    """From its runs, by which a notebook is known again after a rename.

    One whose front end tells no path takes over from one such that has ended in its folder.
    """
    newest: dict[str, RunContext] = {}
    for run in connection.store.runs(RECENT_RUNS):
        with contextlib.suppress(AttributeError, ValueError):  # another's damaged run must not stop this send
            context = read_context(run.context)
            if context.scope:
                newest.setdefault(context.scope, context)
    for scope, sender in newest.items():
        if _may_be_the_same(sender, here) and notebooks.is_from_this(sender):
            return scope
    for scope, sender in newest.items():
        is_same_place = sender.folder == here.folder and _share_mark(sender, here, "host")
        has_no_path = not (sender.notebook or here.notebook)
        if is_same_place and has_no_path and owners.is_gone(sender.notebook_marks["process"], connection.store):
            return scope
    return None


def _may_be_the_same(sender: RunContext, here: RunContext) -> bool:
    """To be sure, notebooks' files have to be read."""
    return sender.notebook == here.notebook or any(_share_mark(sender, here, mark) for mark in ("inode", "kernel"))


def _share_mark(sender: RunContext, here: RunContext, mark: str) -> bool:
    return mark in here.notebook_marks and sender.notebook_marks.get(mark) == here.notebook_marks[mark]
