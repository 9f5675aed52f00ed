"""The subcommands that keep the disk in hand."""

import dataclasses
from pathlib import Path

import click

from nbtasks.cli.options import Duration, app_options, emit, load_app
from nbtasks.engine import engine_of


@click.command()
@app_options
def disk() -> None:
    """List this user's stores, with their projects' folders and their sizes."""
    from nbtasks.local.disk import usage, usage_table

    app, _ = load_app()
    home = Path(engine_of(app).home)
    stores = usage(home, engine_of(app).address)
    emit([dataclasses.asdict(store) for store in stores], usage_table(stores, home))


@click.command()
@click.option("--older", type=Duration(), required=True, help="Only runs that ended this long ago: 12h, 7d.")
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@app_options
def clean(older: float, dry_run: bool) -> None:
    """Delete old runs from all of this user's stores. Kept, named and unfinished runs stay."""
    from nbtasks.local import disk

    app, _ = load_app()
    cleaned = disk.clean(Path(engine_of(app).home), engine_of(app).address, older, dry_run)
    emit(dataclasses.asdict(cleaned), cleaned)
