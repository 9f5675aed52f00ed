"""Fetching a run's steps and blobs in few round trips."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Final

from nbtasks.codec.values import Codec, blob_of, buffer_digests
from nbtasks.core.plan import GREW, REPLACED, STAGED
from nbtasks.exceptions import DecodeError
from nbtasks.store.contract import Store
from nbtasks.store.records import GROWN, Growth, Record, Value

FEW_TRIPS: Final = 4
STEPS_PER_TRIP: Final = 200  # about how many can be read in the time of a round trip
BLOBS_PER_TRIP: Final = 5000


class StoredSteps:
    """Asks the store each time."""

    def __init__(self, store: Store, run: str) -> None:
        self.store = store
        self.run = run

    def records(self, numbers: Sequence[int]) -> list[Record]:
        return self.store.records(self.run, numbers)

    def existing(self, numbers: Sequence[int]) -> list[Record]:
        """Of numbers that steps may have."""
        return [record for record in self.store.records_at([(self.run, number) for number in numbers]) if record]

    def values(self, numbers: Sequence[int]) -> list[Value]:
        return self.store.values(self.run, numbers)

    def growths(self, targets: Sequence[int]) -> dict[int, list[Growth]]:
        """For each step, the growths that target it and are still part of the run."""
        if not targets:
            return {}
        notes = self.store.notes(self.run, targets)
        growths = [growth_of(note.step, note.data) for note in notes if note.kind == GROWN]
        found: dict[int, list[Growth]] = {target: [] for target in targets}
        for growth in self.in_the_run(growths):
            found[growth.target].append(growth)
        return found

    def in_the_run(self, growths: list[Growth]) -> list[Growth]:
        """Those that no resume has taken out."""
        gone = self.taken_out([growth.head for growth in growths])
        return [growth for growth in growths if growth.head not in gone]

    def taken_out(self, numbers: Sequence[int]) -> set[int]:
        """Those of these steps that a resume has taken out of the run, to run again the step that made them."""
        staged = self._staged(numbers)
        if staged:
            while self.store.drain():  # one that has only just been added looks the same
                pass
        return set(self._staged(staged))

    def _staged(self, numbers: Sequence[int]) -> list[int]:
        if not numbers:
            return []
        values = zip(numbers, self.store.values(self.run, numbers), strict=True)
        return [number for number, stored in values if stored.state == STAGED]


def growth_of(target: int, note: bytes) -> Growth:
    _, first, size, head = json.loads(note)
    return Growth(first, size, head, target)


class CachedSteps(StoredSteps):
    """Keeps what it has fetched, for the length of one read.

    A chain takes a trip for each link. Once the trips have cost what the whole run would, it fetches that.
    """

    def __init__(self, store: Store, run: str) -> None:
        super().__init__(store, run)
        self.known: dict[int, Record] = {}
        self._growths: dict[int, list[Growth]] = {}
        self._trips = 0
        self._size: int | None = None
        self._has_all = False

    def records(self, numbers: Sequence[int]) -> list[Record]:
        missing = [number for number in numbers if number not in self.known]
        if missing:
            self.known.update(zip(missing, super().records(missing), strict=True))
            self._count_trip()
        return [self.known[number] for number in numbers]

    def fetch_any(self, numbers: Iterable[int]) -> None:
        """Of numbers that steps may have."""
        places = [(self.run, number) for number in numbers if number not in self.known]
        if places:
            self.known.update({record.number: record for record in self.store.records_at(places) if record})

    def existing(self, numbers: Sequence[int]) -> list[Record]:
        if any(number not in self.known for number in numbers) and not self._has_all:
            self.fetch_any(numbers)
            self._count_trip()
        return [self.known[number] for number in numbers if number in self.known]

    def values(self, numbers: Sequence[int]) -> list[Value]:
        if all(number in self.known for number in numbers):
            return [Value(record.state, record.flags, record.value) for record in self.records(numbers)]
        return super().values(numbers)

    def growths(self, targets: Sequence[int]) -> dict[int, list[Growth]]:
        missing = [target for target in targets if target not in self._growths]
        if missing:
            self._growths.update(super().growths(missing))
            self._count_trip()
        return {target: self._growths[target] for target in targets}

    def _count_trip(self) -> None:
        self._trips += 1
        if self._trips == FEW_TRIPS:
            run = self.store.run(self.run)
            self._size = run.size if run else None
        if self._size is not None and self._trips * STEPS_PER_TRIP > self._size:
            size, self._size = self._size, None
            self.fetch_any(range(size))
            self._has_all = True
            self.growths([number for number, record in self.known.items() if record.flags & (GREW | REPLACED)])


class ReadAhead:
    """A `Codec.fetch` that, once a blob is needed, also fetches those that `values` will need next.

    `values` are stored values, each with its purpose. A blob is let go of at its last use.
    """

    def __init__(self, store: Store, codec: Codec, values: Iterable[tuple[bytes, bytes]]) -> None:
        self._store = store
        self._codec = codec
        self._values = iter(values)
        self._uses: Counter[str] = Counter()
        self._wanted: dict[str, bool] = {}  # in order of need: whether it is a value, and not a value's buffer
        self._held: dict[str, Any] = {}

    def __call__(self, digest: str) -> Any:
        if digest not in self._held:
            self._fetch_from(digest)
        if digest not in self._held:
            return self._codec.fetch(digest)  # which says what is wrong with it
        self._uses[digest] -= 1
        return self._held[digest] if self._uses[digest] > 0 else self._held.pop(digest)

    def _expect(self, digest: str, uses: int, is_value: bool) -> None:
        self._uses[digest] += uses
        if digest not in self._held:
            self._wanted[digest] = is_value

    def _fetch_from(self, first: str) -> None:
        for purpose, data in self._values:
            with contextlib.suppress(DecodeError, ValueError):
                digest = blob_of(self._codec.verify(purpose, data)[0])
                if digest:
                    self._expect(digest, 1, is_value=True)
        batch = dict.fromkeys([first, *itertools.islice(self._wanted, BLOBS_PER_TRIP)])
        for digest, data in self._store.blobs(list(batch)).items():
            is_value = self._wanted.pop(digest, False)
            with contextlib.suppress(DecodeError):
                self._held[digest] = content = self._codec.checked_blob(digest, data)
                if is_value:
                    for buffer in buffer_digests(content):
                        self._expect(buffer, self._uses[digest], is_value=False)
