"""The servers, workers and senders that the harness starts. Faults are aimed at these and at nothing else."""

import contextlib
import itertools
import math
import signal
import subprocess
import sys
import time
from collections import defaultdict

import psutil

from tests.faults.rigging import Disk, Proxy
from tests.support.servers import RabbitServer, RedisServer
from tests.support.workers import Fleet

WORKERS, EXECUTORS = 3, 2


class Ground:
    def __init__(self, kind, folder, seed, lease, megabytes):
        self.kind, self.folder, self.seed, self.lease = kind, folder, seed, lease
        self.workers, self.logs, self.sender, self.proxies, self.servers = [], [], None, [], []
        self.busy = set()  # what a fault that is still going on has hold of
        self.losses = defaultdict(list)  # by process id: when it was killed or frozen, and until when
        self._serials = itertools.count()
        for name in "traces", "ledgers", "capped":
            (folder / name).mkdir()
        with contextlib.ExitStack() as self._stack:
            self.disk = self._closing(Disk(folder / "disk", megabytes))
            self.temporary = self.disk.folder / "tmp"
            self.temporary.mkdir()
            self.redis = self._serve(RedisServer(append_only=True)) if kind != "sqlite" else None
            self.rabbit = self._serve(RabbitServer()) if kind == "rabbitmq" else None
            self.fleet = self._closing(Fleet(kind, self.disk.folder, redis=self.redis, rabbit=self.rabbit))
            self._stack.callback(self._kill_all)
            self.environment = self.fleet.environment(worker_lease=lease, **self._through_proxies())
            self.environment["TMPDIR"] = str(self.temporary)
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
            options = "-n", f"w{next(self._serials)}", "-c", EXECUTORS, "-l", "warning"
            self.workers.append(self._start("nbtasks", "-A", "tests.faults.project", "worker", *options))
        if sending and (not self.sender or self.sender.returncode is not None):
            self.sender = self._start("tests.faults.sender", f"{self.seed}.{next(self._serials)}")

    def processes(self):
        return [member for process in filter(None, [*self.workers, self.sender]) for member in family(process)]

    def kill(self, *processes):
        for process in processes:
            self.losses[process.pid].append((time.time(), math.inf))
        send(processes, signal.SIGKILL)

    def _kill_all(self):
        send(self.processes(), signal.SIGKILL)
        for process in filter(None, [*self.workers, self.sender]):
            process.wait()

    def strays(self):
        """Processes that are at work in its folder, whoever their parent is by now."""
        everyone = psutil.process_iter(["cwd", "status"])
        return [it for it in everyone if it.info["cwd"] == str(self.folder) and it.info["status"] != "zombie"]


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process.send_signal(process, number)
