"""The faults. Each does its harm, yields for how long it lasts, and then undoes it.

Processes are hit while they run steps. One that finds nothing to hit returns without yielding, and is not counted.
"""

import contextlib
import signal
import threading
import time

import apsw
import psutil
import redis

from nbtasks.control.control import plain_name
from tests.faults import sender
from tests.faults.ground import VETERAN, family, send
from tests.store.inspecting import connect


def _mortal_worker(ground, rng):
    workers = [worker for worker in ground.workers_at_work() if worker.worker_name != VETERAN]
    return rng.choice(workers) if workers else None


def _mortal_executor(ground, rng):
    """Also of a detached run's workers."""
    executions = ground.at_work()
    for execution in rng.sample(executions, len(executions)):
        is_spared = plain_name(execution.worker) == VETERAN and execution.holder.endswith("/1")
        if not is_spared and (process := ground.process(execution.executor)):
            return process
    return None


@contextlib.contextmanager
def _holding(ground, thing):
    ground.busy.add(thing)
    yield
    ground.busy.remove(thing)


def kill_an_executor(ground, rng):
    if executor := _mortal_executor(ground, rng):
        ground.kill(executor)
        yield 0


def kill_an_executor_and_the_next_as_it_starts(ground, rng):
    executor, supervisor = _mortal_executor(ground, rng), None
    with contextlib.suppress(psutil.Error):
        supervisor = executor and executor.parent()
    if supervisor and ground.process(supervisor.pid):
        known = family(supervisor)
        ground.kill(executor)
        for _ in range(10):
            yield rng.uniform(0.02, 0.15)
            if starting := [process for process in family(supervisor) if process not in known]:
                ground.kill(starting[0])
                return


def stall_an_executor(ground, rng):
    """Its supervisor takes its batch apart meanwhile. This is no excuse for running a step again."""
    if (executor := _mortal_executor(ground, rng)) and executor not in ground.busy:
        with _holding(ground, executor):
            send([executor], signal.SIGSTOP)
            yield rng.uniform(0.03, 0.15)
            send([executor], signal.SIGCONT)


def kill_a_supervisor(ground, rng):
    if worker := _mortal_worker(ground, rng):
        ground.kill(worker)
        yield 0


def kill_a_whole_worker(ground, rng):
    if worker := _mortal_worker(ground, rng):
        ground.kill(*family(worker))
        yield 0


def _order(ground, order):
    if "sender" not in ground.busy:
        with _holding(ground, "sender"):
            file, draft = ground.folder / sender.ORDER, ground.folder / "draft"
            draft.write_text(order.__name__)
            draft.rename(file)
            while file.exists():
                yield 0.01


def kill_a_sender(ground, rng):
    return _order(ground, sender.die_at_any_moment)


def kill_a_sender_within_a_send(ground, rng):
    return _order(ground, sender.die_within_a_send)


def kill_a_kernel_with_detached_runs(ground, rng):
    return _order(ground, sender.die_with_detached_runs)


def _freeze(ground, rng, with_executors):
    if workers := ground.workers_at_work():
        with _holding(ground, worker := rng.choice(workers)):
            began = time.time()
            send([worker], signal.SIGSTOP)  # first, so that it starts no executor unseen
            send(frozen := family(worker) if with_executors else [worker], signal.SIGSTOP)
            yield ground.lease * rng.uniform(1.2, 2)
            send(frozen, signal.SIGCONT)
            ground.note_loss(worker, began, time.time())


def freeze_a_worker(ground, rng):
    return _freeze(ground, rng, with_executors=True)


def freeze_a_supervisor(ground, rng):
    """Its executors go on, with leases that have ended."""
    return _freeze(ground, rng, with_executors=False)


def freeze_everything(ground, rng):
    """As a laptop's sleep does, and no excuse for running a step again."""
    if ground.busy.isdisjoint(ground.servers):
        held = {member for worker in ground.workers if worker in ground.busy for member in family(worker)}
        frozen = [process for process in ground.processes() if process not in held]
        frozen += [member for server in ground.servers for member in family(psutil.Process(server.process.pid))]
        send(frozen, signal.SIGSTOP)
        time.sleep(ground.lease * 1.2)
        send(rng.sample(frozen, len(frozen)), signal.SIGCONT)
        yield 0


def _restart(ground, rng, server):
    if server not in ground.busy:
        with _holding(ground, server):
            server.kill()
            yield ground.lease * rng.choice([0, 0, 0.3, 1.2])
            (starting := threading.Thread(target=server.start)).start()
            while starting.is_alive():
                yield 0.05


def restart_redis(ground, rng):
    return _restart(ground, rng, ground.redis)


def restart_rabbitmq(ground, rng):
    return _restart(ground, rng, ground.rabbit)


def _working_proxy(ground, rng):
    server, proxy = rng.choice(list(zip(ground.servers, ground.proxies, strict=True)))
    return proxy if server.process and not proxy.replies_to_lose else None


def cut_connections(ground, rng):
    if proxy := _working_proxy(ground, rng):
        proxy.cut()
        yield 0


def cut_before_a_reply(ground, rng):
    if proxy := _working_proxy(ground, rng):
        proxy.replies_to_lose = rng.randint(1, 6)
        yield 0


def fill_the_disk(ground, rng):
    if ground.disk not in ground.busy:
        # An empty log has no old pages to write over, so that the very next change needs room.
        with connect(ground.disk.folder / "store") as database, contextlib.suppress(apsw.Error):
            database.set_busy_timeout(100)
            database.execute("PRAGMA wal_checkpoint(truncate)").fetchall()
        with _holding(ground, ground.disk), ground.disk.full([process.pid for process in ground.processes()]):
            yield ground.lease * rng.choice([0.2, 0.4, 1.2])


def fill_redis(ground, rng):
    if ground.redis not in ground.busy:
        with _holding(ground, ground.redis), redis.Redis.from_url(ground.redis.url) as client:
            client.config_set("maxmemory", 1)
            yield ground.lease * rng.choice([0.2, 0.4, 1.2])
            client.config_set("maxmemory", 0)


# How often each comes, against the others. Those that stop everything for a lease, or start much, are the rarest.
ANYWHERE = {
    kill_an_executor: 115,
    kill_an_executor_and_the_next_as_it_starts: 8,
    stall_an_executor: 120,
    kill_a_supervisor: 8,
    kill_a_whole_worker: 8,
    kill_a_sender: 60,
    kill_a_sender_within_a_send: 140,
    freeze_a_worker: 10,
    freeze_a_supervisor: 10,
    freeze_everything: 3,
}
WITH_REDIS = ANYWHERE | {restart_redis: 10, fill_redis: 15, cut_connections: 120, cut_before_a_reply: 300}
FAULTS = {
    "sqlite": ANYWHERE | {fill_the_disk: 20, kill_a_kernel_with_detached_runs: 10},
    "redis": WITH_REDIS,
    "rabbitmq": WITH_REDIS | {restart_rabbitmq: 1},
}
