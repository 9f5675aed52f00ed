"""The faults. Each does its harm, yields for how long it lasts, and then undoes it.

One that finds nothing to hit returns without yielding, and is not counted.
"""

import contextlib
import signal
import threading
import time

import apsw
import psutil
import redis

from tests.faults.ground import family, send
from tests.store.inspecting import connect


def _free_worker(ground, rng):
    free = [worker for worker in ground.workers if worker not in ground.busy and len(family(worker)) > 1]
    return rng.choice(free) if free else None


@contextlib.contextmanager
def _holding(ground, thing):
    ground.busy.add(thing)
    yield
    ground.busy.remove(thing)


def kill_an_executor(ground, rng):
    if (worker := _free_worker(ground, rng)) and (executors := family(worker)[1:]):
        ground.kill(rng.choice(executors))
        yield 0


def kill_a_supervisor(ground, rng):
    if worker := _free_worker(ground, rng):
        ground.kill(worker)
        yield 0


def kill_a_whole_worker(ground, rng):
    if worker := _free_worker(ground, rng):
        ground.kill(*family(worker))
        yield 0


def _is_sending(ground):
    return "sender" not in ground.busy and (ground.folder / "ledgers" / str(ground.sender.pid)).exists()


def kill_a_sender(ground, rng):
    if _is_sending(ground):
        ground.kill(ground.sender)
        ground.sender.wait()
        yield 0


def kill_a_sender_within_a_send(ground, rng):
    if _is_sending(ground):
        with _holding(ground, "sender"):
            send([sender := ground.sender], signal.SIGUSR1)
            while sender.poll() is None:
                yield 0.05


def freeze_a_worker(ground, rng):
    if worker := _free_worker(ground, rng):
        with _holding(ground, worker):
            began = time.time()
            send([worker], signal.SIGSTOP)  # first, so that it starts no executor unseen
            send(frozen := family(worker), signal.SIGSTOP)
            yield ground.lease * rng.uniform(1.2, 2)
            send(frozen, signal.SIGCONT)
            ground.losses[worker.pid].append((began, time.time()))


def freeze_everything(ground, rng):
    """As a laptop's sleep does, and no excuse for running a step again."""
    if ground.busy.isdisjoint(ground.servers):
        others = [process for process in (*ground.workers, ground.sender) if process not in ground.busy]
        frozen = [member for process in others for member in family(process)]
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


def cut_connections(ground, rng):
    rng.choice(ground.proxies).cut()
    yield 0


def cut_before_a_reply(ground, rng):
    rng.choice(ground.proxies).replies_to_lose = rng.randint(1, 6)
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


# How often each comes, against the others.
ANYWHERE = {
    kill_an_executor: 40,
    kill_a_supervisor: 5,
    kill_a_whole_worker: 5,
    kill_a_sender: 3,
    kill_a_sender_within_a_send: 7,
    freeze_a_worker: 5,
    freeze_everything: 2,
}
WITH_REDIS = ANYWHERE | {restart_redis: 4, fill_redis: 4, cut_connections: 12, cut_before_a_reply: 25}
FAULTS = {"sqlite": ANYWHERE | {fill_the_disk: 6}, "redis": WITH_REDIS, "rabbitmq": WITH_REDIS | {restart_rabbitmq: 1}}
