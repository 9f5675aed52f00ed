"""What a run's steps did with files, worked out afterwards from their notes, code, arguments and times."""

import contextlib
import contextvars
import functools
import os
from typing import Any, Final

from nbtasks.codec import classes
from nbtasks.codec.survey import Survey
from nbtasks.codec.values import CODE
from nbtasks.core.calls import read_call
from nbtasks.core.plan import ERRBACK, JOIN, NO_STEP, STARTED
from nbtasks.core.settings import import_object
from nbtasks.exceptions import TrustError
from nbtasks.results.nodes import arguments_with_inputs
from nbtasks.results.reader import Reader
from nbtasks.store.records import FILES, Record
from nbtasks.tasks.files.leads import leads_in_files
from nbtasks.tasks.files.mentions import Mentions, survey_of
from nbtasks.tasks.files.net import Lister, Tie, TooManyFiles, cast_net, declared_net, declared_paths
from nbtasks.tasks.files.stamps import TICK, Stamp, changed_at, is_current
from nbtasks.tasks.files.usage import Usage
from nbtasks.tasks.internals import internals_of
from nbtasks.tasks.shipping import HOME

MOST_LISTED: Final = 100_000  # for all of a run's steps together


class StepFiles:
    """`folder` is the run's working folder."""

    def __init__(self, reader: Reader, folder: str) -> None:
        self.reader = reader
        self.folder = folder
        self.usages: dict[int, Usage] = {}  # of each step's last attempt
        self._written: dict[str, list[Stamp]] = {}
        self._lister = Lister(MOST_LISTED)
        self._tasks: dict[str | None, tuple[Any, Survey]] = {}
        self._named: dict[int, set[str]] = {}
        self._leads: dict[frozenset[str], set[str]] = {}
        for event in reader.events():
            if event.kind == FILES:
                with contextlib.suppress(TrustError, ValueError):
                    usage = self.usages[event.step] = Usage.unpack(event.data, reader.codec)
                    for path, stamp in usage.written.items():
                        self._written.setdefault(path, []).append(stamp)

    @functools.cached_property
    def _steps(self) -> list[Record]:
        places = [(self.reader.run, number) for number in range(self.reader.info().size)]
        return [step for step in self.reader.store.records_at(places) if step and step.started]

    def wrote(self, path: str) -> bool:
        """Whether the file is as one of the run's steps left it."""
        if any(is_current(path, stamp) for stamp in self._written.get(path, ())):
            return True
        when = changed_at(path)
        if when is None:
            return False
        for step in self._steps:
            was_running = step.started - TICK <= when and (when <= step.ended or step.state == STARTED)
            if was_running and (os.path.isdir(path) or self._may_have_written(step, path)):
                return True
        return False

    def _may_have_written(self, step: Record, path: str) -> bool:
        """For a step that was running when the file changed."""
        usage = self.usages.get(step.number, Usage())
        if usage.covers_native or path in usage.read:
            return False
        return path in self.named_by(step, declared=False)

    def named_by(self, step: Record, declared: bool = True) -> set[str]:
        """The files that a step names or, with `declared`, those of its task's `inputs=` if it has that."""
        if step.flags & JOIN:
            return set()
        return contextvars.copy_context().run(self._find_named, step, declared)

    def _find_named(self, step: Record, declared: bool) -> set[str]:
        classes.scope.set({})
        task, code = self._task(step)
        inputs = internals_of(task).inputs if task and declared else None
        if inputs is not None:
            with contextlib.suppress(Exception):  # the user's function may raise anything
                return set(declared_net(declared_paths(inputs, *self._arguments(step)), self.folder, self._lister))
        if step.number not in self._named:
            args, kwargs = self._arguments(step)
            mentions = Mentions(code, survey_of([*args, *kwargs.values()]))
            try:
                net = cast_net(mentions, self.folder, self._lister, only_named=True)
            except TooManyFiles:  # what it names in full can still be checked
                paths = (os.path.abspath(os.path.join(self.folder, path)) for path in mentions.paths)
                net = dict.fromkeys(filter(os.path.isfile, paths), Tie.NAMED)
            named = {path for path, tie in net.items() if tie is Tie.NAMED}
            if mentions.reaches_native_code:
                named |= self._named_in_files([*named, *self.usages.get(step.number, Usage()).read])
            self._named[step.number] = named
        return self._named[step.number]

    def _named_in_files(self, paths: list[str]) -> set[str]:
        """The files whose whole paths these hold, as a settings file does."""
        key = frozenset(paths)
        if key not in self._leads:
            self._leads[key] = set(filter(os.path.isfile, leads_in_files(key, self.folder)))
        return self._leads[key]

    def _task(self, step: Record) -> tuple[Any, Survey]:
        call, codec = read_call(step.call), self.reader.codec
        key = call.code or call.home
        if key not in self._tasks:
            task = None
            with contextlib.suppress(Exception):  # such as code from another version of Python
                if call.code:
                    task = codec.load(CODE, bytes(codec.fetch(call.code)))
                elif call.home and codec.trusts(HOME, call.home.encode(), bytes.fromhex(call.seal or "")):
                    task = import_object(call.home)
            survey = survey_of([task])
            if task is None:
                survey.libraries.add("unknown")
            self._tasks[key] = task, survey
        return self._tasks[key]

    def _arguments(self, step: Record) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As many as can still be loaded."""
        args: tuple[Any, ...] = ()
        kwargs: dict[str, Any] = {}
        with contextlib.suppress(Exception):
            args, kwargs = self.reader.codec.load_arguments(step.args)
            if read_call(step.call).inputs:
                args, kwargs = arguments_with_inputs(self.reader, step.args, read_call(step.call).inputs, [])
            if step.source != NO_STEP and not (step.flags & ERRBACK or read_call(step.call).immutable):
                [given] = self.reader.store.values(self.reader.run, [step.source])
                args = self.reader.value(step.source, given, []), *args
        return args, kwargs
