"""Source lines that travel with code and errors, so that tracebacks show them wherever they are read."""

import linecache
import os
import sys
import sysconfig
from types import CodeType, ModuleType
from typing import Final

from nbtasks.core.credentials import masked

LONGEST_LINE: Final = 2000  # lines stay in every process that has run them, and one may be a pasted data set

# Worked out now: `sysconfig` imports modules, and an import hook asks about each.
_OWN_FOLDER: Final = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_FOLDERS: Final = tuple(
    folder + os.sep for folder in (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), _OWN_FOLDER)
)


def lines_of(code: CodeType) -> list[str]:
    """A function's own lines, and not the rest of its cell, which may hold a password."""
    if code.co_name == "<module>":
        return []
    last = max(end or 0 for _, end, _, _ in code.co_positions())
    return list(map(_shortened, linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]))


def _shortened(line: str) -> str:
    return line if len(line) <= LONGEST_LINE else f"{line[: LONGEST_LINE - 2]}…\n"


def install(filename: str, first: int, lines: list[str]) -> None:
    """Put lines where tracebacks and debuggers look, unless the real ones are there."""
    known = list(linecache.getlines(filename))
    there = map(_shortened, known[first - 1 : first - 1 + len(lines)])
    if not lines or os.path.exists(filename) or list(map(masked, there)) == list(map(masked, lines)):
        return
    known += ["\n"] * (first - 1 + len(lines) - len(known))
    known[first - 1 : first - 1 + len(lines)] = lines
    linecache.cache[filename] = (sum(map(len, known)), None, known, filename)


def user_file(module: ModuleType | None) -> str | None:
    """A module's file if a user may edit it: it is not Python's own, nbtasks', or an installed package's."""
    if not issubclass(type(module), ModuleType):  # a cffi library only claims to be one
        return None
    path = object.__getattribute__(module, "__dict__").get("__file__")  # without waking a lazy module
    return path if isinstance(path, str) and is_user_path(path) else None


def is_user_path(path: str) -> bool:
    return not (path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path)


def is_users(module_name: str | None) -> bool:
    module = sys.modules.get(module_name or "")
    return module_name == "__main__" or module is None or user_file(module) is not None
