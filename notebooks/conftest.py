"""How nbval checks the tutorials: by their text. Drawings and views differ from run to run in their markup."""

import os
import shutil
import tempfile

import pytest

_home = tempfile.TemporaryDirectory(prefix="nbtasks-tutorials-")


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "image/svg+xml")
        os.environ["NBTASKS_HOME"] = _home.name


def pytest_runtest_setup(item):
    if "many-machines" in item.path.name and not shutil.which("redis-server") and not os.environ.get("CI"):
        pytest.skip("redis-server is not installed")
