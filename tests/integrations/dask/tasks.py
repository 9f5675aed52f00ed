"""Apart from the tests, so that executors need not import Dask and pytest."""

import os


def where():
    return os.environ.get("WHERE", "here")
