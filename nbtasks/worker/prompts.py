"""Nobody can type to a worker, so a task that prompts fails with an error that says so."""

import builtins
import sys
from typing import Any, Final, NoReturn

from nbtasks.worker import import_hooks

_WHY: Final = "cannot be used in a task on a worker, which has no keyboard to read from."
_PASS_IT: Final = "Ask in the notebook, and pass the answer as an argument. %debug opens the task at this line."
_DEBUG: Final = "The step has failed here instead: run %debug after its get() to look at its variables."


def install() -> None:
    read_line = builtins.input

    def refusing_input(*prompt: Any) -> str:
        if sys.stdin is not sys.__stdin__:  # the task has supplied the answers
            return read_line(*prompt)
        raise EOFError(f"input() {_WHY} {_PASS_IT}")  # the type that libraries catch, to go on with a default

    vars(builtins)["input"] = refusing_input
    import_hooks.when_imported("getpass", _adapt_getpass)
    import_hooks.when_imported("pdb", _adapt_pdb)  # which `breakpoint()` calls, unless PYTHONBREAKPOINT names another


def _adapt_getpass(getpass: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise EOFError(f"getpass() {_WHY} {_PASS_IT}")

    getpass.getpass = refuse


def _adapt_pdb(pdb: Any) -> None:
    start_tracing = pdb.Pdb.set_trace

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"breakpoint() and pdb.set_trace() {_WHY} {_DEBUG}")

    def set_trace(debugger: Any, frame: Any = None, **options: Any) -> None:
        if debugger.stdin is sys.__stdin__:
            refuse()
        start_tracing(debugger, frame or sys._getframe(1), **options)  # a remote debugger has its own input

    pdb.set_trace = refuse
    pdb.Pdb.set_trace = set_trace
