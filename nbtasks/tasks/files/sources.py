"""The files that a `@resource` was built from. They count for every step that uses its value."""

import contextlib
import os
import weakref
from typing import Any

from nbtasks.tasks.files.leads import leads_in_files
from nbtasks.tasks.files.mentions import Mentions, survey_of
from nbtasks.tasks.files.net import Lister, Tie, TooManyFiles, cast_net, lead_net
from nbtasks.tasks.files.stamps import Stamp, is_current, unwatched
from nbtasks.tasks.files.watching import StepWatches, Watch, current_watches, matches, own_watches


class Sources:
    """A context manager, around the building."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        self._watch = Watch()
        self._counted_by: weakref.WeakSet[Watch] = weakref.WeakSet()
        self._mentions: Mentions | None = None
        self._named: set[str] = set()
        self._led_to: dict[str, Stamp] = {}  # by the paths in the files that it read
        if current_watches():  # in a step
            with unwatched():
                self._mentions = Mentions(survey_of([function]), survey_of([*args, *kwargs.values()]))
            self._folder = os.getcwd()
            self._named = self._named_files()
            for path in self._named:
                self._watch.read(path)

    def _named_files(self) -> set[str]:
        if self._mentions is None:
            return set()
        try:
            net = cast_net(self._mentions, self._folder, Lister(), only_named=True)
        except TooManyFiles:  # nor can a step that uses it be cached, unless it declares its inputs
            return set()
        return {path for path, tie in net.items() if tie is Tie.NAMED}

    def __enter__(self) -> "Sources":
        self._of_build = StepWatches(current_watches()[:])
        self._of_build.append(self._watch)
        self._token = own_watches.set(self._of_build)
        return self

    def __exit__(self, *error: object) -> None:
        own_watches.reset(self._token)
        self._of_build.remove(self._watch)
        self._of_build.close()  # an asyncio task that the build has started works for every step
        if (
            self._mentions
            and self._mentions.reaches_native_code
            and any(watch.is_cached for watch in current_watches())
        ):
            leads = leads_in_files(self._watch.seen.read, self._folder)
            with contextlib.suppress(TooManyFiles):  # nor can the step be cached
                for path in lead_net(leads, self._mentions, self._folder, Lister()):
                    self._led_to[path] = self._watch.stamper.stamp(path)

    def have_changed(self) -> bool:
        if self._counted_by.issuperset(current_watches()):  # once a step is enough
            return False
        seen = self._watch.seen
        return (
            self._mentions is None  # it was built outside a step, unseen
            or not all(is_current(path, stamp) for path, stamp in (self._led_to | seen.read).items())
            or any(matches(pattern) != found for pattern, found in seen.listings.items())
            or self._named_files() != self._named
        )

    def count_as_read(self) -> None:
        seen = self._watch.seen
        for watch in current_watches()[:]:
            if watch not in self._counted_by:
                self._counted_by.add(watch)
                watch.used_resource = True
                watch.handed_over.update(self._watch.handed_over)
                for path, stamp in seen.read.items():
                    watch.read(path, stamp)
                for pattern, found in seen.listings.items():
                    watch.seen.listings.setdefault(pattern, found)
