"""Why a cached step hit or ran. The executor logs it as a note, and handles and views read it here."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Final

from nbtasks.codec.values import Codec
from nbtasks.core.credentials import masked
from nbtasks.core.plan import SUCCESS
from nbtasks.exceptions import TrustError
from nbtasks.results.nodes import join_of
from nbtasks.results.reader import Reader
from nbtasks.store.records import WHY, Record

_PURPOSE: Final = b"explanation"
MOST_REASONS: Final = 10


@dataclass(frozen=True, repr=False)
class Explanation:
    """Shows as its text."""

    hit: bool
    reason: str
    watched: str = ""

    def __repr__(self) -> str:
        return f"{self.reason}\nWatched: {self.watched}." if self.watched else self.reason

    def __contains__(self, text: str) -> bool:
        return text in str(self)

    def pack(self, codec: Codec) -> bytes:
        return codec.encrypt(_PURPOSE, json.dumps([self.hit, masked(self.reason), masked(self.watched)]).encode())


def read_explanation(note: bytes, codec: Codec) -> Explanation:
    """From the data of a WHY note. A step's last one stands."""
    try:
        return Explanation(*json.loads(codec.decrypt(_PURPOSE, note)))
    except TrustError as error:
        return Explanation(False, str(error))


def explain(reader: Reader, record: Record) -> Explanation:
    is_group = join_of(reader, record) is not None
    numbers = reader.steps_of(record.number) if is_group else [record.number]
    notes = {note.step: note.data for note in reader.notes(numbers) if note.kind == WHY}
    found = [read_explanation(note, reader.codec) for note in notes.values()]
    if not found:
        if record.state < SUCCESS:
            return Explanation(False, "It has not ended yet.")
        if not record.started and not is_group:
            return Explanation(False, "It did not start.")
        return Explanation(False, "The cache was not asked: only a task with cache=True uses it.")
    if not is_group:
        return found[0]
    hits = sum(one.hit for one in found)
    reasons = Counter(one.reason for one in found if not one.hit)
    lines = [f"{hits:,} of {len(found):,} cached steps hit."]
    lines += [f"{count:,} × {reason}" for reason, count in reasons.most_common(MOST_REASONS)]
    if len(reasons) > MOST_REASONS:
        lines.append("Each member's why() has its own reason.")
    return Explanation(hits == len(found), "\n".join(lines))
