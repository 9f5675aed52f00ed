"""What must be true once the faults are over: of every run, of every execution, and of what is left."""

import contextlib
import time
from collections import Counter, defaultdict
from typing import NamedTuple
from unittest import mock

import redis

from nbtasks.control import rate_limits
from nbtasks.core import plan
from nbtasks.results import handle_for
from nbtasks.results.reference import Place
from nbtasks.store.redis import RedisStore
from nbtasks.store.sqlite import SQLiteStore, blobs
from tests.faults import capped
from tests.faults.sender import spec_of
from tests.store.inspecting import connect
from tests.support.canvases import expect, verify


class Execution(NamedTuple):
    label: str
    holder: str
    executor: int
    supervisor: int
    began: float


def traces(ground):
    """For each run, the executions of each attempt at each of its steps."""
    found = defaultdict(lambda: defaultdict(list))
    for file in (ground.folder / "traces").iterdir():
        for run, number, retries, label, holder, *rest in map(str.split, file.read_text().splitlines()):
            found[run][number, retries].append(Execution(label, holder, int(rest[0]), int(rest[1]), float(rest[2])))
    return found


def sends(ground):
    """The recipe and the run of each send that was begun, and whether it returned."""
    for file in (ground.folder / "ledgers").iterdir():
        lines = file.read_text().splitlines()
        for line, after in zip(lines, [*lines[1:], ""], strict=False):
            if line != "sent":
                yield *line.split(), after == "sent"


def check_runs(ground, may_starve):
    """With `may_starve`, a lease that ran out on a machine too busy for its heartbeats counts as a loss too."""
    figures, executions, app = Counter(), traces(ground), ground.fleet.app()
    logs = "".join(log.read_text(errors="replace") for log in ground.logs)
    assert "Traceback" not in logs, logs[max(logs.find("Traceback") - 200, 0) :][:4000]
    listed = {run.id: run for run in app._engine.connection.store.runs(1 << 30)}
    figures["capped steps"] = capped.check_runs(ground, app, listed)
    for recipe, run, returned in sends(ground):
        attempts = executions.pop(run, {})
        if run not in listed:
            assert not returned and not attempts, f"Run {run} ({recipe}) was lost."
            figures["sends cut, and absent"] += 1
            continue
        figures.update({"runs": 1, "sends cut, and whole": not returned, "steps": len({n for n, _ in attempts})})
        try:
            is_whole = _check_run(app, listed.pop(run), recipe, attempts)
            figures["runs with a step lost three times"] += 0 if is_whole else 1
            for again in (again for again in attempts.values() if len(again) > 1):
                figures["repeats after a loss"] += len(again) - 1
                unexplained = [it for it in again if not _was_lost(ground, it, max(it.began for it in again))]
                unexplained = [it for it in unexplained if not (may_starve and f"{it.holder} was lost" in logs)]
                assert len(unexplained) <= 1, f"A step ran again though its worker was not lost: {again}"
        except Exception as error:
            error.add_note(f"In run {run}, from the recipe {recipe}.")
            raise
    assert not listed and not executions, "A run that nobody sent is there."
    return figures


def _check_run(app, run, recipe, attempts):
    """False for a run that ended in the clear error of a step whose worker was lost three times."""
    connection = app._engine.connection
    spec, reader = spec_of(recipe), connection.reader(run.id)
    ran = Counter(executions[0].label for executions in attempts.values())
    expected = Counter({label[:8]: count for label, count in expect(spec)[1].items()})
    if run.failed:
        failed = [number for number, step in reader.outline().steps.items() if step.state == plan.FAILURE]
        records = connection.store.records(run.id, failed)
        if lost := [record for record in records if reader.summary(record).startswith("WorkerLostError")]:
            assert all(record.losses == 2 for record in lost)
            return False
    head = reader.record(run.head)
    verify(spec, handle_for(app, Place(connection, run.id, run.head), head.flags, head.call))
    assert ran == expected, f"Too often: {ran - expected}. Too seldom: {expected - ran}."
    return True


def _was_lost(ground, execution, last):
    """A frozen worker goes on with its step as it wakes, so its execution may be the later one."""
    losses = ground.losses[execution.executor] + ground.losses[execution.supervisor]
    return any(since <= last and execution.began <= until + ground.lease for since, until in losses)


def left_after_expiry(ground):
    """What the store still holds a year from now."""

    def later():
        return time.time() + 365 * 86400

    folder, prefix = ground.disk.folder / "store", ground.fleet.settings.get("key_prefix")
    store = RedisStore(ground.redis.url, prefix, later) if ground.redis else SQLiteStore(folder, later)
    with contextlib.closing(store), mock.patch.object(blobs, "ABANDONED", 0):
        rate_limits.declare(store, dict.fromkeys(capped.CAPS, 0), rate_limits.CAP)  # those are meant to last
        store.retire("anyone")  # which is when a killed writer's files are looked for
        while store.tidy(lambda owner: True):
            pass
    return lasting_keys(ground.redis.url) if ground.redis else rows_and_files(folder)


def lasting_keys(url):
    with redis.Redis.from_url(url) as client:
        lasting = [key.decode() for key in client.scan_iter(count=1000) if client.ttl(key) == -1]
    return [key for key in lasting if not key.endswith((":/format", ":/entries:amqp"))]


def rows_and_files(folder, besides=()):
    with connect(folder) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        used = [name for name in tables - {*besides} if database.execute(f"SELECT 1 FROM {name}").fetchone()]
    return used + [file.name for file in folder.glob("blobs/*")]
