"""Writes a helper module of 500 lines, of the kind that grows beside a notebook."""

import importlib
import os
import sys
from pathlib import Path

HEAD = """
import dataclasses, logging, re
import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

logger = logging.getLogger(__name__)
STEP = 1
COLUMNS = [f"column {n}" for n in range(20)]
LIMITS = {name: 1.5 for name in COLUMNS}
NUMBER = re.compile(r"[0-9]+")

def inc(x):
    return x + STEP
"""
CLASS = """
@dataclasses.dataclass
class Model{n}:
    depth: int = {n}

    def fit(self, frame):
        return StandardScaler().fit(frame[COLUMNS])
"""
FUNCTION = """
def feature{n}(frame, scale=1.0):
    column = frame[COLUMNS[{n} % 20]]
    if column.isna().any():
        logger.info("filling")
        column = column.fillna(0)
    clipped = np.clip(column, 0, LIMITS[column.name])
    return pd.Series(clipped * scale * STEP)
"""


def imported():
    source = HEAD + "".join(CLASS.format(n=n) for n in range(5)) + "".join(FUNCTION.format(n=n) for n in range(57))
    assert source.count("\n") >= 500
    folder = Path(os.environ["NBTASKS_HOME"], "project")
    folder.mkdir()
    (folder / "helper.py").write_text(source)
    sys.path.append(str(folder))
    return importlib.import_module("helper")
