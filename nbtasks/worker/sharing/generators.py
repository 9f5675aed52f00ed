"""Each coroutine step has the global random generators to itself, so that a seeded run repeats exactly."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

from nbtasks.core.calls import Call
from nbtasks.snapshot import seeds
from nbtasks.worker.library_settings import Seeder
from nbtasks.worker.sharing.step import SharedStep


class _State(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _write_numpy(module: Any, state: Any) -> None:
    module.seed(0)  # which is what marks it as seeded
    module.set_state(state)


_STATES: Final = {
    "random": _State(lambda module: module.getstate(), lambda module, state: module.setstate(state)),
    "numpy.random": _State(lambda module: module.get_state(), _write_numpy),
    "torch": _State(lambda module: module.get_rng_state(), lambda module, state: module.set_rng_state(state)),
}


class GeneratorSwitcher:
    """Only a seeded generator has a state worth keeping, so steps that seed nothing pay for a look."""

    def __init__(self, seeder: Seeder) -> None:
        self._seeder = seeder
        self._user: SharedStep | None = None
        seeder.begin_step(Call(), 0, 0)
        self._of_worker = {name for name, generator, module in seeds.loaded_generators() if generator.is_seeded(module)}

    def give_to(self, step: SharedStep) -> None:
        before, self._user = self._user, step
        if step is before:
            return
        if before and not before.has_ended and before.thread is None:
            self._save(before)
        claim = step.attempt.claim
        self._seeder.begin_step(step.attempt.call, claim.number, claim.retries)
        if step.generators:
            for name, _, module in seeds.loaded_generators():
                if name in step.generators:
                    _STATES[name].write(module, step.generators[name])

    def start_over(self, step: SharedStep) -> None:
        if step.attempt.call.seeds:
            self._seeder.begin_step(step.attempt.call, step.attempt.claim.number, step.attempt.claim.retries)

    def _save(self, step: SharedStep) -> None:
        sent = [name for name, _ in step.attempt.call.seeds or ()]
        for name, generator, module in seeds.loaded_generators():
            if generator.is_seeded(module) and (name in sent or name not in self._of_worker):
                step.generators[name] = _STATES[name].read(module)
