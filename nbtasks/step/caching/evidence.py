"""A cached step's files: what they were when it ran, and whether they still are."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Collection, Iterator
from typing import Final

from nbtasks.step.caching.entries import Entries, Entry
from nbtasks.tasks.files.leads import leads_among, leads_in_files
from nbtasks.tasks.files.mentions import Mentions
from nbtasks.tasks.files.net import Lister, Tie, TooManyFiles, cast_net, declared_net, lead_net
from nbtasks.tasks.files.opens import OpenMonitor
from nbtasks.tasks.files.places import listed, shown
from nbtasks.tasks.files.stamps import (
    ABSENT,
    PRESENT,
    TICK,
    UNKNOWN,
    Stamp,
    Stamper,
    begins_with,
    changed_at,
    is_current,
)
from nbtasks.tasks.files.usage import Usage
from nbtasks.tasks.files.watching import Watch, matches

# Bytes read for digests. A file without one counts as changed whenever it is written.
NAMED_BUDGET: Final = 256 << 20
OTHERS_BUDGET: Final = 32 << 20
MOST_OVERWRITTEN: Final = 100
MOST_CHANGES: Final = 5  # that an explanation names


def _folder_and_suffix(path: str) -> tuple[str, str]:
    return os.path.dirname(path), os.path.splitext(path)[1]


def _closest(ties: dict[str, Tie], more: dict[str, Tie]) -> dict[str, Tie]:
    return ties | {path: max(tie, ties.get(path, tie)) for path, tie in more.items()}


class Evidence:
    """`declared` is the task's `inputs=`. Raises `TooManyFiles`."""

    def __init__(self, mentions: Mentions, declared: tuple[str, ...] | None) -> None:
        self.folder = os.getcwd()
        self._mentions = mentions
        self._declared = declared
        self._began = time.time()
        self._before: dict[str, Stamp] = {}
        self._times: dict[str, float | None] = {}
        self._monitor = OpenMonitor(())
        self._follows_leads = declared is None and mentions.reaches_native_code
        self.leads: set[str] = set()  # the paths that it learns as it runs
        self._led_to: set[str] = set()
        self.too_large = ""  # a folder among them that cannot be listed
        if declared is None:
            self.net = cast_net(mentions, self.folder, Lister())
        else:
            self.net = declared_net(declared, self.folder, Lister())

    def _net_of(self, leads: Collection[str]) -> dict[str, Tie]:
        try:
            ties = lead_net(leads, self._mentions, self.folder, Lister())
        except TooManyFiles as folder:
            self.too_large = str(folder)
            return {}
        self._led_to.update(ties)
        return ties

    def _widen(self, ties: dict[str, Tie]) -> None:
        self.net.update(_closest(self.net, ties))

    # Before a hit

    def objection(self, entry: Entry, pipeline_wrote: Callable[[str], bool]) -> str:
        """How the files differ from the entry's. What its own pipeline wrote later is excused, unless it names it."""
        self._widen(self._net_of(entry.leads))
        if self.too_large:
            return f"{self.too_large} has grown"
        sure = ", ".join(itertools.islice(self._changes_to_used(entry), MOST_CHANGES))
        if sure:
            return sure
        unsure = ", ".join(itertools.islice(self._changes_to_others(entry, pipeline_wrote), MOST_CHANGES))
        return unsure and f"{unsure}. Native code may read such files; inputs= can say which ones count"

    def _changes_to_used(self, entry: Entry) -> Iterator[str]:
        usage = entry.usage
        for path, stamp in usage.read.items():
            if not is_current(path, stamp):
                yield self._change(path, stamp)
        for path, stamp in usage.written.items():
            check = begins_with if path in entry.appended else is_current
            if not check(path, stamp):
                yield f"its output {self._change(path, stamp)}"
        for pattern, before in usage.listings.items():
            for path in sorted(set(before) ^ set(matches(pattern))):
                yield f"{shown(path, self.folder)} {'is gone' if path in before else 'is new'}"
        for path in self._new_files(entry):
            if self.net[path] is Tie.NAMED:
                yield self._change(path, ABSENT)

    def _changes_to_others(self, entry: Entry, pipeline_wrote: Callable[[str], bool]) -> Iterator[str]:
        for path, stamp in sorted(entry.others.items()):
            if not is_current(path, stamp) and not pipeline_wrote(path):
                yield self._change(path, stamp)
        for path in self._new_files(entry):
            if not pipeline_wrote(path):
                yield self._change(path, ABSENT)

    def _new_files(self, entry: Entry) -> Iterator[str]:
        """Those that it might have found, had they been there."""
        usage = entry.usage
        like_outputs = set(map(_folder_and_suffix, usage.written)) - set(map(_folder_and_suffix, usage.read))
        for path in sorted(self.net.keys() - usage.read.keys() - usage.written.keys() - entry.others.keys()):
            tie = self.net[path]
            is_an_output = _folder_and_suffix(path) in like_outputs  # of another call, presumably
            if tie is Tie.NAMED or entry.started_child or (tie is Tie.NEAR and not is_an_output):
                yield path

    def _change(self, path: str, before: Stamp) -> str:
        if before == ABSENT:
            return f"{shown(path, self.folder)} is new"
        if before == UNKNOWN:
            return f"{shown(path, self.folder)} may have changed during the last call"
        return f"{shown(path, self.folder)} {'changed' if os.path.exists(path) else 'is gone'}"

    def refresh(self, entry: Entry) -> None:
        """After a hit: take in what was excused, so that the entry goes on from this run."""
        stamper = Stamper(OTHERS_BUDGET)
        for path in entry.others.keys() | set(self._new_files(entry)):
            if entry.others.get(path) != PRESENT:
                entry.others[path] = stamper.stamp(path)

    # Around a step that runs

    @functools.cached_property
    def _ties(self) -> dict[str, Tie]:
        return self._wide_net() | self.net if self._declared is not None else self.net

    def _wide_net(self) -> dict[str, Tie]:
        """Where its outputs may be, also if its inputs are declared."""
        try:
            return cast_net(self._mentions, self.folder, Lister(), only_named=self._declared is not None)
        except TooManyFiles:
            paths = map(os.path.abspath, self._mentions.paths)
            return dict.fromkeys(filter(os.path.isfile, paths), Tie.NAMED)

    def before_step(self) -> None:
        if self._follows_leads:
            self.too_large = ""
            self.leads = leads_in_files((path for path, tie in self.net.items() if tie is Tie.NAMED), self.folder)
            self._widen(self._net_of(self.leads))
        named, others = Stamper(NAMED_BUDGET), Stamper(OTHERS_BUDGET)
        for path, tie in self._ties.items():
            self._before[path] = (named if tie is Tie.NAMED else others).stamp(path)
            self._times[path] = changed_at(path)
        if not self._mentions.memoizes:  # or it may use what an earlier step read
            unnamed = [path for path, tie in self.net.items() if tie is not Tie.NAMED]
            self._monitor = OpenMonitor([path for path in unnamed if self._before[path].size >= 0])
        self._began = time.time()

    def after_step(self, watch: Watch, entries: Entries) -> tuple[Usage, dict[str, Stamp]]:
        """What it used, and the rest of its net."""
        unopened = self._monitor.unopened()
        usage = watch.usage()
        usage.covers_native = True
        after = self._wide_net()
        if self._follows_leads:
            after = _closest(after, self._net_of(self.leads))
            after = _closest(after, self._follow_late_leads(watch, usage, after))
        others = {}
        for path in self._native_outputs(after, usage, entries, watch.started_child):
            stamp = watch.stamper.stamp(path)
            if after.get(path) is Tie.NAMED:
                usage.written[path] = stamp
            else:
                others[path] = stamp  # it may be another step's, and half written
        for path in self.net.keys() - usage.written.keys() - others.keys():
            # A folder may have seemed to be read whole only because the step's output was not in it yet.
            if self.net[path] is Tie.NAMED and (self._declared or after.get(path, Tie.NAMED) is Tie.NAMED):
                usage.read.setdefault(path, self._before[path])
            elif path not in usage.read and (watch.started_child or not path.endswith(".py")):
                others[path] = self._before[path]
        if not (watch.used_resource or watch.started_child):  # a program may go by a file's times, as Python does
            unopened.difference_update(self._led_to, *usage.listings.values())  # it may have asked for their sizes
            for path in unopened & others.keys():
                if changed_at(path) == self._times[path]:
                    others[path] = PRESENT
        for path, stamp in list(usage.written.items()):
            if stamp == ABSENT and path not in self._before:  # a temporary file
                del usage.written[path]
        return usage, others

    def _follow_late_leads(self, watch: Watch, usage: Usage, known: dict[str, Tie]) -> dict[str, Tie]:
        """Add the files that only the step's run has led to. One that has changed since it began is not vouched for."""
        unsearched = [path for path in usage.read if self.net.get(path) is not Tie.NAMED]
        leads = leads_in_files(unsearched, self.folder) | leads_among(watch.handed_over, self.folder)
        for found in usage.listings.values():
            leads.update(path for path in found if os.path.dirname(path) != self.folder and os.path.isfile(path))
        ties = self._net_of(leads - self.leads)
        self.leads |= leads
        stamper = Stamper(OTHERS_BUDGET)
        for path in ties.keys() - known.keys() - self._before.keys():
            stamp = stamper.stamp(path)
            when = self._times[path] = changed_at(path)
            self._before[path] = stamp if when and when < self._began - TICK else UNKNOWN
            self.net[path] = ties[path]
        return ties

    def _native_outputs(self, after: dict[str, Tie], usage: Usage, entries: Entries, by_child: bool) -> Iterator[str]:
        """Of the files that changed unseen while it ran, those that it wrote itself.

        The rest may be inputs that somebody changed under it. They keep their old stamps, so the next call runs again.
        """
        had_files = {os.path.dirname(path) for path in self._before}
        asked = 0
        for path in sorted(after.keys() - usage.written.keys() - usage.read.keys()):
            before = self._before.get(path, ABSENT)
            is_untouched = before != ABSENT and (os.path.isdir(path) or changed_at(path) == self._times[path])
            if (is_untouched and is_current(path, before)) or (self._declared is not None and path in self.net):
                continue
            if before != ABSENT:
                is_own = is_current(path, before)  # written again, with the same content
            elif after[path] is Tie.NAMED or by_child:  # it may have arrived just after the step looked for it
                is_own = os.path.dirname(path) not in had_files or self._mentions.spells(os.path.basename(path))
            else:
                is_own = True
            if asked < MOST_OVERWRITTEN and after[path] is Tie.NAMED:
                asked += 1
                is_own = self._changed_under_it_before(path, entries) or is_own
            if is_own:
                yield path

    def _changed_under_it_before(self, path: str, entries: Entries) -> bool:
        """A file that changes whenever the task runs is its output."""
        first = entries.fact(f"changed {path}")
        entries.put_fact(f"changed {path}", first or time.time())
        return first is not None and first < self._began

    def unsettled(self, usage: Usage) -> list[str]:
        """The inputs that are no longer as the step found them."""
        return [shown(path, self.folder) for path, stamp in usage.read.items() if not is_current(path, stamp)]

    def summary(self, usage: Usage, others: dict[str, Stamp]) -> str:
        """What was watched."""
        groups: dict[str, Collection[str]]
        groups = {"read or named": usage.read, "listed": usage.listings, "written": usage.written}
        said = [f"{listed([shown(it, self.folder) for it in paths])} ({how})" for how, paths in groups.items() if paths]
        others = {path: stamp for path, stamp in others.items() if stamp != PRESENT}
        if others:
            folders = {shown(os.path.join(os.path.dirname(path), ""), self.folder) or "./" for path in others}
            said.append(f"{len(others):,} more in {listed(folders)}, which native code could have read")
        if self._declared is not None:
            said.append(f"inputs={list(self._declared[:5])}")
        return "; ".join(said) or "no files"
