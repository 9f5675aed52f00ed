"""Finding the tasks that a run names in its code or arguments, since a step may send them by name."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Final

from nbtasks.codec.values import Packer
from nbtasks.exceptions import NbtasksError
from nbtasks.tasks.registry import Registry
from nbtasks.tasks.shipping import code_fields, sent_along

FEW_SEARCHES: Final = 3  # more take longer than shortening the text first


def mentioned_tasks(registry: Registry, packer: Packer) -> dict[str, dict[str, Any]]:
    """The `Call` fields of each task whose name is in what has been packed, or in the code of such a task."""
    if not packer.codec.can_pickle:
        return {}
    search = _search_for((*registry.names(), *sent_along()))
    found: dict[str, dict[str, Any]] = {}
    counts: dict[str, int] = {}
    texts, searched = [b"".join(packer.plain_arguments)], 0
    while texts or len(packer.contents) > searched:
        blobs = itertools.islice(packer.contents.values(), searched, None)
        texts += [blob for blob in blobs if type(blob) is bytes]  # the rest are arrays' buffers
        searched = len(packer.contents)
        for text in texts:
            for name, count in search.count(text):
                counts[name] = counts.get(name, 0) + count
        for name, count in counts.items():
            if name not in found and count > packer.tasks.count(name):  # a task's own code holds its name once
                with contextlib.suppress(NbtasksError):  # it may be only a word
                    found[name] = code_fields(registry[name], packer)
        texts = []
    return found


class _Search:
    """Counts many names in a text, in about the time that one takes."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._by_module: dict[bytes, dict[str, bytes]] = {}  # one search for a beginning rules out all that have it
        for name in names:
            encoded = name.encode(errors="replace")
            module, dot, _ = encoded.partition(b".")
            self._by_module.setdefault(module + dot, {})[name] = encoded
        self._other_bytes = bytes(set(range(256)).difference(*self._by_module))

    def count(self, text: bytes) -> Iterator[tuple[str, int]]:
        shortened = text
        if len(self._by_module) > FEW_SEARCHES:
            shortened = text.translate(None, self._other_bytes)  # every beginning that was there still is
        for beginning, names in self._by_module.items():
            if beginning in shortened:
                for name, encoded in names.items():
                    count = text.count(encoded)
                    if count:
                        yield name, count


_search_for: Final = functools.lru_cache(maxsize=8)(_Search)
