"""A step's failure as stored data, and as an exception again, with frames that a debugger can open.

The record is JSON that any reader can show. Where pickles are allowed, the exceptions themselves and the
frames' variables follow it, each on its own, so that one that fails to load spoils nothing else.
Credentials are taken out of all of it.
"""

import contextlib
import inspect
import itertools
import linecache
import os
import sys
import traceback
from types import CodeType, FrameType, TracebackType
from typing import Any, Final, NamedTuple

from nbtasks.codec import json_values, sources
from nbtasks.codec.frames import traceback_entry
from nbtasks.codec.plain_errors import LONGEST_TEXT, error_record, plain_error
from nbtasks.codec.values import (
    ERROR,
    INLINE_SIZE,
    SHARED_SIZE,
    Codec,
    Packer,
    join_parts,
    split_parts,
)
from nbtasks.codec.variables import StoredVariables, VariableWriter, global_data
from nbtasks.core.credentials import masked, starred
from nbtasks.exceptions import DecodeError, RemoteError

LARGEST_EXCEPTION: Final = 16 << 20
MOST_FRAMES: Final = 100  # the outermost half and the innermost half
MOST_CAUSES: Final = 10
FOR_LIBRARIES: Final = 256 << 10  # bytes of variables in libraries' frames, beside those that the user's hold too
_LIBRARY: Final = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OWN_FAULTS: Final = Exception, SystemExit  # what an exception's own methods may raise


def _user_frames(error: BaseException) -> list[TracebackType]:
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        filename = entry.tb_frame.f_code.co_filename
        if not filename.startswith(_LIBRARY) and (entries or f"{os.sep}asyncio{os.sep}" not in filename):
            entries.append(entry)
        entry = entry.tb_next
    half = MOST_FRAMES // 2
    return entries if len(entries) <= MOST_FRAMES else entries[:half] + entries[-half:]


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while len(chain) < MOST_CAUSES:
        last = chain[-1]
        earlier = last.__cause__ if last.__suppress_context__ else last.__context__
        if earlier is None or any(earlier is seen for seen in chain):
            break
        chain.append(earlier)
    return chain


def _notes(error: BaseException) -> list[str]:
    with contextlib.suppress(*_OWN_FAULTS):
        return [masked(str(note))[:LONGEST_TEXT] for note in getattr(error, "__notes__", ())]
    return []


def _position(entry: TracebackType) -> list[int]:
    positions = itertools.islice(entry.tb_frame.f_code.co_positions(), max(entry.tb_lasti, 0) // 2, None)
    line, last, column, end = next(positions, (None,) * 4)
    if line is None or line != entry.tb_lineno or last is None or column is None or end is None:
        return [entry.tb_lineno or 1, entry.tb_lineno or 1, -1, -1]
    return [line, last, column, end]


def _parameters(code: CodeType) -> tuple[str, ...]:
    starred_ones = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred_ones]


class Room(NamedTuple):
    """How many bytes of variables a failure may keep."""

    total: int
    extras: int  # of those, for anything but the locals of the user's own frames


class _Frame(NamedTuple):
    live: FrameType
    record: dict[str, Any]


class _Writer:
    def __init__(self, packer: Packer, as_json: bool) -> None:
        self.packer = packer
        self.as_json = as_json
        self.parts: list[bytes] = []
        self.frames: list[_Frame] = []  # the error's, innermost first, and then those of its causes

    def pickled(self, value: Any) -> int | None:
        """Its place among the parts, unless it does not pickle or does not fit."""
        if self.as_json:
            return None
        try:
            data, _ = self.packer.pickled(value, LARGEST_EXCEPTION)
        except _OWN_FAULTS:
            return None
        self.parts.append(self.packer.inline_or_kept(starred(data), value, SHARED_SIZE))
        return len(self.parts) - 1

    def exception(self, error: BaseException) -> dict[str, Any]:
        try:
            args = masked(json_values.dumps(error.args).decode())
        except Exception:
            args = ""
        frames = [self.frame(entry) for entry in reversed(_user_frames(error))]  # innermost first
        return {
            **error_record(error),
            "args": args if len(args) < LONGEST_TEXT else "",
            "notes": _notes(error),
            "caused": error.__cause__ is not None,
            "frames": frames[::-1],
            "pickle": self.pickled(error),
            "class": self.pickled(type(error)),
        }

    def frame(self, entry: TracebackType) -> dict[str, Any]:
        frame, position = entry.tb_frame, _position(entry)
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        first, lines = code.co_firstlineno, sources.lines_of(code) if sources.is_users(module) else []
        if not lines:
            first, lines = position[0], [linecache.getline(code.co_filename, position[0]) or "\n"]
        record = {
            "file": code.co_filename,
            "name": code.co_name,
            "module": module,
            "position": position,
            "first": first,
            "lines": list(map(masked, lines)),
            "locals": {},
        }
        if code.co_name != "<module>":
            self.frames.append(_Frame(frame, record))
        return record

    def add_variables(self, room: Room) -> int:
        """The user's locals get the room first, then their globals, then libraries. Returns how much they took."""
        writer = VariableWriter(self.packer, self.parts, 0 if self.as_json else room.total)
        users = [frame for frame in self.frames if sources.is_users(frame.record["module"])]
        libraries = [frame for frame in self.frames if not sources.is_users(frame.record["module"])]
        for live, record in users:
            record.update(locals=writer.write(live.f_locals), parameters=_parameters(live.f_code))
        writer.leave_room_for(room.extras)
        written: dict[tuple[Any, ...], StoredVariables] = {}  # most frames have the same globals
        for live, record in users:
            data = global_data(live)
            key = id(live.f_globals), *data
            if key not in written:
                written[key] = writer.write(data)
            record["globals"] = written[key]
        writer.leave_room_for(FOR_LIBRARIES)
        for live, record in libraries:
            record.update(locals=writer.write(live.f_locals), parameters=_parameters(live.f_code))
        return writer.size


