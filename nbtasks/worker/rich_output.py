"""`display()`, plots and tqdm bars inside a step.

None of their libraries is imported here. Each is adapted if and when a task imports it.
"""

import builtins
import functools
import io
import logging
import sys
from collections.abc import Callable
from typing import Any, Final

from nbtasks.core.reprs import format_size
from nbtasks.store.records import DISPLAY
from nbtasks.tasks.request import Attempt, report_progress, running_request
from nbtasks.worker import import_hooks

MOST_DISPLAYED: Final = 16 << 20  # bytes, by one attempt
_show_figures: Callable[[], None] | None = None
_add_note: Callable[[Attempt, int, bytes], None]


def install(add_note: Callable[[Attempt, int, bytes], None]) -> None:
    """Called once as an executor starts. `add_note` puts a note after all that the step has printed so far."""
    global _add_note
    _add_note = add_note
    vars(builtins).setdefault("display", display)
    for name, adapt in _ADAPTERS.items():
        import_hooks.when_imported(name, adapt)


def after_step() -> None:
    """Called when a step's function has ended, before its notes are saved."""
    if _show_figures:
        _show_figures()


def display(*objects: Any, raw: bool = False, **options: Any) -> None:
    """Show objects in the run's view."""
    from nbtasks.codec import bundles

    request = running_request()
    attempt = request.attempt if request else None
    for shown in objects:
        if attempt and attempt.displayed > MOST_DISPLAYED:
            return
        bundle = bundles.normalized(shown) if raw else bundles.bundle_of(shown)
        if attempt is None or len(bundle) == 1:  # as text it keeps its place among what is printed
            print(bundle["text/plain"])
            continue
        data = bundles.pack(bundle, attempt.connection.codec)
        attempt.displayed += len(data)
        if attempt.displayed > MOST_DISPLAYED:
            print(f"[This step has displayed {format_size(MOST_DISPLAYED)}, and the rest is left out.]")
        else:
            _add_note(attempt, DISPLAY, data)


def _adapt_ipython(module: Any) -> None:
    original = module.display
    for other in [other for name, other in sys.modules.items() if name.partition(".")[0] == "IPython"]:
        if getattr(other, "__dict__", {}).get("display") is original:
            vars(other)["display"] = display
    module.clear_output = lambda wait=False: None  # a step's output is a log


def _adapt_matplotlib(module: Any) -> None:
    """The backend that a kernel passes on in the environment works only in a kernel."""
    module.rcParams["backend"] = "module://nbtasks.worker.figures"
    logging.getLogger("matplotlib").setLevel(logging.WARNING)  # its chatter is not the step's output


def _adapt_pyplot(module: Any) -> None:
    global _show_figures
    from nbtasks.worker import figures

    _show_figures = figures.show


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


def _adapt_tqdm(module: Any) -> None:
    start, draw = module.tqdm.__init__, module.tqdm.display

    @functools.wraps(start)
    def start_quietly(bar: Any, *args: Any, **options: Any) -> None:
        if running_request() and len(args) < 5 and options.get("file") in (None, sys.stdout, sys.stderr):
            options["file"] = _Nowhere()
            bar.of_step = True
        start(bar, *args, **options)

    def report(bar: Any, *args: Any, **options: Any) -> Any:
        if not getattr(bar, "of_step", False):
            return draw(bar, *args, **options)
        if not bar.pos:  # of nested bars, the outermost
            report_progress(bar.n, bar.total, str(bar.desc or "").removesuffix(": "))
        return True

    module.tqdm.__init__, module.tqdm.display = start_quietly, report


def _adapt_tqdm_notebook(module: Any) -> None:
    module.tqdm = module.tqdm_notebook = sys.modules["tqdm.std"].tqdm


_ADAPTERS: Final[dict[str, Callable[[Any], None]]] = {
    "IPython.core.display_functions": _adapt_ipython,
    "matplotlib": _adapt_matplotlib,
    "matplotlib.pyplot": _adapt_pyplot,
    "tqdm.std": _adapt_tqdm,
    "tqdm.notebook": _adapt_tqdm_notebook,
}
