"""What the strings in a step's code, globals and arguments say of files.

A path is often put together as the step runs, as in `f"data/sales_{year}.parquet"`. So a file is known by the pieces of
its name, here "data", "sales", 2024 and "parquet", and not only by a string that holds all of it.
"""

import contextlib
import fnmatch
import os
import pickle
import re
from collections.abc import Iterable
from typing import Any, Final

from nbtasks.codec.fingerprint import CannotFingerprint
from nbtasks.codec.survey import Survey, strings_in

MOST_TEXT: Final = 2 << 20  # characters; a step with more could put any name together
LONGEST_PATH: Final = 1000
MOST_STARTS: Final = 20  # paths whose parent folders are tried

_PIECE: Final = re.compile(r"[^\W\d_]+|\d+")
_QUOTED: Final = re.compile(r"'([^'\n]+)'|\"([^\"\n]+)\"")
_WORD: Final = re.compile(r"[^\s'\"`,;()<>|=]+")
_PLACEHOLDER: Final = re.compile(r"[{%$*?\[]")
_VARIABLE: Final = re.compile(r"\$\{?(\w+)")
_OUTSIDE: Final = re.compile(r"/|\\\\|(~\w*|\.\.|[A-Za-z]:)[/\\]|\.\.$")
_URL_OF_A_FILE: Final = re.compile(r"file:(//)?|[\w+]+:///")
# These cannot reach a file without Python's `open`. Any other library might.
_INERT: Final = frozenset(
    {"builtins", "abc", "cmath", "collections", "copyreg", "dataclasses", "datetime", "decimal", "enum", "fractions"}
    | {"functools", "itertools", "json", "math", "nbtasks", "operator", "random", "re", "statistics", "string"}
    | {"time", "typing"}
)


def pieces_of(text: str) -> set[str]:
    return {piece.lstrip("0") or "0" for piece in _PIECE.findall(text.casefold())}


def words_in(text: str) -> set[str]:
    """Its words and quoted parts, any of which may be a path."""
    words = {word for word in _WORD.findall(text) if word != ".."}  # that one is prose
    words.update(single or double for single, double in _QUOTED.findall(text))
    return {_without_scheme(word) for word in words if len(word) < LONGEST_PATH}


def fixed_part(path: str) -> str:
    """As far as its first wildcard or placeholder."""
    return _PLACEHOLDER.split(path)[0]


