"""Each step starts with its sender's library settings and its own seeds, whatever the step before it did."""

import contextlib
import pickle
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from nbtasks.core.calls import Call
from nbtasks.exceptions import DecodeError
from nbtasks.snapshot import seeds
from nbtasks.snapshot.libraries import Library, Values, loaded_libraries
from nbtasks.snapshot.record import Settings


class _LoadedLibrary:
    def __init__(self, name: str, library: Library, module: Any) -> None:
        self.name = name
        self.is_unchanged: Callable[[], bool] = lambda: False
        self._library = library
        self._module = module
        self._sent: dict[str, Any] = {}
        self._pickled: Settings = {}
        self.own = self.read()  # what it has where the sender has the default

    def read(self) -> dict[str, Any]:
        return dict(self._library.read(self._module))

    def write(self, pickled: Settings) -> None:
        try:
            if pickled != self._pickled:
                self._sent = {name: pickle.loads(data) for name, data in pickled.items()}
                self._pickled = pickled
            now = self.read()
            for name, value in (self.own | self._sent).items():
                if name in now and now[name] != value:  # another version of the library may lack it
                    self._library.write(self._module, name, value)
        except Exception as error:
            raise DecodeError(f"This worker cannot take the sender's {self.name} settings: {error!r}") from error
        self.is_unchanged = self._library.watch(self._module)


class SettingsSwitcher:
    def __init__(self) -> None:
        self._libraries: dict[str, _LoadedLibrary] = {}
        self._settings: dict[str, Settings] = {}
        self._module_count = 0

    def want(self, settings: dict[str, Settings]) -> None:
        for name, library in self._libraries.items():
            if settings.get(name) != self._settings.get(name):
                library.is_unchanged = lambda: False
        self._settings = settings

    def restore(self) -> None:
        """In the step's own context, where some libraries keep their settings."""
        if len(sys.modules) != self._module_count:
            self.meet_libraries()
        for library in self._libraries.values():
            if not library.is_unchanged():
                library.write(self._settings.get(library.name, {}))

    def restore_some(self, names: Iterable[str]) -> None:
        for name in names:
            library = self._libraries.get(name)
            if library and not library.is_unchanged():
                library.write(self._settings.get(name, {}))

    def have_changed(self, apart_from: Container[str]) -> bool:
        return not all(name in apart_from or library.is_unchanged() for name, library in list(self._libraries.items()))

    def meet_libraries(self, just_imported: str = "") -> None:
        """Note the own settings of those that are new, and give them the sender's."""
        self._module_count = len(sys.modules)
        for name, library, module in loaded_libraries(just_imported):
            if name not in self._libraries:
                self._libraries[name] = _LoadedLibrary(name, library, module)
                self._libraries[name].write(self._settings.get(name, {}))

    @contextlib.contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What is set inside is set for good, unless a sender has set it too."""
        before: dict[str, Values] = {name: library.read() for name, library in self._libraries.items()}
        yield
        for name, library in list(self._libraries.items()):
            earlier = before.get(name, library.own)
            changed = {key: value for key, value in library.read().items() if value != earlier.get(key, value)}
            library.own.update({key: changed[key] for key in changed.keys() - self._settings.get(name, {}).keys()})

    @contextlib.contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """For the import of a module that the sender has imported too, and may have overruled since."""
        before = {name: library.read() for name, library in self._libraries.items()}
        yield
        for name, library in list(self._libraries.items()):
            if library.read() != before.get(name):
                library.write(self._settings.get(name, {}))


class Seeder:
    def __init__(self) -> None:
        self._keys: dict[str, bytes] = {}
        self._index = 0
        self._own: set[str] = set()  # the generators that the worker's own set-up has seeded

    def keep_own_seeds(self) -> None:
        self._own = {name for name, generator, module in seeds.loaded_generators() if generator.is_seeded(module)}

    def begin_step(self, call: Call, number: int, retries: int) -> None:
        """A generator that an earlier step has seeded would give two executors the same numbers."""
        self._keys = seeds.step_keys(call.seeds, retries) if call.seeds else {}
        self._index = number - call.first
        for name, generator, module in seeds.loaded_generators():
            if name in self._keys:
                generator.seed(module, self._keys[name], self._index)
            elif generator.is_seeded(module) and name not in self._own:
                generator.unseed(module)

    def seed_new(self, module: Any) -> None:
        """For a library that the running step has just imported."""
        if key := self._keys.get(module.__name__):
            seeds.GENERATORS[module.__name__].seed(module, key, self._index)
