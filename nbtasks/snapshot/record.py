"""What a snapshot holds. It is stored as one blob, which each step's `Call` names."""

import pickle
from typing import Any, Final, Literal, NamedTuple, TypeAlias

from nbtasks.codec.values import Codec

SNAPSHOT: Final = b"snapshot"

SMALL: Final = 1 << 16  # bytes: data up to this size is sent even where it is unchanged

Path: TypeAlias = tuple[Any, ...]  # a global's name, then attributes, keys and indices
Settings: TypeAlias = dict[str, bytes]  # pickled, by name


class Patch(NamedTuple):
    """A value to lay over a freshly imported module."""

    path: Path
    pickled: bytes | None  # None deletes it
    set_by: Literal["import", "module", "cell"]  # "module": a memo, a counter, or something made when first needed
    in_place: bool  # others may hold the same container, so it is refilled
    is_plain: bool  # loading it imports none of the user's modules


class SentModule(NamedTuple):
    file: str | None  # None for a namespace package
    source: bytes
    is_package: bool
    patches: tuple[Patch, ...]
    version: str = ""  # a digest of its source, and of the sources of all that it imports
    state: str = ""  # the same, with their patches
    was_imported: bool = False  # by the sender, so other modules' patches hold what its import does to them


class Snapshot(NamedTuple):
    modules: dict[str, SentModule]
    settings: dict[str, Settings]  # by library: those that are not at their defaults
    definitions: dict[str, bytes]  # the cells' classes and functions, for a step that may load a pickle of them

    def dumps(self, codec: Codec) -> bytes:
        modules = {
            name: tuple(module._replace(patches=tuple(map(tuple, module.patches))))  # type: ignore[arg-type]
            for name, module in self.modules.items()
        }
        return codec.sign(SNAPSHOT, b"p" + pickle.dumps((modules, self.settings, self.definitions), 5))


EMPTY: Final = Snapshot({}, {}, {})


def load_snapshot(codec: Codec, digest: str | None) -> Snapshot:
    if digest is None:
        return EMPTY
    stored, settings, definitions = codec.load(SNAPSHOT, bytes(codec.fetch(digest)))
    modules = {}
    for name, fields in stored.items():
        module = SentModule(*fields)
        modules[name] = module._replace(patches=tuple(Patch(*patch) for patch in module.patches))
    return Snapshot(modules, settings, definitions)
