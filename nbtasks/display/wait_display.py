"""What a person sees while `get()` waits: the run's output, and after a second its view or a progress bar."""

import contextlib
import sys
import time
from typing import Any, Final

from nbtasks.codec import bundles
from nbtasks.core import current
from nbtasks.display import in_kernel, words
from nbtasks.display.progress_bar import ProgressBar
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.display.tracker import Labels
from nbtasks.exceptions import NbtasksError
from nbtasks.results import AsyncResult, reference_of
from nbtasks.store.records import DISPLAY, OUTPUT, Event

SHOW_VIEW_AFTER: Final = 1.0  # seconds
REFRESH_EVERY: Final = 0.1
MOST_LINES: Final = 2000  # of one run; a display counts as 20
_echoes: dict[str, "Echo"] = {}  # by run, so that waiting again repeats nothing


class Echo:
    """How far a run's output has been shown."""

    def __init__(self) -> None:
        self.cursor = self.lines = 0
        self.unfinished: dict[int, str] = {}  # by step: the start of a line


class WaitDisplay:
    def __init__(self, result: AsyncResult[Any], began: float) -> None:
        self.result, self.began = result, began
        self.reader, self.labels = reference_of(result).reader, Labels(reference_of(result).reader)
        self._echo = _echoes[self.reader.run] = _echoes.pop(self.reader.run, Echo())
        if len(_echoes) > 10_000:
            del _echoes[next(iter(_echoes))]
        self._bar: ProgressBar | None = None
        self._shown = False
        self._latest: int | None = None  # the step that was named last
        self._next = 0.0

    def tick(self) -> None:
        now = time.monotonic()
        if now < self._next:
            return
        self._next = now + REFRESH_EVERY * 0.9
        with contextlib.suppress(NbtasksError):  # the wait itself says what is wrong with the store
            self._echo_output(finish=False)
            if not self._shown and now - self.began >= SHOW_VIEW_AFTER:
                self._shown = True
                self._show_view()
            if self._bar:
                self._bar.draw()

    def close(self) -> None:
        with contextlib.suppress(NbtasksError):
            self._echo_output(finish=True)
        if self._bar:
            self._bar.erase()

    def _show_view(self) -> None:
        if in_kernel():
            from nbtasks.display import run_view

            run_view.show_while_waiting(self.result)
        elif sys.stderr.isatty():
            self._bar = ProgressBar(SnapshotReader(self.result), sys.stderr)

    def _a_view_shows_output(self) -> bool:
        if "nbtasks.display.run_view" not in sys.modules:  # then there is none, and it is dear to import
            return False
        from nbtasks.display import run_view

        return run_view.shows_output_of(self.reader.run)

    def _echo_output(self, finish: bool) -> None:
        echo = self._echo
        if echo.lines > MOST_LINES or self._a_view_shows_output():
            return
        _, has_output = self.reader.store.wait(self.reader.run, reference_of(self.result).place.number, 0)
        if not has_output:
            return
        info = self.reader.info()
        labelled = info.total > 1
        while echo.cursor < info.events:
            events = self.reader.events_from(echo.cursor)
            if not events:
                break
            for event in events:
                echo.cursor += 1
                if event.kind in (OUTPUT, DISPLAY) and echo.lines <= MOST_LINES:
                    self._show(event, labelled)
        if finish:
            for step in list(echo.unfinished):
                self._print(step, [echo.unfinished.pop(step)], labelled)

    def _show(self, event: Event, labelled: bool) -> None:
        echo, step = self._echo, event.step
        if event.kind == OUTPUT:
            *lines, rest = (echo.unfinished.pop(step, "") + event.data.decode(errors="replace")).split("\n")
            if rest:
                echo.unfinished[step] = rest
            self._print(step, lines, labelled)
            return
        bundle = bundles.unpack(event.data, self.reader.codec)
        if in_kernel() and len(bundle) > 1:
            from nbtasks.display.saved_copy import publish

            if labelled and step != self._latest:
                self._print(step, [""], labelled)
            publish({mime: words.encodable(form) for mime, form in bundle.items()})
            self._count(20)
        else:
            self._print(step, bundle["text/plain"].split("\n"), labelled)

    def _print(self, step: int, lines: list[str], labelled: bool) -> None:
        if lines and self._echo.lines <= MOST_LINES:
            label = f"[{words.one_line(self.labels[step], 60)}] " if labelled else ""
            shown = lines[: MOST_LINES - self._echo.lines]
            self._write("".join(f"{label}{words.as_on_a_terminal(line)}\n" for line in shown))
            self._count(len(lines))
            self._latest = step

    def _count(self, lines: int) -> None:
        before, self._echo.lines = self._echo.lines, self._echo.lines + lines
        if before <= MOST_LINES < self._echo.lines:
            self._write("[The rest of this run's output is not shown here. Its handle's .output has the text.]\n")

    def _write(self, text: str) -> None:
        """A script's standard output is its own, and must not depend on whether a person is watching."""
        if self._bar:
            self._bar.erase()
        stream = sys.stdout if current.is_interactive() else sys.stderr
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        if not in_kernel():  # a kernel flushes by itself, in fewer messages
            stream.flush()
