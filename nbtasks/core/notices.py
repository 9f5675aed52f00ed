"""Telling the user something in one line."""

import logging
import sys

from nbtasks.core import current


def say(text: str) -> None:
    """Under the cell in a notebook, and to the log in a program."""
    if current.is_interactive():
        print(f"nbtasks: {text}", file=sys.stderr)
    else:
        logging.getLogger("nbtasks").warning(text)
