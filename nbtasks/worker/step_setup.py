"""Before each step, an executor becomes as that step's sender was, and undoes what the step before has left."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Final

from nbtasks import signals
from nbtasks.codec.isolation import are_plain, only_computes
from nbtasks.codec.values import Codec
from nbtasks.core.calls import Call, read_call
from nbtasks.core.plan import STALE
from nbtasks.snapshot import imported, seeds, taking
from nbtasks.snapshot.libraries import LIBRARIES
from nbtasks.snapshot.record import EMPTY, SentModule, Snapshot, load_snapshot
from nbtasks.store.records import Claim, Outcome
from nbtasks.tasks import resources
from nbtasks.tasks.internals import is_cached, own_attributes
from nbtasks.tasks.request import Request
from nbtasks.tasks.task import Task
from nbtasks.worker import import_hooks
from nbtasks.worker.library_settings import Seeder, SettingsSwitcher
from nbtasks.worker.modules import ModuleSwitcher, SnapshotLoader

MOST_TASKS: Final = 256
OF_EACH_THREAD: Final = ("decimal", "numpy", "sklearn", "torch")  # they keep settings by thread or by context
CHANGED_IN_PASSING: Final = (*OF_EACH_THREAD, "warnings")  # libraries change the filters for moments, all the time


class StepSetup:
    """`forget_tasks` is called when the modules that loaded tasks refer to have been replaced."""

    def __init__(self, codec: Codec, is_local: bool, forget_tasks: Callable[[], None]) -> None:
        self.snapshot: Snapshot = EMPTY
        self._codec = codec
        self._is_local = is_local
        self._digest: str | None = None
        self._is_patched = True
        self._is_untouched = False  # the last step only computed, so the process is still as it found it
        self._has_restored = False  # for the running step
        self._computing: dict[str, bool] = {}  # by a task's code or name: see `nbtasks.codec.isolation`
        project = [] if is_local else [known.module.__name__ for known in imported.all_imported()]
        self._modules = ModuleSwitcher({name.partition(".")[0] for name in project}, forget_tasks)
        self.supplies = self._modules.supplies
        self._differing: tuple[Any, list[str]] = None, []  # for the last call: see `_own_modules_that_differ`
        self._settings = SettingsSwitcher()
        self.seeder = Seeder()
        self._variables = _raw_environment().copy()
        self._folder = os.getcwd()

    def install(self) -> None:
        """Once the worker's own project is loaded."""
        self._settings.meet_libraries()
        for name in LIBRARIES:
            import_hooks.when_imported(name, lambda module: self._settings.meet_libraries(module.__name__))
        for name in seeds.GENERATORS:
            import_hooks.when_imported(name, self.seeder.seed_new)
        import_hooks.around_outermost = self._around_import
        resources.around_build = self.keeping_changes
        taking.of_running_step = EMPTY

    # Outside the step

    def choose(self, claim: Claim) -> bool:
        """Take its snapshot, so that imports follow it. False if this process has to start afresh for that."""
        try:
            digest = read_call(claim.call).snapshot
        except (ValueError, TypeError):  # the runner says that it is damaged
            return True
        if digest == self._digest:
            return True
        snapshot = load_snapshot(self._codec, digest)
        if self._is_local and _has_set_up() and self._modules.needs_a_switch(snapshot.modules):
            return False
        if snapshot.modules != self.snapshot.modules:
            _end_joblibs_processes()
        self._modules.want(snapshot.modules)
        self._settings.want(snapshot.settings)
        taking.of_running_step = snapshot
        self._is_untouched, self._computing = False, {}
        self.snapshot, self._digest, self._is_patched = snapshot, digest, False
        return True

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """For the process's own set-up, such as its receivers. All that it changes stays."""
        self._is_untouched, self._computing = False, {}
        self._undo_last_step()
        self._settings.restore()
        self.seeder.begin_step(Call(), 0, 0)
        with self.keeping_changes():
            yield
        self.seeder.keep_own_seeds()

    @contextlib.contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """For what is done once, and that later steps rely on."""
        with self._settings.keeping_changes(), self._keeping_environment():
            yield
        for held in self._modules.live.values():
            held.note_bindings()

    @contextlib.contextmanager
    def _keeping_environment(self) -> Iterator[None]:
        before = _raw_environment().copy()
        yield
        now = _raw_environment()
        for name in before.keys() - now.keys():
            self._variables.pop(name, None)
        self._variables.update(now.items() - before.items())

    @contextlib.contextmanager
    def _around_import(self, loader: Any) -> Iterator[None]:
        is_senders = isinstance(loader, SnapshotLoader)
        settings = self._settings.undoing_changes() if is_senders else self._settings.keeping_changes()
        with settings, self._keeping_environment():
            yield

    @property
    def modules_for_a_child(self) -> dict[str, SentModule]:
        return {name: sent for name, sent in self.snapshot.modules.items() if self.supplies(name)}

    def move_to(self, folder: str) -> None:
        self._folder = folder

    def _undo_last_step(self) -> None:
        if _raw_environment() != self._variables:
            self._restore_environment()
        for held in self._modules.live.values():
            held.undo_assignments()

    def _restore_environment(self) -> None:
        environment: Any = os.environ
        now = _raw_environment()
        for name in now.keys() - self._variables.keys():
            del environment[environment.decodekey(name)]
        for name, value in self._variables.items() - now.items():
            environment[environment.decodekey(name)] = environment.decodevalue(value)
        follow_time_zone()

    # Inside the step's context

    def before_loading(self) -> None:
        self._has_restored = not self._is_untouched
        if self._has_restored:
            self._restore()
        self._is_untouched = False

    def _restore(self) -> None:
        self._undo_last_step()
        if self._has_left_folder():
            os.chdir(self._folder)
        if not self._is_patched:
            resources.modules_revision += self._modules.patch(starts_over=not _has_set_up())
            self._is_patched = True
        self._settings.restore()

    def _has_left_folder(self) -> bool:
        try:
            return os.getcwd() != self._folder
        except FileNotFoundError:
            return True

    def before_calling(self, task: Task[Any, Any], request: Request, outcome: Outcome) -> bool:
        """After the imports, which may draw numbers in one executor and not in the next."""
        attempt = request.attempt
        assert attempt
        if self._modules.own:
            self.mark_if_stale(task, attempt.call, outcome)
        self._is_untouched = self._only_computes(task, request, attempt.call)
        if not self._is_untouched:
            if not self._has_restored:
                self._restore()
            self.seeder.begin_step(attempt.call, attempt.claim.number, attempt.claim.retries)
        return self._is_untouched

    def mark_if_stale(self, task: Task[Any, Any], call: Call, outcome: Outcome) -> None:
        if self._modules.own and (differing := self._own_modules_that_differ(task, call)):
            outcome.flags |= STALE
            print(f"[This worker runs its own {', '.join(differing)}, which differs from the sender's.]")

    def _only_computes(self, task: Task[Any, Any], request: Request, call: Call) -> bool:
        if call.each:  # it has the code of its members, and does something else
            return False
        key = call.code or call.home or task.name
        if key not in self._computing:
            if len(self._computing) > MOST_TASKS:
                self._computing.clear()
            is_bare = type(task) is Task and not (
                task._internals.bind
                or task._internals.hooks
                or task.pydantic
                or is_cached(task)
                or any(map(callable, own_attributes(task).values()))
            )
            self._computing[key] = is_bare and not any(signals.RECEIVERS) and only_computes(task._internals.function)
        return self._computing[key] and are_plain(request.args) and are_plain(request.kwargs.values())

    def _own_modules_that_differ(self, task: Task[Any, Any], call: Call) -> list[str]:
        key = call.source, call.snapshot
        if key != self._differing[0]:
            senders = {
                name: imported.source_digest(sent.source) for name, sent in self.snapshot.modules.items() if sent.file
            }
            for name, sent in self.snapshot.modules.items():
                if any(patch.set_by == "cell" for patch in sent.patches):
                    senders[name] = "changed in a cell"
            if call.source:
                senders.setdefault(task.__module__, call.source)
            self._differing = key, [name for name, digest in sorted(senders.items()) if self._differs(name, digest)]
        return self._differing[1]

    def _differs(self, name: str, digest: str) -> bool:
        known = None if self._modules.supplies(name) else imported.imported(name)
        return known is not None and imported.source_digest(known.source) != digest

    # For steps that share the process

    def begin_sharing(self) -> None:
        """Once for them all, since putting things back would take them from under a running step."""
        self._restore()
        self._is_untouched = False

    def restore_own_settings(self) -> None:
        decimal: Any = sys.modules.get("decimal")
        if hasattr(decimal, "setcontext"):  # copies of a context share this object, which is changed in place
            decimal.setcontext(decimal.getcontext().copy())
        self._settings.restore_some(OF_EACH_THREAD)

    def has_moved(self) -> bool:
        """Whether a step has changed the environment, the folder or a process-wide setting."""
        if _raw_environment() != self._variables or self._has_left_folder():
            return True
        return self._settings.have_changed(apart_from=CHANGED_IN_PASSING)


class SetupBesideOthers:
    """What is left to do for each step that shares the process."""

    def __init__(self, setup: StepSetup) -> None:
        self._setup = setup

    def before_loading(self) -> None:
        self._setup.restore_own_settings()

    def before_calling(self, task: Task[Any, Any], request: Request, outcome: Outcome) -> bool:
        assert request.attempt
        self._setup.mark_if_stale(task, request.attempt.call, outcome)
        return False


def _raw_environment() -> dict[Any, Any]:
    """Comparing it undecoded takes a microsecond."""
    variables: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
    return variables


def follow_time_zone() -> None:
    if hasattr(time, "tzset"):
        time.tzset()


def _end_joblibs_processes() -> None:
    """It keeps them for its next call, with the modules that they have imported."""
    pool = getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None)
    if pool:
        pool.shutdown(kill_workers=True)


def _has_set_up() -> bool:
    """Whether something has prepared this process's modules, which a new version of them would lack."""
    return bool(signals.worker_process_init.receivers) or "django.apps" in sys.modules
