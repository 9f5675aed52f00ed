"""The `nbtasks` command.

serving.py      worker, beat
celery_flags.py the options that those two have in Celery, and not here
calling.py      call, result, runs, resume, keep
cleaning.py     disk, clean
controlling.py  status, inspect, control, purge
options.py      what they share: finding the app, and printing text or JSON
"""

from typing import Any

import click

from nbtasks.cli import calling, cleaning, controlling, serving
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


main.add_command(serving.worker)
main.add_command(serving.beat)
main.add_command(controlling.status)
main.add_command(controlling.inspect)
main.add_command(controlling.control)
main.add_command(controlling.purge)
main.add_command(calling.call)
main.add_command(calling.result)
main.add_command(calling.runs)
main.add_command(calling.resume)
main.add_command(calling.keep)
main.add_command(cleaning.disk)
main.add_command(cleaning.clean)
