"""This user's stores on the disk: listing them, and freeing the room of their old runs."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Final

from nbtasks.core.reprs import format_size
from nbtasks.core.run_context import read_context
from nbtasks.core.tables import Table, printable
from nbtasks.exceptions import StoreError
from nbtasks.store.opening import Address
from nbtasks.store.sqlite import cleaning
from nbtasks.store.sqlite.files import DATABASE

# Nothing else is touched, as `home` may be a folder that has the user's own files too.
STORE_NAME: Final = re.compile(r"[\w-]*-[0-9a-f]{12}", re.ASCII)
HALF_REMOVED: Final = re.compile(rf"{STORE_NAME.pattern}\.[0-9a-f]{{6}}{re.escape(cleaning.REMOVED)}", re.ASCII)


@dataclass(frozen=True)
class StoreUsage:
    store: str  # its own folder
    size: int
    project: str | None = None  # the folder that its newest run was sent from
    runs: int | None = None
    kept: int | None = None
    unfinished: int | None = None
    last_used: datetime | None = None
    in_use: bool | None = None
    problem: str | None = None  # why it cannot be read


@dataclass
class Cleaned:
    """What `clean` deleted or, in a dry run, would delete."""

    dry_run: bool
    runs: int = 0
    stores: int = 0
    freed: int = 0  # bytes; in a dry run, only those of whole stores
    kept: int = 0  # this and `unfinished` count runs that were spared
    unfinished: int = 0
    skipped: Sequence[str] = ()  # each says which store, and why

    def __str__(self) -> str:
        what = f"{_counted(self.runs, 'run')} and {_counted(self.stores, 'unused store')}"
        first = f"Deleted {what}, which freed {format_size(self.freed)}."
        if self.dry_run:
            first = f"Would delete {what}."
        if self.kept or self.unfinished:
            first += f" Spared: {self.kept:,} kept or named, {self.unfinished:,} unfinished."
        return "\n".join([first, *map(printable, self.skipped)])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _folders_in(home: Path, name: re.Pattern[str]) -> list[Path]:
    if not home.is_dir():
        return []
    return sorted(path for path in home.iterdir() if name.fullmatch(path.name) and not path.is_symlink())


def _stores(home: Path, own: Address) -> list[Path]:
    """Those in `home`, and the app's own if a sqlite:/// URL puts it elsewhere."""
    folders = _folders_in(home, STORE_NAME)
    if own.folder and Path(own.folder) not in folders:
        folders.append(Path(own.folder))
    return list(filter(cleaning.is_store, folders))


def _size(store: Path) -> int:
    size = 0
    for file in [*store.glob(f"{DATABASE}*"), *store.glob("blobs/*")]:
        with contextlib.suppress(FileNotFoundError):
            size += file.stat().st_size
    return size


def usage(home: Path, own: Address) -> list[StoreUsage]:
    """Largest first."""
    return sorted(map(_usage, _stores(home, own)), key=lambda store: -store.size)


def _usage(store: Path) -> StoreUsage:
    try:
        found = cleaning.look(store)
    except StoreError as error:
        return StoreUsage(str(store), _size(store), problem=str(error))
    context = read_context(found.context)
    return StoreUsage(
        store=str(store),
        size=_size(store),
        project=context.folder or (context.notebook and os.path.dirname(context.notebook)),
        runs=found.runs,
        kept=found.kept,
        unfinished=found.unfinished,
        last_used=datetime.fromtimestamp(int(found.last_used)).astimezone(),
        in_use=found.is_in_use,
    )


def usage_table(stores: Sequence[StoreUsage], home: Path) -> Table:
    rows: list[list[object]] = []
    for it in stores:
        name = Path(it.store).name if Path(it.store).parent == home else it.store
        project = it.project
        if project and not os.path.isdir(project):
            project += " (gone)"
        when = it.last_used and f"{it.last_used:%Y-%m-%d %H:%M}"
        if it.in_use:
            when = "in use"
        rows.append([name, project, format_size(it.size), it.runs, it.kept, it.unfinished, it.problem or when])
    title = f"{format_size(sum(store.size for store in stores))} in {_counted(len(stores), 'store')}, under {home}"
    return Table(title, ["store", "project", "size", "runs", "kept", "unfinished", "last used"], rows)


def clean(home: Path, own: Address, older: float, dry_run: bool = False) -> Cleaned:
    """Delete the runs that ended over `older` seconds ago and are not kept, and unused stores that have no others."""
    before, cleaned = time.time() - older, Cleaned(dry_run)
    for store in _stores(home, own):
        # A folder that a URL names is the user's, and may have other files in it.
        may_remove = store.parent == home and bool(STORE_NAME.fullmatch(store.name))
        try:
            _clean(store, before, may_remove, cleaned)
        except StoreError as error:
            cleaned.skipped = [*cleaned.skipped, f"Skipped {store}: {error}"]
    if not dry_run:
        for folder in _folders_in(home, HALF_REMOVED):
            shutil.rmtree(folder, ignore_errors=True)
    return cleaned


def _clean(store: Path, before: float, may_remove: bool, cleaned: Cleaned) -> None:
    size, found = _size(store), cleaning.look(store, before)
    cleaned.kept += found.kept
    cleaned.unfinished += found.unfinished
    is_unused = may_remove and cleaning.is_removable(found, before)
    if is_unused and (cleaned.dry_run or cleaning.remove_if_unused(store, before)):
        cleaned.runs += found.runs
        cleaned.stores += 1
        cleaned.freed += size
    elif found.old and not found.is_current_format:
        raise StoreError("It has an earlier format, and deleting runs would lock the nbtasks that wrote it out.")
    elif cleaned.dry_run:
        cleaned.runs += found.old
    elif found.old:
        with contextlib.closing(cleaning.Cleaner(store)) as cleaner:
            cleaned.runs += cleaner.delete_old_runs(before)
            cleaner.shrink()
        cleaned.freed += max(size - _size(store), 0)
