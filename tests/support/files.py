"""Changing files, for tests of the cache and of resume."""

import os
import tempfile
import time
from pathlib import Path

from nbtasks.tasks.files.stamps import TICK
from tests.support import eventually


def put(path, number):
    """Write a table of one number, as text or as Parquet. Numbers of one length give files of one size."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        import pandas as pd

        pd.DataFrame({"n": [number]}).to_parquet(path)
    else:
        path.write_text(str(number))


def next_tick():
    """Wait until files get later times than any step that has ended. They are stamped by a coarser clock."""
    now = time.time()
    with tempfile.TemporaryFile(buffering=0) as probe:
        eventually(lambda: probe.write(b".") and os.fstat(probe.fileno()).st_mtime > now + TICK)
