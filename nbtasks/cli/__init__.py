"""The `nbtasks` command."""

from typing import Any

import click

from nbtasks.cli import calling, controlling, serving
from nbtasks.cli.options import app_options
from nbtasks.exceptions import NbtasksError


class _Main(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NbtasksError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="nbtasks")
@app_options
def main() -> None:
    """Run workers, send tasks, and look after both. The secret comes from NBTASKS_SECRET or the app's settings."""


for _command in (
    *(serving.worker, serving.beat),
    *(controlling.status, controlling.inspect, controlling.control, controlling.purge),
    *(calling.call, calling.result, calling.runs),
):
    main.add_command(_command)
