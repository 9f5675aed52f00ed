"""How states, counts and times are put into words, and how any text is made safe to show."""

import re
import time
import unicodedata
from collections import Counter
from typing import Final

from nbtasks.control.control import plain_name
from nbtasks.core.credentials import masked

# In the order in which they are listed and stacked in a bar. Each has a sign, so that colour is never needed.
SIGNS: Final = {
    "done": "✓", "pruned": "⊘", "failed": "✕", "cancelled": "■", "skipped": "–", "running": "▸", "stalled": "!",
    "interrupted": "‖", "queued": "○", "throttled": "◔", "delayed": "◷", "waiting": "…", "unused": "·",
    "in doubt": "?",
}  # fmt: skip
ENDED: Final = ("done", "pruned", "failed", "cancelled", "skipped", "unused")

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
    if text.isascii():
        return len(text)
    wide = [letter for letter in text if unicodedata.east_asian_width(letter) in "WF"]
    return len(text) + len(wide)


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def worker_name(holder: str) -> str:
    """An executor's name: its worker's, and its number there."""
    worker, _, serial = holder.rpartition("/")
    if not worker:
        return ""
    if worker == "eager":
        return "this process"
    if worker.startswith("local-"):
        return f"local/{serial}"
    return f"{worker_title(worker)}/{serial}"


def worker_title(worker: str) -> str:
    """Workers on one host share the default name, so that keeps the token, which the worker's log has too."""
    if worker.startswith("nbtasks@"):
        return worker
    return plain_name(worker)


def signed(state: str) -> str:
    return f"{SIGNS.get(state, '?')} {state}"


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in SIGNS if counts[state])


def duration(seconds: float) -> str:
    if seconds < 0.0001:
        return f"{max(seconds, 0) * 1000:.2f} ms"
    if seconds < 0.01:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f} s"
    return rough_duration(seconds)


def rough_duration(seconds: float) -> str:
    whole = max(round(seconds), 0)
    for unit, size, smaller, part in (("d", 86400, "h", 3600), ("h", 3600, "min", 60), ("min", 60, "s", 1)):
        if whole >= size:
            rest = whole % size // part
            if rest and whole < 10 * size:
                return f"{whole // size} {unit} {rest} {smaller}"
            return f"{whole // size} {unit}"
    return f"{whole} s"


def age(then: float, now: float | None = None) -> str:
    amount, unit, *_ = rough_duration((now or time.time()) - then).split()
    return f"{amount} {unit} ago"


def moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_time))


def rate(per_second: float) -> str:
    if per_second >= 1:
        amount, unit = per_second, "s"
    elif per_second >= 1 / 60:
        amount, unit = per_second * 60, "min"
    else:
        amount, unit = per_second * 3600, "h"
    if amount < 10:
        return f"{amount:.1f}/{unit}"
    return f"{amount:,.0f}/{unit}"
