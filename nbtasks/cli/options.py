"""What every subcommand shares: finding the app, and printing text or JSON."""

import functools
import importlib
import importlib.util
import json
import os
import sys
import traceback
from collections.abc import Callable
from datetime import date
from typing import Any, Final, TypeVar

import click

from nbtasks.app import App
from nbtasks.core import quantities
from nbtasks.core.settings import import_object
from nbtasks.exceptions import ConfigurationError, NbtasksError
from nbtasks.store.opening import home_of
from nbtasks.tasks.discovery import set_up_django

F = TypeVar("F", bound=Callable[..., Any])
USUAL_NAMES: Final = ("app", "celery")
USUAL_MODULES: Final = ("celery", "app", "tasks")


def _remember(ctx: click.Context, parameter: click.Parameter, value: Any) -> None:
    if value:
        ctx.meta[str(parameter.name)] = value


def app_options(command: F) -> F:
    """They may stand before the subcommand or after it."""
    shared = functools.partial(click.option, expose_value=False, callback=_remember)
    options = [
        shared("--app-name", metavar="NAME", help="With no -A: the name that the sender gave to App()."),
        shared("--backend", "--result-backend", metavar="URL", help="Where the state is kept, with an amqp:// broker."),
        shared("-b", "--broker", metavar="URL", help="redis://, rediss://, unix://, amqp://, amqps:// or sqlite:///."),
        shared("-A", "--app", metavar="MODULE", help="The app: a module, a package, or module:name."),
        click.option(
            "-q", "--quiet", "-C", "--no-color", "--skip-checks", is_flag=True, expose_value=False, hidden=True
        ),
        shared("--json", is_flag=True, help="Print JSON."),
    ]
    for option in options:
        command = option(command)
    return command


def names(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Reads an option that takes names with commas between them, and may be repeated."""
    return list(dict.fromkeys(name.strip() for value in values for name in value.split(",") if name.strip()))


class Duration(click.ParamType):  # type: ignore[type-arg]
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return quantities.seconds(value)
        except ValueError as error:
            self.fail(f"It must be {error}.", param, ctx)


def find_app(target: str) -> str:
    """The "module:name" of the app that `-A` means."""
    if ":" in target or not _is_module(target):
        found = import_object(target)
        if isinstance(found, App):
            return target
        raise ConfigurationError(f"{target} is a {type(found).__name__}, not an nbtasks App.")
    submodules = [f"{target}.{inner}" for inner in USUAL_MODULES]
    for name in [target, *submodules]:
        if _is_module(name):
            contents = vars(importlib.import_module(name))
            for attribute in (*USUAL_NAMES, *contents):
                if issubclass(type(contents.get(attribute)), App):  # `isinstance` would wake a lazy object
                    return f"{name}:{attribute}"
    raise ConfigurationError(f"There is no nbtasks App in {target}. Name it, as in -A {target}.module:app.")


def _is_module(name: str) -> bool:
    parent = name.rpartition(".")[0]
    if parent and not hasattr(importlib.import_module(parent), "__path__"):
        return False
    return importlib.util.find_spec(name) is not None


def load_app(with_tasks: bool = False) -> tuple[App, str | None]:
    """The app that the options name, and its "module:name" if it comes from a module."""
    given = click.get_current_context().meta
    sys.path.insert(0, os.getcwd())
    for option, variable in (("broker", "NBTASKS_BROKER_URL"), ("backend", "NBTASKS_RESULT_BACKEND")):
        if option in given:  # so that it wins over Celery's variables, in executors too
            os.environ[variable] = given[option]
    try:
        set_up_django()
        app: App
        if "app" in given:
            home = find_app(given["app"].removesuffix(".py").replace("/", "."))
            app = import_object(home)
        else:
            home = None
            app = App(given.get("app_name"))
        set_up_django()  # the app's module may be what names the settings
        app.set_current()
        if "broker" in given:
            app.conf.broker_url = given["broker"]
        if "backend" in given:
            app.conf.result_backend = given["backend"]
        if not (home or app.main or app.conf.broker_url):
            app.main = _app_of_this_folder(app)
        if with_tasks:
            app.finalize()
    except NbtasksError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        first = next((at for at, frame in enumerate(frames) if frame.name == "<module>"), len(frames))
        lines = [*traceback.format_list(frames[first:]), *traceback.format_exception_only(error)]
        raise click.ClickException(f"The app could not be loaded:\n{''.join(lines).rstrip()}") from None
    return app, home


def _app_of_this_folder(app: App) -> str | None:
    """With nothing named: the app, such as a notebook's, that has the command's id, or else that sent last."""
    from nbtasks.runs import other_stores  # it imports SQLite, which a worker on Redis has no use for

    context, folder = click.get_current_context(), os.getcwd()
    home = home_of(app.conf, folder)
    id = context.params.get("id")
    apps = other_stores.apps_of_folder(home, folder, id) if id else []
    apps = apps or other_stores.apps_of_folder(home, folder)
    if len(apps) > 1 and not id:
        click.echo(
            f"This is the app {apps[0]}. With --app-name, this folder also has: {', '.join(apps[1:])}.", err=True
        )
    return apps[0] if apps else None


def brokered_app(with_tasks: bool = False) -> tuple[App, str | None]:
    app, home = load_app(with_tasks)
    if not app.conf.broker_url:
        raise ConfigurationError(
            "This command needs a broker. Give --broker URL, set NBTASKS_BROKER_URL, or name an app that has one "
            "with -A. For one machine, sqlite:///jobs will do. An app with no broker starts its own workers."
        )
    return app, home


def emit(data: Any, text: Any) -> None:
    """Print `data` with --json, and otherwise `text`."""
    as_json = click.get_current_context().meta.get("json")
    click.echo(json.dumps(data, default=_plain) if as_json else text)


def _plain(value: Any) -> Any:
    return value.isoformat() if isinstance(value, date) else repr(value)
