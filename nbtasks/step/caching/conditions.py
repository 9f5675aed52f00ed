"""Libraries' settings and random seeds, which count only for a step that turns out to use them."""

import sys
from typing import Final

from nbtasks.snapshot import seeds, taking
from nbtasks.snapshot.libraries import LIBRARIES
from nbtasks.step.caching.key import digest
from nbtasks.tasks.request import Attempt

_ONLY_RAISE: Final = ("sys", "warnings", "csv")  # their settings decide whether there is a result, and not what it is


class Conditions:
    """`values` has a digest of each, under a name that reads well before "changed".

    `libraries` are those that the step's own code uses. For them, settings of how things look count too.
    """

    def __init__(self, attempt: Attempt, libraries: set[str]) -> None:
        self.values: dict[str, str] = {}
        settings = taking.current_settings()
        for name, library in LIBRARIES.items():
            own = settings.get(name, {}).items()
            counted = [pair for pair in own if name in libraries or not pair[0].startswith(library.cosmetic)]
            self.values[_of_settings(name)] = digest(sorted(counted))
        keys, index = dict(attempt.call.seeds or ()), attempt.claim.number - attempt.call.first
        for name in seeds.GENERATORS:
            self.values[_of_seed(name)] = digest([keys[name], index] if name in keys else None)
        self._states = _generators_states()

    def used(self) -> dict[str, str]:
        """After the step has run."""
        names = [_of_settings(name) for name in LIBRARIES if name in sys.modules and name not in _ONLY_RAISE]
        names += [_of_seed(name) for name, state in _generators_states().items() if state != self._states.get(name)]
        return {name: self.values[name] for name in names}


def _of_settings(library: str) -> str:
    return f"a setting of {library}"


def _of_seed(generator: str) -> str:
    return f"the seed of {generator}"


def _generators_states() -> dict[str, bytes]:
    return {name: generator.state(module) for name, generator, module in seeds.loaded_generators()}
