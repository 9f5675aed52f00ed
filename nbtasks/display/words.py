"""How states, counts and times are put into words, and how any text is made safe to show."""

import re
import time
import unicodedata
from collections import Counter
from typing import Final

from nbtasks.core.credentials import masked

# In the order in which they are listed and stacked in a bar. Each has a sign, so that colour is never needed.
SIGNS: Final = {
    "done": "✓", "failed": "✕", "cancelled": "■", "skipped": "–", "running": "▸", "interrupted": "‖",
    "queued": "○", "throttled": "◔", "delayed": "◷", "waiting": "…", "unused": "·",
}  # fmt: skip
ENDED: Final = ("done", "failed", "cancelled", "skipped", "unused")

_ESCAPE_SEQUENCE: Final = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Controls, lone surrogates, what XML forbids, and the overrides that would reverse the text after them.
_UNPRINTABLE: Final = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """With no credential in it, and no character that could disturb a page or a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], masked(text))


def encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def as_on_a_terminal(output: str) -> str:
    """Without colours, and of a line that was written over only the last form."""
    lines = _ESCAPE_SEQUENCE.sub("", output).split("\n")
    return printable("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))


def one_line(text: str, most: int) -> str:
    text = printable(masked(text)[: most + 1]).replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= most else f"{text[: most - 1]}…"


def columns_of(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def signed(state: str) -> str:
    return f"{SIGNS.get(state, '?')} {state}"


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in SIGNS if counts[state])


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 10 else rough_duration(seconds)


def rough_duration(seconds: float) -> str:
    whole = max(round(seconds), 0)
    for unit, size, smaller, part in (("d", 86400, "h", 3600), ("h", 3600, "min", 60), ("min", 60, "s", 1)):
        if whole >= size:
            rest = whole % size // part
            return f"{whole // size} {unit}" + (f" {rest} {smaller}" if rest and whole < 10 * size else "")
    return f"{whole} s"


def age(moment: float) -> str:
    return f"{' '.join(rough_duration(time.time() - moment).split()[:2])} ago"


def rate(per_second: float) -> str:
    unit, size = ("s", 1) if per_second >= 1 else ("min", 60) if per_second >= 1 / 60 else ("h", 3600)
    amount = per_second * size
    return f"{amount:,.{1 if amount < 10 else 0}f}/{unit}"
