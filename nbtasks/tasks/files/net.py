"""The files that native code or a child process could have read for a step, and how likely each is."""

import contextlib
import enum
import glob
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, Final

from nbtasks.tasks.files.mentions import Mentions
from nbtasks.tasks.files.places import MOST_FILES, is_ignored, is_module
from nbtasks.tasks.files.stamps import unwatched
from nbtasks.tasks.files.watching import matches
from nbtasks.tasks.options import Inputs, read_paths

MOST_SECONDS: Final = 5.0
# What people and notebooks write beside their data. These count only for a step that mentions their suffix.
_NOT_DATA: Final = frozenset(
    {".ipynb", ".md", ".rst", ".html", ".pdf", ".png", ".jpg", ".jpeg", ".svg", ".gif", ".log", ".pyc", ".swp"}
)
_LOGS: Final = ("-wal", ".wal")


class TooManyFiles(Exception):
    """Listing this folder would take too long."""


class Tie(enum.IntEnum):
    """How a step is tied to a file."""

    FAR = 0  # it is only there
    NEAR = 1  # the step names its folder, or a file like it
    NAMED = 2  # by its name, by a pattern, or as part of a folder that is read whole


class Lister:
    """Lists folders, each once, up to a bound on files and on time."""

    def __init__(self, most: int = MOST_FILES) -> None:
        self._room = most
        self._seconds = MOST_SECONDS
        self._known: dict[str, tuple[list[str], list[str]]] = {}

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of its files, and of its folders."""
        if folder not in self._known:
            began = time.monotonic()
            files: list[str] = []
            folders: list[str] = []
            try:
                with unwatched(), os.scandir(folder) as entries:
                    for entry in entries:
                        self._room -= 1
                        if self._room < 0 or time.monotonic() - began > self._seconds:
                            raise TooManyFiles(folder)
                        (folders if entry.is_dir() else files).append(entry.name)
            except (OSError, ValueError):
                pass
            self._seconds -= time.monotonic() - began
            self._known[folder] = files, folders
        return self._known[folder]

    def walk(self, root: str, mentions: Mentions | None = None, only_named: bool = False) -> Iterator[str]:
        """Files and folders below `root`, each folder with a separator at its end."""
        folders = [root]
        for folder in folders:
            try:
                files, inner = self.entries(folder)
            except TooManyFiles:
                raise TooManyFiles(root) from None
            yield from (os.path.join(folder, name) for name in files)
            for name in inner:
                path = os.path.join(folder, name)
                if is_ignored(path) or _links_back_up(path):
                    continue
                if mentions and name not in mentions.components:
                    is_unrelated = only_named and folder == root and not mentions.resembles(name)
                    if is_unrelated or _is_tooling(path):
                        continue
                folders.append(path)
                yield path + os.sep


def _links_back_up(folder: str) -> bool:
    if not os.path.islink(folder):
        return False
    here = os.path.realpath(os.path.dirname(folder))
    return os.path.join(here, "").startswith(os.path.join(os.path.realpath(folder), ""))


def _is_tooling(folder: str) -> bool:
    name = os.path.basename(folder)
    if name.startswith(".") or name == "node_modules":
        return True
    return any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def cast_net(mentions: Mentions, folder: str, lister: Lister, only_named: bool = False) -> dict[str, Tie]:
    """The files of the folders that a step mentions, and of its working folder. Raises `TooManyFiles`.

    With `only_named` it stays out of the working folder's subfolders that the step gives no sign of.
    """
    ties: dict[str, Tie] = {}
    roots = {folder} if mentions.reaches_native_code else set()
    for path in mentions.outside_paths(folder):
        roots.update(_roots_for(path, ties, lister))
    for root in roots:
        found = list(lister.walk(root, mentions, only_named and root == folder))
        for path, tie in _ties_in(root, found, mentions, folder).items():
            ties[path] = max(tie, ties.get(path, Tie.FAR))
    return _with_logs(ties)


def lead_net(leads: Iterable[str], mentions: Mentions, folder: str, lister: Lister) -> dict[str, Tie]:
    """The files that these absolute paths lead to. Raises `TooManyFiles`."""
    ties: dict[str, Tie] = {}
    for lead in leads:
        for root in _roots_for(lead, ties, lister):
            holds_notebook = os.path.join(folder, "").startswith(os.path.join(root, ""))
            for path in lister.walk(root, mentions):
                if not path.endswith(os.sep) and (_may_be_data(path, mentions) or not holds_notebook):
                    ties[path] = Tie.NEAR
    # A settings file also names what other steps write, so these are not taken for named.
    return _with_logs(dict.fromkeys(ties, Tie.NEAR))


def _with_logs(ties: dict[str, Tie]) -> dict[str, Tie]:
    """A database's latest rows are in its write-ahead log. SQLite's readers touch its index, and make an empty log."""
    kept = {path: tie for path, tie in ties.items() if not is_module(path) and not path.endswith("-shm")}
    for path in [path for path in kept if path.endswith(_LOGS)]:
        kept[path] = max(kept[path], kept.get(path[:-4], Tie.FAR))
        with contextlib.suppress(OSError):
            if not os.path.getsize(path):
                del kept[path]
    return kept


def _roots_for(mentioned: str, ties: dict[str, Tie], lister: Lister) -> list[str]:
    """The folders that an absolute path leads to. The files that it leads to are put in `ties`."""
    path = os.path.abspath(mentioned)
    parent, name = os.path.split(path)
    if not name or is_ignored(path):
        return []
    if os.path.isdir(path):
        return [path]
    if os.path.exists(path):
        ties[path] = Tie.NAMED
        ties.update({path + suffix: Tie.NAMED for suffix in _LOGS if os.path.exists(path + suffix)})
        return []
    if parent == os.path.dirname(parent):  # such as "/x.csv", the end of a path
        return []
    files, folders = lister.entries(parent)  # it may be the start of a name
    ties.update({os.path.join(parent, other): Tie.NAMED for other in files if other.startswith(name)})
    return [os.path.join(parent, other) for other in folders if other.startswith(name)]


def _ties_in(root: str, found: list[str], mentions: Mentions, working_folder: str) -> dict[str, Tie]:
    start = len(os.path.join(root, ""))
    files = [path for path in found if not path.endswith(os.sep)]
    folders = [path for path in found if path.endswith(os.sep) and mentions.spells(path[start:])]
    named, alike = _named_files(files, start, mentions)

    mentioned = [path for path in folders if os.path.basename(path[:-1]) in mentions.components]
    if root != working_folder:
        mentioned.append(os.path.join(root, ""))
    # A folder with no file that the step picks out is given whole to some reader, as a partitioned data set is.
    picked_from = {above for path in (*named, *mentioned) for above in _folders_above(path)}
    whole = tuple(inner for inner in mentioned if inner not in picked_from)
    endings = {os.path.basename(path.rstrip("/\\")) for path in mentions.paths}  # "data", but not "data/a.csv"
    near = tuple(inner for inner in mentioned if os.path.basename(inner[:-1]) in endings)
    if root in mentions.paths:
        near += (root,)

    ties = dict.fromkeys((path[:-1] for path in folders), Tie.NEAR)  # a step may ask whether one exists
    ties.update({path[:-1]: Tie.NAMED for path in whole})
    for path in files:
        if path in named or (path.startswith(whole) and not is_ignored(path)):
            ties[path] = Tie.NAMED
        elif _may_be_data(path, mentions):
            ties[path] = Tie.NEAR if path in alike or path.startswith(near) else Tie.FAR
    return ties


def _named_files(files: list[str], start: int, mentions: Mentions) -> tuple[set[str], set[str]]:
    """The files that a step picks out, and those that differ from them only in numbers or in their folder."""
    named = {path for path in files if mentions.has_pattern_for(path, path[start:])}
    families: dict[str, list[str]] = {}
    for path in files:
        name = os.path.basename(path)
        if mentions.resembles(name) and _may_be_data(path, mentions):
            families.setdefault(re.sub(r"\d+", "0", name), []).append(path)
    for family in families.values():
        named.update([path for path in family if mentions.spells(path[start:])] or family)
    return named, {path for family in families.values() for path in family}


def _folders_above(path: str) -> list[str]:
    return [path[: at + 1] for at, character in enumerate(path[:-1]) if character == os.sep]


def _may_be_data(path: str, mentions: Mentions) -> bool:
    name = os.path.basename(path)
    if name.startswith("."):
        return name in mentions.components
    suffix = os.path.splitext(name)[1].lower()
    return suffix not in _NOT_DATA or suffix[1:] in mentions.pieces


def declared_paths(inputs: Inputs, args: Any, kwargs: Any) -> tuple[str, ...]:
    return read_paths(inputs(*args, **kwargs)) if callable(inputs) else inputs


def declared_net(paths: Iterable[str], folder: str, lister: Lister) -> dict[str, Tie]:
    """The files that `inputs=` stands for."""
    found: list[str] = []
    for given in map(os.path.expanduser, paths):
        exact = os.path.abspath(os.path.join(folder, given))
        matched = [exact] if os.path.exists(exact) else matches(os.path.join(glob.escape(folder), given))
        if len(matched) > MOST_FILES:
            raise TooManyFiles(given)
        for path in matched:
            found.append(path)
            if os.path.isdir(path):
                found += lister.walk(path)
    return dict.fromkeys(map(os.path.abspath, found), Tie.NAMED)
