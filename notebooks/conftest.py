"""How nbval checks the tutorials: by their text. Drawings and views differ from run to run in their markup."""

import os
import tempfile

_home = tempfile.TemporaryDirectory(prefix="nbtasks-tutorials-")


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "image/svg+xml")
        os.environ["NBTASKS_HOME"] = _home.name
