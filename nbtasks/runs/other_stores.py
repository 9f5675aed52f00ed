"""Finding runs among this user's embedded stores, of which there is one for each app name and working folder."""

import contextlib
import os
import shlex
from pathlib import Path
from urllib.parse import quote

from nbtasks.core.run_context import RunContext, read_context
from nbtasks.store.opening import store_name
from nbtasks.store.sqlite import peeking


def hint_for_id(home: str, id: str) -> str:
    """Which store has an id, and how to open it. Empty if none has."""
    for store in _stores(home):
        run = peeking.run_with_id(str(store), id)
        if run:
            folder = _folder(read_context(run.context))
            origin = f" from the folder {folder}" if folder else ""
            return f"It was sent by the app {_app_of(store)!r}{origin}, which has its own store. {_how_to_open(store)}"
    return ""


def hint_for_folder(home: str, app: str | None, folder: str) -> str:
    """Where an app's runs are, or any app's, if the folder was renamed or moved after they were sent. Else empty."""
    stores = _stores(home)
    if app:
        stores = [store for store in stores if _app_of(store) == _app_of(Path(store_name(app, folder)))]
    runs = {store: peeking.newest_run(str(store)) for store in stores}
    newest_first = sorted(((run.created, store, run) for store, run in runs.items() if run), reverse=True)
    for _, store, run in newest_first:
        context = read_context(run.context)
        if _has_become(context, Path(folder)):
            return (
                f"Runs that were sent from {_folder(context)}, which is gone, are in its store. {_how_to_open(store)}"
            )
    return ""


def apps_of_folder(home: str, folder: str, id: str | None = None) -> list[str]:
    """The names of the apps that have runs from this folder, or that have this id. The last to send comes first."""
    sent = {}
    for store in _stores(home):
        if store.name == store_name(_app_of(store), folder):
            run = peeking.run_with_id(str(store), id) if id else peeking.newest_run(str(store))
            if run:
                sent[_app_of(store)] = run.created
    return sorted(sent, key=sent.__getitem__, reverse=True)


def _stores(home: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(database.parent for database in Path(home).glob("*/store.db"))
    return []


def _app_of(store: Path) -> str:
    return store.name.rpartition("-")[0]


def _folder(context: RunContext) -> str:
    """Format 1 noted only the notebook."""
    return context.folder or os.path.dirname(context.notebook or "")


def _has_become(context: RunContext, folder: Path) -> bool:
    """Whether the run's folder is gone, and this one has its notebook, its name or its parent."""
    before = Path(_folder(context))
    if os.path.exists(before):
        return False
    if context.notebook:
        return os.path.exists(folder / os.path.basename(context.notebook))
    return before.name == folder.name or before.parent == folder.parent


def _how_to_open(store: Path) -> str:
    url = shlex.quote(f"sqlite:///{quote(store.as_posix(), safe='/: ', errors='surrogateescape')}")
    return f"To read from it, run `%nbtasks connect {url}` in a notebook, or `nbtasks --broker {url} runs`."