def pack_error(error: BaseException, packer: Packer, as_json: bool, room: Room | None) -> tuple[bytes, int]:
    """The stored error, and how much of `room` its variables took. With None for that, it has no variables."""
    writer = _Writer(packer, as_json)
    record = [writer.exception(cause) for cause in _causes(error)]
    size = writer.add_variables(room) if room else 0
    data = join_parts(record, writer.parts)
    if len(data) >= INLINE_SIZE:
        data = b"r" + packer.keep(data).encode()
    return packer.codec.encrypt(ERROR, data), size


class StoredError:
    """A failure as it was read. Nothing is unpickled until `exception()` is called."""

    def __init__(self, data: bytes, codec: Codec) -> None:
        self._codec = codec
        try:
            data, self._trusted = codec.verify(ERROR, data)
            self._chain, self._parts = split_parts(codec.whole(data))
            for record in self._chain:  # a worker on another machine does not know this process's credentials
                record.update(message=masked(record["message"]), args=masked(record["args"]))
                record["notes"] = list(map(masked, record["notes"]))
            self.summary = _summary(self._chain[0])
        except (DecodeError, ValueError, LookupError, TypeError) as error:
            cause = error if isinstance(error, DecodeError) else DecodeError("The step's stored error is damaged.")
            self._trusted = False
            self._chain, self._parts = split_parts(plain_error(cause))
            self.summary = _summary(self._chain[0])

    @property
    def text(self) -> str:
        """The traceback, as Python prints it."""
        blocks = []
        for index, record in reversed(list(enumerate(self._chain))):
            frames = [
                (frame["file"], line, frame["name"], "".join(frame["lines"][line - frame["first"] :][:1]).strip())
                for frame in record["frames"]
                for line in frame["position"][:1]
            ]
            blocks += ["Traceback (most recent call last):\n", *traceback.format_list(frames)] if frames else []
            blocks += [f"{line}\n" for line in (_summary(record), *record["notes"])]
            if index:
                blocks.append(
                    "\nThat led to:\n\n" if self._chain[index - 1]["caused"] else "\nWhile handling that:\n\n"
                )
        return "".join(blocks)

    def exception(self) -> BaseException:
        """A new exception object each time, with its causes and tracebacks."""
        errors = [self._rebuild(record) for record in self._chain]
        for record, error, earlier in zip(self._chain, errors, errors[1:], strict=False):
            BaseException.__setattr__(error, "__cause__" if record["caused"] else "__context__", earlier)
        return errors[0]

    def _load(self, part: int | None, otherwise: Any) -> Any:
        with contextlib.suppress(*_OWN_FAULTS):
            if part is not None:
                return self._codec.load_verified(starred(self._codec.whole(self._parts[part])), self._trusted)
        return otherwise

    def _rebuild(self, record: dict[str, Any]) -> BaseException:
        error: BaseException = self._load(record["pickle"], None)
        if not isinstance(error, Exception):  # a task's SystemExit must not end its reader
            error = _like(record, self._load(record["class"], None) or _loaded_class(record))
        if record["notes"] or hasattr(error, "__notes__"):
            error.__dict__["__notes__"] = list(record["notes"])
        entry = None
        for frame in reversed(record["frames"]):
            entry = traceback_entry(frame, self._load, entry)
        return error.with_traceback(entry)


def _summary(record: dict[str, Any]) -> str:
    name = record["type"].rpartition(".")[2]
    return f"{name}: {record['message']}" if record["message"] else str(name)


def _loaded_class(record: dict[str, Any]) -> Any:
    """A name from the store is looked up among what is loaded, and never imported."""
    found: Any = sys.modules.get(record["module"])
    for name in record["type"].split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def _like(record: dict[str, Any], cls: Any) -> BaseException:
    """An exception of the original class that says the same, made without running the class's own code."""
    if isinstance(cls, type) and issubclass(cls, Exception):
        builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        for args in (record["args"], None):
            with contextlib.suppress(*_OWN_FAULTS):
                values = [record["message"]] if args is None else json_values.loads(args.encode())
                error: Exception = builtin.__new__(cls, *values)
                builtin.__init__(error, *values)
                if str(error) == record["message"] or args is None:
                    return error
    return RemoteError(f"{record['module']}.{_summary(record)}")
