"""A fingerprint that also notes what it meets: the strings that may name files, and the libraries."""

import datetime
import functools
import importlib
import importlib.util
import re
import sys
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, Final

from nbtasks.codec.bytecode import names_in
from nbtasks.codec.fingerprint import CannotFingerprint, Fingerprinter
from nbtasks.codec.pickling import CACHED_FUNCTION, PYTHON
from nbtasks.codec.shared import writable_map_behind

MOST_NUMBERS: Final = 10_000
MOST_BYTES: Final = 256 << 10  # of a `bytes` that is searched for strings

_RUN_OF_TEXT: Final = re.compile(r"[\w ./\\:*?=~+@-]{3,}")
_LETTERS: Final = re.compile(r"[A-Za-z]{3}")


class Survey(Fingerprinter):
    """Libraries' versions are not in its digests: `library_versions` gives those of each of `libraries`."""

    def __init__(self, variables: dict[str, list[Any]] | None = None) -> None:
        super().__init__(variables)
        self.texts: set[str] = set()
        self.numbers: set[str] = set()  # and dates, as they would be written into a file's name
        self.identifiers: set[str] = set()  # the globals and attributes that users' code names
        self.libraries: set[str] = set()
        self.memoizes = False  # whether it has met a function under `functools.cache`
        self.mapped: set[str] = set()  # the files that its arrays write to
        self.functions: list[types.FunctionType] = []  # the users' own

    def digest_variables(self, skip_failures: bool = False) -> dict[str, bytes]:
        """Of the data that the code so far reads, by name. That data may hold more code, which reads more."""
        digests: dict[str, bytes] = {}
        while self.variables:
            name = next(iter(self.variables))
            for value in self.variables.pop(name):
                try:
                    digests[name] = digests.get(name, b"") + self.digest(value)
                except CannotFingerprint:
                    if not skip_failures:
                        raise CannotFingerprint(f"the global {name}") from None
        return digests

    def _digest(self, value: Any) -> bytes:
        kind = type(value)
        if issubclass(kind, str):
            self.texts.add(str.__str__(value))
        elif issubclass(kind, PurePath):
            self._library("pathlib")
        elif kind is bytes:
            self.texts.update(strings_in(value))
        elif kind is CACHED_FUNCTION:
            self.memoizes = True
        elif len(self.numbers) < MOST_NUMBERS:
            self._note_number(value)
        return super()._digest(value)

    def _note_number(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, datetime.date):
            self.numbers.update([str(value), str(value)[:10].replace("-", "")])
        elif kind is float or (kind is int and value.bit_length() <= 64) or kind.__name__ in ("int64", "int32"):
            self.numbers.add(str(value))

    def _object(self, value: Any) -> Any:
        self.texts.update(text for text in _packed_strings(value) if text)
        if type(value) is types.BuiltinFunctionType:
            self._library(value.__module__ or "builtins")
        if type(value).__name__ in ("ndarray", "memmap"):
            mapped = writable_map_behind(value)
            if mapped is not None and mapped.filename:  # where it writes counts too
                self.mapped.add(str(mapped.filename))
                start = mapped.offset + value.ctypes.data - mapped.ctypes.data
                return [str(mapped.filename), start, value.strides, *super()._object(value)]
        return super()._object(value)

    # Identifiers are digested as bytearrays, or a variable called `data` would be taken for the folder.

    def _code(self, code: types.CodeType) -> Any:
        self.identifiers.update(code.co_names)
        names = repr((code.co_names, code.co_varnames, code.co_freevars)).encode()
        opaque = map(bytearray, (code.co_code, names, code.co_exceptiontable))
        return *opaque, code.co_consts, code.co_argcount, code.co_kwonlyargcount

    def _data(self, name: str, value: Any) -> Iterator[Any]:
        _, *rest = super()._data(name, value)
        yield bytearray(name.encode())
        yield from rest

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        self.functions.append(function)
        yield from super()._function(function)
        for name in names_in(function.__code__, "IMPORT_NAME"):
            yield self._imported(name, function)

    def _imported(self, name: str, function: types.FunctionType) -> Any:
        """A module that a function imports when it runs."""
        top = name.partition(".")[0]
        spec = importlib.util.find_spec(top) if top else None
        if spec is None:
            raise CannotFingerprint  # a relative import, or a module that may appear later
        place = str(spec.origin or spec.submodule_search_locations)
        if top in sys.stdlib_module_names or top == "nbtasks" or "site-packages" in place or "dist-packages" in place:
            return self._library(top)
        module = importlib.import_module(name)
        if hasattr(module, "__path__"):
            for inner in names_in(function.__code__, "IMPORT_FROM"):
                if not hasattr(module, inner) and importlib.util.find_spec(f"{name}.{inner}"):
                    importlib.import_module(f"{name}.{inner}")
        return sys.modules[top]

    def _library(self, module: str | None) -> None:
        self.libraries.add(str(module).partition(".")[0])


def strings_in(data: bytes) -> set[str]:
    """A native object, such as a lazy query, pickles its paths inside bytes. Each may follow a byte for its length."""
    if len(data) > MOST_BYTES:
        return set()
    text = data.decode(errors="replace")
    if text.isascii() and text.isprintable():
        return {text}
    runs = set(filter(_LETTERS.search, _RUN_OF_TEXT.findall(text)))
    runs |= {run[1:] for run in runs if "/" in run[1:]}
    return {run for run in runs if len(run) > 4 or run[0] != "/"}  # Arrow repeats a string's first four bytes


def _packed_strings(value: Any) -> list[str]:
    """Those of an array or a table that holds them as bytes."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    strings: list[str] = []
    if library == "numpy" and kind.__name__ == "ndarray" and value.dtype.kind == "U":
        strings = value.ravel().tolist()
    elif library == "pyarrow" and kind.__name__ in ("StringArray", "LargeStringArray"):
        strings = value.to_pylist()
    elif library == "polars" and kind.__name__ == "Series" and str(value.dtype) == "String":
        strings = value.to_list()
    elif library == "polars" and kind.__name__ == "DataFrame":
        strings = [text for column in value.get_columns() for text in _packed_strings(column)]
    return strings


@functools.cache
def _distributions() -> Any:
    from importlib import metadata

    return metadata.packages_distributions()


@functools.cache
def library_versions(package: str) -> str:
    """The versions of a library and of everything that it requires."""
    if package in sys.stdlib_module_names or package == "nbtasks":
        return PYTHON
    from importlib import metadata

    found: dict[str, str] = {}
    names = list(_distributions().get(package, ()))
    while names:
        name = names.pop().lower()
        if name not in found:
            try:
                distribution = metadata.distribution(name)
            except metadata.PackageNotFoundError:
                continue
            found[name] = distribution.version
            names += [re.split(r"[^\w.-]", line)[0] for line in distribution.requires or () if "extra ==" not in line]
    return repr(sorted(found.items()))