class Mentions:
    def __init__(self, code: Survey, arguments: Survey) -> None:
        self.identifiers = code.identifiers | arguments.identifiers
        self.memoizes = code.memoizes or arguments.memoizes
        texts = code.texts | arguments.texts
        expanded = {text: _VARIABLE.findall(text) for text in texts if "$" in text and len(text) < LONGEST_PATH}
        self.variables = _variables_among(texts.union(*expanded.values()))
        texts.update(self.variables.values(), map(os.path.expandvars, expanded))
        self.reaches_native_code = not (
            (code.libraries | arguments.libraries) <= _INERT
            and self.identifiers.isdisjoint(("eval", "exec", "__import__"))
        )
        self.is_endless = sum(map(len, texts)) > MOST_TEXT
        self.paths = {text for text in texts if len(text) < LONGEST_PATH}  # each may be one, or a part of one
        self.pieces: set[str] = set()
        self._given: set[str] = set()  # the pieces of its arguments
        if self.is_endless:
            self.paths = set(filter(_OUTSIDE.match, self.paths))
            texts = code.texts if sum(map(len, code.texts)) < MOST_TEXT else set()
        else:
            self._given = pieces_of(" ".join([*arguments.texts, *arguments.numbers]))
            self.pieces = self._given | pieces_of(" ".join([*code.texts, *self.variables.values()]))
        self.paths.update(words_in("\n".join(texts)))
        self.paths = {_without_scheme(path) for path in self.paths if "\0" not in path and len(path) < LONGEST_PATH}
        self.components = {part for path in self.paths for part in re.split(r"[/\\]", path)}
        self._patterns = _compiled(path for path in self.paths if _is_pattern(path) and _has_folder(path))
        self._name_patterns = _compiled(path for path in self.paths if _is_pattern(path) and not _has_folder(path))

    def spells(self, name: str) -> bool:
        """Whether it has every piece of the name. A number in the code, as in "utf-8", is no piece by itself."""
        if self.is_endless:
            return True
        for part in name.split(os.sep):
            numbers = {piece for piece in pieces_of(part) if piece.isdigit()}
            is_written_out = part in self.components or os.path.splitext(part)[0] in self.components
            if not self.resembles(part) or not (is_written_out or numbers <= self._given):
                return False
        return True

    def resembles(self, name: str) -> bool:
        """Whether it has every piece but the numbers, which it may count up to."""
        unknown = pieces_of(name) - self.pieces
        return self.is_endless or all(piece.isdigit() for piece in unknown)

    def has_pattern_for(self, path: str, relative: str) -> bool:
        path = path.replace(os.sep, "/")
        if self._patterns.match(path):
            return True
        return bool(self._name_patterns.match(path)) and self.resembles(os.path.dirname(relative))

    def outside_paths(self, folder: str) -> set[str]:
        """The paths that need not be in the working folder, each as far as its first wildcard or placeholder."""
        starts = [folder]
        if not self.identifiers.isdisjoint(("home", "expanduser")):  # as in `Path.home() / "data"`
            starts.append(os.path.expanduser("~"))
        if "gettempdir" in self.identifiers:
            import tempfile  # it is slow to import, and few tasks mention it

            starts.append(tempfile.gettempdir())
        if not self.identifiers.isdisjoint(("parent", "parents", "dirname", "pardir")):
            absolute = sorted(filter(os.path.isabs, self.paths))[:MOST_STARTS]
            parents = {os.path.dirname(path) for path in (folder, *filter(os.path.exists, absolute))}
            starts += parents | {os.path.dirname(path) for path in parents}
        found = set()
        for path in self.paths:
            if not path.strip("/\\~.") and ".." not in path:
                continue  # a separator, to join or split by
            for fixed in {path, fixed_part(path)}:
                if _OUTSIDE.match(fixed):
                    found.add(os.path.join(folder, os.path.expanduser(fixed)))
                if fixed.strip("/\\."):
                    joined = (os.path.join(start, fixed.lstrip("/\\")) for start in starts[1:])
                    found.update(filter(os.path.exists, joined))
        return found


def _variables_among(names: set[str]) -> dict[str, str]:
    if len(names) > len(os.environ):
        return {name: value for name, value in os.environ.items() if name in names}
    return {name: os.environ[name] for name in names if name.isprintable() and name in os.environ}


def _without_scheme(path: str) -> str:
    scheme = _URL_OF_A_FILE.match(path)
    return path[scheme.end() :] if scheme else path


def _is_pattern(text: str) -> bool:
    """The star of `SELECT *` is none."""
    return ("*" in text or "?" in text or "[" in text) and ("/" in text or "." in text) and "\n" not in text


def _has_folder(pattern: str) -> bool:
    return "/" in pattern.replace(os.sep, "/").lstrip("./")


def _compiled(patterns: Iterable[str]) -> re.Pattern[str]:
    """Matches the paths that end in one of the patterns, whatever folder those start from."""
    endings = {re.sub(r"^([.~]*/)+", "", pattern.replace(os.sep, "/")).replace("**/", "*") for pattern in patterns}
    return re.compile("|".join(fnmatch.translate(f"*/{end}") for end in endings) or "(?!)")


class _Skim(Survey):
    """Its digests are not used, so it need not read large buffers."""

    def _digest(self, value: Any) -> bytes:
        if type(value) is bytes:
            self.texts.update(strings_in(value))
        return b"" if type(value) in (bytes, bytearray, pickle.PickleBuffer) else super()._digest(value)


def survey_of(values: Iterable[Any]) -> Survey:
    """As much as can be found, also where part of it cannot be fingerprinted."""
    survey = _Skim({})
    for part in values:
        with contextlib.suppress(CannotFingerprint):
            survey.digest(part)
    survey.digest_variables(skip_failures=True)
    return survey
