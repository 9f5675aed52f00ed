"""What must be true once the faults are over: of every run, of every execution, and of what is left."""

import contextlib
import itertools
import time
from collections import Counter, defaultdict
from unittest import mock

import redis

from nbtasks.control import rate_limits
from nbtasks.control.control import plain_name
from nbtasks.core import plan
from nbtasks.results import handle_for, owners
from nbtasks.results.reference import Place
from nbtasks.store.redis import RedisStore
from nbtasks.store.sqlite import SQLiteStore, blobs
from tests.faults import traces
from tests.faults.limited_tasks import CAPS, NEEDS
from tests.faults.recipes import OPEN_LABEL, SECRET_LABEL, is_secret, spec_of
from tests.faults.sender import LEFT_BEHIND
from tests.store.inspecting import connect
from tests.support.canvases import labels_of_inputs, verify


def sends(ground):
    """The recipe and the run of each send that was begun, and whether it returned."""
    for file in (ground.folder / "ledgers").iterdir():
        lines = file.read_text().splitlines()
        for line, after in zip(lines, [*lines[1:], ""], strict=False):
            if line != "sent":
                yield *line.split(), after == "sent"


def local_stores(ground):
    """The folder of the store that detached runs are in, if there were any."""
    return [file.parent for file in ground.disk.folder.glob("home/*/*.db")]


def check_runs(ground, may_starve):
    """With `may_starve`, a lease that ran out on a machine too busy for its heartbeats counts as a loss too."""
    figures, executions = Counter(), defaultdict(lambda: defaultdict(list))
    for execution in traces.read_all(ground.folder):
        executions[execution.run][execution.number, execution.retries].append(execution)
    logs = "".join(log.read_text(errors="replace") for log in ground.logs)
    assert "Traceback" not in logs, logs[max(logs.find("Traceback") - 200, 0) :][:4000]
    apps = [ground.fleet.app(), *(ground.fleet.app(broker_url=f"sqlite:///{it}") for it in local_stores(ground))]
    listed = {run.id: (app, run) for app in apps for run in app._engine.connection.store.runs(1 << 30)}
    _check_limits(ground, executions)
    for recipe, run, returned in sends(ground):
        attempts = executions.pop(run, {})
        if run not in listed:
            assert not returned and not attempts, f"Run {run} ({recipe}) was lost."
            figures["sends cut, and absent"] += 1
            continue
        if recipe.startswith(LEFT_BEHIND):
            app, left = listed.pop(run)
            assert left.open and owners.is_gone(left.owner, app._engine.connection.store), "It was not interrupted."
            continue
        figures.update(_count(recipe, attempts) | {"sends cut, and whole": not returned})
        try:
            is_whole = _check_run(*listed.pop(run), recipe, attempts)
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


def _count(recipe, attempts):
    tasks = {number: executions[0].task for (number, _), executions in attempts.items()}.values()
    return {
        "runs": 1,
        "steps": len(tasks),
        "steps in graphs": len(tasks) if recipe.startswith("graphs") else 0,
        "steps of detached runs": len(tasks) if recipe.endswith("local") else 0,
        "steps encrypted": len(tasks) if is_secret(recipe) else 0,
        "steps with concurrency=": sum(task in CAPS for task in tasks),
        "steps with needs=": sum(task in NEEDS for task in tasks),
    }


def _check_run(app, run, recipe, attempts):
    """False for a run that ended in the clear error of a step whose worker was lost three times."""
    assert not run.open, "It is stuck."
    connection = app._engine.connection
    spec, reader = spec_of(recipe), connection.reader(run.id)
    if run.failed:
        failed = [number for number, step in reader.outline().steps.items() if step.state == plan.FAILURE]
        records = connection.store.records(run.id, failed)
        if lost := [record for record in records if reader.summary(record).startswith("WorkerLostError")]:
            assert all(record.losses == 2 for record in lost)
            return False
    head = reader.record(run.head)
    runs = verify(spec, handle_for(app, Place(connection, run.id, run.head), head.flags, head.call))
    expected = Counter({label[: traces.LABEL_LENGTH]: count for label, count in runs.items()})
    ran = Counter(executions[0].label for executions in attempts.values())
    for label in labels_of_inputs(spec) - runs.keys():  # an input may have started before its users were skipped
        del ran[label]
    assert ran == expected, f"Too often: {ran - expected}. Too seldom: {expected - ran}."
    return True


def _was_lost(ground, execution, last):
    """A frozen worker goes on with its step as it wakes, so its execution may be the later one."""
    losses = ground.losses[execution.executor] + ground.losses[plain_name(execution.worker)]
    return any(since <= last and execution.began <= until + ground.lease for since, until in losses)


def _check_limits(ground, executions):
    """A step that was taken from a lost worker may have gone on there, so a cap counts only those that ran once."""
    assert not (exceeded := list(ground.folder.glob("exceeded-*"))), exceeded
    local = {run for recipe, run, _ in sends(ground) if recipe.endswith("local")}
    attempts, changes = defaultdict(list), defaultdict(list)
    for file in (ground.folder / "capped").iterdir():
        for task, run, number, retries, moment, change in map(str.split, file.read_text().splitlines()):
            if run in executions and len(executions[run][number, retries]) == 1:
                attempts[task, run, number, retries].append((float(moment), int(change)))
    for (task, run, *_), trace in attempts.items():
        if len(trace) == 2:
            changes[task, run in local] += trace  # each store has its own count
    for (task, _), trace in changes.items():
        assert max(itertools.accumulate(change for _, change in sorted(trace))) <= CAPS[task], task


def check_encryption(ground):
    """This ends Redis, and reads its files. That it finds the open label shows that it would find the other."""
    ground.redis.kill()  # or it might replace its files meanwhile
    written = b"".join(file.read_bytes() for file in ground.redis.folder.glob("appendonly*/*"))
    assert SECRET_LABEL.encode() not in written
    labels = {execution.label for execution in traces.read_all(ground.folder)}
    assert OPEN_LABEL.encode() in written or OPEN_LABEL[: traces.LABEL_LENGTH] not in labels


def left_after_expiry(ground):
    """What the store still holds a year from now."""

    def later():
        return time.time() + 365 * 86400

    def expire(store):
        with contextlib.closing(store), mock.patch.object(blobs, "ABANDONED", 0):
            rate_limits.declare(store, dict.fromkeys(CAPS, 0), rate_limits.CAP)  # those are meant to last
            store.retire("anyone")  # which is when a killed writer's files are looked for
            while store.tidy(lambda owner: True):
                pass

    if ground.redis:
        expire(RedisStore(ground.redis.url, ground.fleet.settings["key_prefix"], later))
        return lasting_keys(ground.redis.url)
    folders = [ground.disk.folder / "store", *local_stores(ground)]
    for folder in folders:
        expire(SQLiteStore(folder, later))
    return [left for folder in folders for left in rows_and_files(folder)]


def lasting_keys(url):
    with redis.Redis.from_url(url) as client:
        lasting = [key.decode() for key in client.scan_iter(count=1000) if client.ttl(key) == -1]
    return [key for key in lasting if not key.endswith((":/format", ":/entries:amqp"))]


def rows_and_files(folder, besides=()):
    with connect(folder) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        used = [name for name in tables - {*besides} if database.execute(f"SELECT 1 FROM {name}").fetchone()]
    return used + [file.name for file in folder.glob("blobs/*")]
