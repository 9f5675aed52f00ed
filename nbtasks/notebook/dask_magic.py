"""`%nbtasks connect client`, and its part of `%nbtasks disconnect`. Dask is imported only by those who use it."""

import sys

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from nbtasks.app import App
from nbtasks.exceptions import suggestion


def connect(app: App, name: str) -> None:
    variables = InteractiveShell.instance().user_ns
    if name not in variables:
        raise UsageError(
            f"There is no variable {name!r}.{suggestion(name, variables)} `%nbtasks connect` takes the name of a Dask "
            "Client, or a broker's URL, such as redis://host."
        )
    if isinstance(variables[name], str):
        raise UsageError(f"{name} is a string, not a Dask Client. For a broker's URL, write: %nbtasks connect ${name}")
    if "distributed" not in sys.modules:
        raise UsageError(f"{name} is a {type(variables[name]).__name__}, not a Dask Client.")
    from nbtasks.integrations.dask import DaskWorkers

    print(DaskWorkers(app, variables[name]))


def disconnect(app: App) -> bool:
    """Says whether the app's steps went to a cluster."""
    if "nbtasks.integrations.dask" not in sys.modules:
        return False
    from nbtasks.integrations.dask import workers

    said = workers.disconnect(app)
    if said:
        print(said)
    return bool(said)
