"""`%nbtasks disk` and `%nbtasks clean`."""

import argparse
from pathlib import Path
from typing import NoReturn

from IPython.core.error import UsageError

from nbtasks.app import App
from nbtasks.core import quantities
from nbtasks.core.settings import checked
from nbtasks.core.tables import Table
from nbtasks.engine import engine_of


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. Write: %nbtasks clean --older 7d [--dry-run]")


def disk(app: App) -> Table:
    from nbtasks.local.disk import usage, usage_table

    home = Path(engine_of(app).home)
    return usage_table(usage(home, engine_of(app).address), home)


def clean(app: App, *words: str) -> None:
    from nbtasks.local import disk

    parser = _Parser(add_help=False)
    parser.add_argument("--older", required=True)
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args(words)
    older = checked("--older", options.older, quantities.seconds, "Option")
    print(disk.clean(Path(engine_of(app).home), engine_of(app).address, older, options.dry_run))
