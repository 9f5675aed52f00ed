"""Which paths hold no data of a user's, and how a path is shown."""

import functools
import os
import sys
import sysconfig
from collections.abc import Collection
from typing import Final

from nbtasks.codec.sources import user_file

MOST_FILES: Final = 10_000
_BY_PRODUCTS: Final = frozenset({"__pycache__", ".ipynb_checkpoints", ".DS_Store"})

store_folders: set[str] = set()  # each ends with a separator


@functools.lru_cache(maxsize=4)
def _system_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    libraries = [entry for entry in search_path if str(entry).endswith(("site-packages", "dist-packages"))]
    python = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    own = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    return tuple(os.path.join(folder, "") for folder in ("/proc", "/sys", own, *python, *libraries))


def is_ignored(path: str) -> bool:
    """Libraries count by their versions, and the system's files and the store's change all the time."""
    inside = path + os.sep
    if inside.startswith("/dev/"):
        return not inside.startswith("/dev/shm/")
    if inside.startswith(_system_folders(tuple(sys.path))) or inside.startswith(tuple(store_folders)):
        return True
    return not _BY_PRODUCTS.isdisjoint(path.split(os.sep))


def ignore_store(location: str) -> None:
    if os.path.isabs(location):
        store_folders.add(os.path.join(location, ""))


def is_module(path: str) -> bool:
    """Modules count by the code that was imported, which the file may no longer hold."""
    return path.endswith(".py") and path in _module_files(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _module_files(count: int) -> set[str | None]:
    return {user_file(module) for module in list(sys.modules.values())}


def shown(path: str, folder: str) -> str:
    return path.removeprefix(os.path.join(folder, ""))


def listed(names: Collection[str], most: int = 5) -> str:
    text = ", ".join(sorted(names)[:most])
    return f"{text} and {len(names) - most:,} more" if len(names) > most else text
