"""Rows to show: as aligned text here, and as HTML in a notebook."""

from dataclasses import dataclass
from typing import Any

from nbtasks.core.current import Shown


def printable(value: Any) -> str:
    """One line, with control characters spelled out, so that a name cannot drive a terminal."""
    text = "" if value is None else str(value)
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


@dataclass(repr=False)
class Table(Shown):
    title: str
    columns: list[str]
    rows: list[list[Any]]

    def __repr__(self) -> str:
        lines = [[printable(cell) for cell in row] for row in (self.columns, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        if not self.rows:
            body = ["(none)"]
        if self.title:
            body.insert(0, printable(self.title))
        return "\n".join(body)
