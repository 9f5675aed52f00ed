"""Paths that a step learns as it runs, from a settings file, a manifest or a database, and may give to native code."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from typing import Final

from nbtasks.tasks.files.mentions import fixed_part, words_in
from nbtasks.tasks.files.places import is_ignored
from nbtasks.tasks.files.reading import pieces_of
from nbtasks.tasks.files.stamps import unwatched

LARGEST: Final = 1 << 20  # bytes, of a file that is searched for paths
BUDGET: Final = 4 << 20  # for all of a step's files
MOST_MISSING: Final = 200  # paths that lead nowhere yet; most are addresses and such, which only look like paths

_LIKE_A_PATH: Final = re.compile(r"[/\\]|\w\.[A-Za-z]\w*$")
_LETTER: Final = re.compile(r"[^\W\d]")
_PACKED_PATH: Final = re.compile(r"(?:/[\w.=+ -]+){2,}")


def leads_in_files(paths: Iterable[str], folder: str) -> set[str]:
    """The paths that these files hold, made absolute. The smallest files are searched first."""
    sizes = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            sizes.append((os.path.getsize(path), path))
    words: list[str] = []
    room = BUDGET
    for size, path in sorted(sizes):
        if 0 < size <= min(room, LARGEST):
            room -= size
            words += _words_in_file(path)
    return leads_among(words, folder)


def _words_in_file(path: str) -> Iterable[str]:
    try:
        with unwatched():
            text = b"".join(pieces_of(path, LARGEST)).decode(errors="replace")
    except OSError:
        return set()
    if "\0" in text:
        return set(map(_without_next_field, _PACKED_PATH.findall(text)))
    return _words_in_text(text)


@functools.lru_cache(maxsize=8)  # the members of a sweep read the same files
def _words_in_text(text: str) -> list[str]:
    words = words_in(text) | {line.partition(": ")[2].strip() or line for line in text.splitlines() if "/" in line}
    return sorted(word for word in words if _LETTER.search(word))


def _without_next_field(path: str) -> str:
    """In a binary record, such as SQLite's, nothing marks where a string ends."""
    parent = os.path.dirname(path)
    if os.path.isdir(parent):
        for end in range(len(path), len(parent) + 1, -1):
            if os.path.isfile(path[:end]):
                return path[:end]
    return path


def leads_among(words: Iterable[str], folder: str) -> set[str]:
    """Those that lead to a file or a folder, or could once it is made."""
    try:
        with unwatched():
            names = set(os.listdir(folder))
    except OSError:
        names = set()
    is_folder = functools.cache(lambda path: os.path.isdir(os.path.join(folder, os.path.expanduser(path))))
    found = set()
    room = MOST_MISSING
    for word in words:
        if word not in names and not _LIKE_A_PATH.search(word):
            continue
        for fixed in {word, fixed_part(word)}:
            parent = os.path.dirname(fixed)
            if not fixed.strip("/\\~.") or not is_folder(parent):
                continue
            if not parent and fixed not in names and not room:
                continue
            path = os.path.abspath(os.path.join(folder, os.path.expanduser(fixed)))
            if os.path.exists(path):
                found.add(path)
            elif room and "\0" not in path:
                room -= 1
                found.add(path)
    return {path for path in found if not is_ignored(path)}
