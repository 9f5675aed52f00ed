"""What SQLite's and the system's errors mean. Only one that waiting can cure is a `StoreUnavailableError`."""

import errno
from pathlib import Path
from typing import Final

import apsw

from nbtasks.exceptions import LimitExceededError, StoreError, StoreUnavailableError

TRANSIENT_ERRORS: Final = (
    apsw.FullError,
    apsw.IOError,
    apsw.NoMemError,
    apsw.ProtocolError,  # it kept losing a race for the log's locks
    apsw.SchemaChangeError,
)
TRANSIENT_ERRNOS: Final = frozenset(
    {
        errno.ENOSPC, errno.EDQUOT, errno.EFBIG,  # no room, or none under a quota
        errno.ENOMEM, errno.ENOBUFS, errno.EMFILE, errno.ENFILE, errno.ENOLCK, errno.EADDRINUSE,
        errno.EAGAIN, errno.EBUSY, errno.EINTR,
        errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH,
        errno.ENOENT,  # the store was deleted during this call, and the next one makes it again
    }
)  # fmt: skip
OTHER_FOLDER: Final = "name another folder, with NBTASKS_HOME or in the sqlite:/// URL"


def locked_error() -> StoreUnavailableError:
    return StoreUnavailableError(
        "The SQLite store cannot be used for now: another process keeps it locked. If one is suspended (Ctrl-Z, "
        "a debugger), continue it or end it."
    )


def explain(error: apsw.Error | OSError, folder: Path, system_errno: int = 0) -> Exception:
    """`system_errno` is the connection's, which alone tells why SQLite could not open a file."""
    if isinstance(error, apsw.BusyError | apsw.LockedError):
        return locked_error()
    if _is_transient(error, system_errno):
        return StoreUnavailableError(f"The SQLite store cannot be used for now: {error}.")
    if isinstance(error, apsw.TooBigError):
        return LimitExceededError("A value is too large for a row of the SQLite store. Keep it in a file.")
    if isinstance(error, apsw.CorruptError | apsw.NotADBError):
        fix = "It is damaged: move its folder away, and a fresh store is made."
    elif isinstance(error, apsw.ReadOnlyError | apsw.PermissionsError | apsw.CantOpenError | OSError):
        fix = f"Make the folder and its files writable by this user, or {OTHER_FOLDER}."
    else:
        fix = "If another program has changed it, move its folder away. If not, report this as a bug in nbtasks."
    return StoreError(f"The SQLite store in {folder} cannot be used: {error}. {fix}")


def _is_transient(error: apsw.Error | OSError, system_errno: int) -> bool:
    if isinstance(error, OSError):
        return error.errno in TRANSIENT_ERRNOS
    if isinstance(error, apsw.CantOpenError):
        return system_errno in TRANSIENT_ERRNOS
    return isinstance(error, TRANSIENT_ERRORS)
