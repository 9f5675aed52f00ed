"""The servers, workers and senders that the harness starts. Faults are aimed at these and at nothing else."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict

import psutil

from nbtasks.control.control import plain_name
from nbtasks.core.needs import VISIBLE_GPUS, to_text
from tests.faults import traces
from tests.faults.limited_tasks import CAPACITY
from tests.faults.rigging import Disk, Proxy
from tests.support.servers import RabbitServer, RedisServer
from tests.support.workers import Fleet

WORKERS, EXECUTORS = 3, 2
# A leak shows only in a long life, so this worker's supervisor and its first executor are never killed. It alone has
# GPUs, since each new worker would spend its short life starting executors for them.
VETERAN = "w0"
AT_WORK = 0.2  # seconds: an executor whose last step began this long before anyone's latest is taken for idle
# Redis writes each change before it replies, which is all that a kill calls for. The audit reads what it wrote.
REDIS_OPTIONS = "--appendonly yes --appendfsync no --auto-aof-rewrite-min-size 8mb --rdbcompression no"


class Ground:
    def __init__(self, kind, folder, seed, lease, megabytes):
        self.kind, self.folder, self.seed, self.lease = kind, folder, seed, lease
        self.workers, self.logs, self.sender, self.proxies, self.servers = [], [], None, [], []
        self.busy = set()  # what a fault that is still going on has hold of
        self.losses = defaultdict(list)  # by executor's pid or worker's name: from when until when
        self._serials = itertools.count()
        for name in "traces", "ledgers", "capped", "locks":
            (folder / name).mkdir()
        self.tail = traces.Tail(folder)
        with contextlib.ExitStack() as self._stack:
            self.disk = self._closing(Disk(folder / "disk", megabytes))
            self.temporary = self.disk.folder / "tmp"
            self.temporary.mkdir()
            self.redis = self._serve(RedisServer(options=REDIS_OPTIONS.split())) if kind != "sqlite" else None
            self.rabbit = self._serve(RabbitServer()) if kind == "rabbitmq" else None
            secret = {"secret": os.urandom(24).hex()} if self.redis else {}
            self.fleet = self._closing(Fleet(kind, self.disk.folder, redis=self.redis, rabbit=self.rabbit, **secret))
            self._stack.callback(self._kill_all)
            self.environment = self.fleet.environment(worker_lease=lease, **self._through_proxies())
            self.environment.update(TMPDIR=str(self.temporary), NBTASKS_HOME=str(self.disk.folder / "home"))
            self.environment.pop(VISIBLE_GPUS, None)
            self._stack = self._stack.pop_all()

    def _closing(self, thing):
        return self._stack.enter_context(contextlib.closing(thing))

    def _serve(self, server):
        self.servers.append(self._stack.enter_context(server))
        self.proxies.append(self._closing(Proxy(server.port)))
        return server

    def _through_proxies(self):
        return {
            name: url.replace(f":{server.port}/", f":{proxy.port}/")
            for server, proxy in zip(self.servers, self.proxies, strict=True)
            for name, url in self.fleet.settings.items()
            if url == server.url
        }

    def close(self):
        self._stack.close()

    def _start(self, *words, **environment):
        self.logs.append(self.folder / f"{len(self.logs)}.log")
        with open(self.logs[-1], "wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command = [sys.executable, "-m", *map(str, words)]
            process = psutil.Popen(command, cwd=self.folder, env=self.environment | environment, **streams)
        process.log = self.logs[-1]
        return process

    def staff(self, sending=True):
        """Replace those that were killed. Nothing else may end one, but a store that is away as a worker starts."""
        for process in filter(None, [*self.workers, self.sender]):
            said = process.log.read_text() if process.poll() not in (None, -signal.SIGKILL) else None
            assert said is None or (said.count("\n") == 1 and "for now" in said), f"It ended by itself:\n{said}"
        self.workers = [worker for worker in self.workers if worker.returncode is None]
        while len(self.workers) < WORKERS:
            self._start_worker(f"w{next(self._serials)}")
        if sending and not self.sender:
            self.sender = self._start("tests.faults.sender", self.seed)

    def _start_worker(self, name):
        capacity = to_text(CAPACITY if name == VETERAN else CAPACITY | {"gpu": 0})
        options = "-n", name, "-c", EXECUTORS, "--capacity", capacity, "-l", "warning"
        self.workers.append(self._start("nbtasks", "-A", "tests.faults.project", "worker", *options))
        self.workers[-1].worker_name = name

    def at_work(self):
        """The last executions of the executors that are running steps, or were when the store went away."""
        latest = self.tail.latest
        newest = max((execution.began for execution in latest.values()), default=0)
        for pid in [pid for pid, execution in latest.items() if execution.began < newest - AT_WORK]:
            del latest[pid]
        return list(latest.values())

    def workers_at_work(self):
        names = {plain_name(execution.worker) for execution in self.at_work()}
        return [worker for worker in self.workers if worker.worker_name in names and worker not in self.busy]

    def process(self, pid):
        """None if it has ended, or is not one of this ground's."""
        with contextlib.suppress(OSError, psutil.Error):
            if os.readlink(f"/proc/{pid}/cwd") == str(self.folder):
                return psutil.Process(pid)
        return None

    def processes(self):
        """All that are at work in its folder, whoever their parent is by now."""
        return [process for process in map(self.process, psutil.pids()) if process]

    def note_loss(self, process, since, until):
        self.losses[getattr(process, "worker_name", process.pid)].append((since, until))

    def kill(self, *processes):
        began = time.time()
        send(processes, signal.SIGKILL)
        for process in processes:
            self.note_loss(process, began, time.time())  # and no longer, since its process id will be used again
            self.tail.latest.pop(process.pid, None)

    def _kill_all(self):
        started = [process for process in [*self.workers, self.sender] if process]
        send(started + self.processes(), signal.SIGKILL)
        for process in started:
            process.wait()


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process.send_signal(process, number)
