"""A seed for each step, drawn from the state of each global random generator that the sender has seeded.

A send must not change what the notebook draws next, yet two sends need different seeds, and seeding again has to
start them over. All three generators are Mersenne Twisters, which never read the low bits of their first word again.
So a send flips one of those, and counts the sends for as long as the state stays just so.
"""

import functools
import hashlib
import random
import sys
import threading
from collections.abc import Sequence
from typing import Any, Final, Protocol

from nbtasks.snapshot import imported


class Generator(Protocol):
    """A library's global generator. Each method is given the imported module."""

    def is_seeded(self, module: Any) -> bool: ...

    def state(self, module: Any) -> bytes: ...

    def flip_unused_bit(self, module: Any) -> None: ...

    def seed(self, module: Any, key: bytes, index: int) -> None: ...

    def unseed(self, module: Any) -> None: ...


class _Python:
    """`seed` and `setstate` assign `gauss_next`. With a default on the class, its being there tells of them."""

    def start_watching(self) -> None:
        random.Random.gauss_next = None  # type: ignore[attr-defined]
        if not _may_have_seeded() and random.getstate()[2] is None:
            vars(random._inst).pop("gauss_next", None)

    def is_seeded(self, module: Any) -> bool:
        return "gauss_next" in vars(module._inst)

    def state(self, module: Any) -> bytes:
        return repr(module.getstate()).encode()

    def flip_unused_bit(self, module: Any) -> None:
        version, (first, *others), gauss = module.getstate()
        module.setstate((version, (first ^ 1, *others), gauss))

    def seed(self, module: Any, key: bytes, index: int) -> None:
        module.seed(int.from_bytes(key) + index)

    def unseed(self, module: Any) -> None:
        module.seed()
        del module._inst.gauss_next


def _may_have_seeded() -> bool:
    """Before nbtasks was imported, which only the code that has run can tell. A wrong yes costs a little time."""
    main = vars(sys.modules["__main__"])
    cells = main.get("_ih")
    texts = [cell.encode(errors="replace") for cell in cells] if isinstance(cells, list) else []
    texts.append(imported.read_source(main.get("__file__") or "") or b"")
    texts += [known.source for known in imported.all_imported()]
    return any(b"seed(" in text or b"seed_everything(" in text for text in texts)


class _NumPy:
    def is_seeded(self, module: Any) -> bool:
        bits = module.get_bit_generator()
        return type(bits) is module.MT19937 and bits.seed_seq is None  # `seed` drops the sequence

    def state(self, module: Any) -> bytes:
        _, words, *rest = module.get_state()
        return bytes(words) + repr(rest).encode()

    def flip_unused_bit(self, module: Any) -> None:
        state = module.get_state()
        state[1][0] ^= 1
        module.set_state(state)

    def seed(self, module: Any, key: bytes, index: int) -> None:
        module.seed([*memoryview(key).cast("I"), index])

    def unseed(self, module: Any) -> None:
        module.set_bit_generator(module.MT19937())


class _Torch:
    FIRST_WORD: Final = 24  # its offset in the state, after the seed and three counters

    def is_seeded(self, module: Any) -> bool:
        return bool(module.initial_seed() < 1 << 40)  # those that PyTorch picks have more bits

    def state(self, module: Any) -> bytes:
        return bytes(module.get_rng_state().tolist())

    def flip_unused_bit(self, module: Any) -> None:
        state = module.get_rng_state()
        state[self.FIRST_WORD] ^= 1
        module.set_rng_state(state)

    def seed(self, module: Any, key: bytes, index: int) -> None:
        module.manual_seed((int.from_bytes(key) + index) % (1 << 32))  # it uses no more bits than that

    def unseed(self, module: Any) -> None:
        module.seed()


_PYTHON: Final = _Python()
GENERATORS: Final[dict[str, Generator]] = {"random": _PYTHON, "numpy.random": _NumPy(), "torch": _Torch()}
start_watching: Final = _PYTHON.start_watching

_sends: dict[str, tuple[bytes, int]] = {}  # by generator: its state after the last send, and how many have seen it


def loaded_generators() -> list[tuple[str, Generator, Any]]:
    return _loaded(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _loaded(module_count: int) -> list[tuple[str, Generator, Any]]:
    found = [(name, generator, sys.modules.get(name)) for name, generator in GENERATORS.items()]
    return [entry for entry in found if entry[2] and not getattr(entry[2].__spec__, "_initializing", False)]


def seeds_for_send() -> tuple[tuple[str, str], ...]:
    """A key in hex for each seeded generator. What another thread sends comes at no repeatable time, and gets none."""
    keys = []
    for name, generator, module in loaded_generators():
        if generator.is_seeded(module) and threading.current_thread() is threading.main_thread():
            keys.append((name, _next_key(name, generator, module)))
    return tuple(keys)


def _next_key(name: str, generator: Generator, module: Any) -> str:
    state, count = _sends.get(name, (b"", 0))
    if generator.state(module) != state:
        generator.flip_unused_bit(module)
        state, count = generator.state(module), 0
    _sends[name] = state, count + 1
    return hashlib.sha256(b"%d %s" % (count, state)).hexdigest()[:32]


def step_keys(seeds: Sequence[Sequence[str]], retries: int) -> dict[str, bytes]:
    """By generator. A retry draws other numbers than the attempt before it."""
    return {name: hashlib.sha256(f"{key} {retries}".encode()).digest()[:16] for name, key in seeds}
