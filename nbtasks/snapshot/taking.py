"""Taking a snapshot at a send. Most sends find that nothing has changed since the last, and that has to be quick."""

import contextlib
import functools
import hashlib
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final, NamedTuple

from nbtasks.codec.pickling import dump
from nbtasks.codec.reach import Reach
from nbtasks.codec.values import Codec, Packer, digest_of
from nbtasks.core.forks import fork_safe_lock
from nbtasks.core.reprs import format_size
from nbtasks.exceptions import EncodeError, LimitExceededError
from nbtasks.snapshot import imported, seeds
from nbtasks.snapshot.libraries import changed_settings, loaded_libraries
from nbtasks.snapshot.modules import UserModule, reached_modules
from nbtasks.snapshot.record import EMPTY, SentModule, Settings, Snapshot
from nbtasks.snapshot.state import running_cell

MOST_KEPT: Final = 16
LARGEST_DEFINITION: Final = 1 << 20  # bytes

# In an executor: that of the running step, whose modules go on with whatever it sends.
of_running_step: Snapshot | None = None


class ThreadSettings:
    """The libraries' settings as this thread has them now. Some libraries keep theirs for each thread."""

    def __init__(self) -> None:
        self.by_library = {name: changed_settings(library, module) for name, library, module in loaded_libraries()}


# Set by a thread that sends for another.
callers_settings: ContextVar[ThreadSettings | None] = ContextVar("nbtasks_callers_settings", default=None)


class _Taken(NamedTuple):
    """It stays right for as long as each of its `checks` passes, and `process` compares equal."""

    digest: str | None
    data: bytes
    checks: list[Callable[[], bool]]
    process: Any


_taken: dict[Any, _Taken] = {}
_lock = fork_safe_lock()


def start_watching() -> None:
    """Follow imports and seeding from now on."""
    imported.watch_imports()
    seeds.start_watching()


def take_snapshot(packer: Packer, reach: Reach) -> str | None:
    """Add a snapshot for code with this reach to the packer's blobs, and return its digest. None if it is empty."""
    codec, inherited = packer.codec, of_running_step
    key = frozenset(reach.modules), reach.imports_by_name, reach.unpickles
    process = codec, _library_names(len(sys.modules)), imported.revision, sys.path[:], inherited, callers_settings.get()
    with _lock:
        taken = _taken.get(key)
        if taken is None or taken.process != process or not _passes(taken.checks):
            if len(_taken) >= MOST_KEPT:
                _taken.clear()
            taken = _taken[key] = _take(codec, reach.copy(), inherited, process)
    if taken.digest:
        packer.contents[taken.digest] = taken.data
    return taken.digest


@functools.lru_cache(maxsize=1)
def _library_names(module_count: int) -> list[str]:
    return [name for name, _, _ in loaded_libraries()]


def _passes(checks: list[Callable[[], bool]]) -> bool:
    for check in checks:  # noqa: SIM110 - a generator would cost as much as the checks
        if not check():
            return False
    return True


def _take(codec: Codec, reach: Reach, inherited: Snapshot | None, process: Any) -> _Taken:
    checks = [library.watch(module) for _, library, module in loaded_libraries()]
    settings = _settings(inherited, reach)
    if inherited is not None:
        snapshot = inherited._replace(settings=settings)
    else:
        modules = reached_modules(reach)
        definitions = {}
        if reach.unpickles:
            definitions = _cell_definitions(codec, reach, checks)
            modules = reached_modules(reach)
        checks += [module.is_current for module in modules.values()]
        snapshot = Snapshot(_with_digests(modules), settings, definitions)

    if snapshot == EMPTY:
        return _Taken(None, b"", checks, process)
    data = snapshot.dumps(codec)
    if len(data) > codec.max_size:
        raise LimitExceededError(_too_large(snapshot, codec.max_size))
    return _Taken(Packer(codec).keep(data), data, checks, process)


def current_settings() -> dict[str, Settings]:
    """Those that a step runs with here."""
    return _settings(None, Reach()) if of_running_step is None else of_running_step.settings


def _settings(inherited: Snapshot | None, reach: Reach) -> dict[str, Settings]:
    settings = dict(inherited.settings) if inherited else {}
    for name, values in (callers_settings.get() or ThreadSettings()).by_library.items():
        settings[name] = _pickled_settings(name, values, reach)
    return {name: values for name, values in settings.items() if values}


def _pickled_settings(library: str, values: dict[str, Any], reach: Reach) -> Settings:
    settings = {}
    for name, value in values.items():
        try:
            settings[name], pickler = dump(value)
        except Exception as error:
            raise EncodeError(
                f"The {library} setting {name!r} cannot be sent ({error}). Reset it, or set it inside the task."
            ) from None
        reach.add(pickler)
    return settings


def _cell_definitions(codec: Codec, reach: Reach, checks: list[Callable[[], bool]]) -> dict[str, bytes]:
    """Without those that are large or do not pickle: the step most likely needs none of them.

    Adds a check that no other cell has begun, and that none of the globals in them has been assigned to.
    """
    definitions, used = {}, {}
    main, cell = vars(sys.modules["__main__"]), running_cell()
    for name, value in list(main.items()):
        is_definition = type(value) is types.FunctionType or issubclass(type(value), type)
        if is_definition and value.__module__ == "__main__" and value.__qualname__ == name:
            with contextlib.suppress(EncodeError, LimitExceededError):
                data, pickler = Packer(codec).pickled(value, LARGEST_DEFINITION, in_one_piece=True)
                definitions[name] = data[1:]
                reach.add(pickler)
                used.update({name: value, **{variable: main.get(variable) for _, variable, _ in pickler.variables}})
    size = len(main)
    checks.append(lambda: (cell, size) == (running_cell(), len(main)))
    checks.append(lambda: all(main.get(name) is value for name, value in used.items()))
    return definitions


def _with_digests(modules: dict[str, UserModule]) -> dict[str, SentModule]:
    versions = {
        name: digest_of(repr((name, module.sent.file, module.sent.source)).encode()) for name, module in modules.items()
    }
    states = {name: _digest_of_patches(module.sent) for name, module in modules.items()}
    needs = {name: sorted(_needed_by(name, modules)) for name in sorted(modules)}
    sent = {}
    for name, needed in sorted(needs.items(), key=lambda pair: len(pair[1])):  # each after those that it imports
        version = digest_of("".join(versions[other] for other in needed).encode())
        state = digest_of("".join(states[other] for other in needed).encode())
        sent[name] = modules[name].sent._replace(version=version, state=state)
    return sent


def _digest_of_patches(module: SentModule) -> str:
    whole = hashlib.sha256()
    for patch in module.patches:
        whole.update(repr(patch.path).encode(errors="replace"))
        whole.update(patch.pickled or b"")
    return whole.hexdigest()


def _needed_by(name: str, modules: dict[str, UserModule]) -> set[str]:
    """The module, and all that it imports, directly or not."""
    needed, waiting = {name}, [name]
    while waiting:
        more = (modules[waiting.pop()].imports & modules.keys()) - needed
        needed |= more
        waiting += more
    return needed


def _too_large(snapshot: Snapshot, limit: int) -> str:
    sizes = {
        ".".join(map(str, (name, *patch.path))): len(patch.pickled or b"")
        for name, module in snapshot.modules.items()
        for patch in module.patches
    }
    largest = f" The largest is {max(sizes, key=sizes.__getitem__)}." if sizes else ""
    return (
        f"Your modules and what was set in them are larger than the limit for one value, {format_size(limit)} "
        f"(the setting max_value_size).{largest} Let the module load it from a file."
    )
