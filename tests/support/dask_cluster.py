"""A real Dask cluster on loopback: a scheduler and workers, each a process of its own, in a folder of their own."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import distributed

from tests.support import ROOT, eventually


class DaskCluster:
    """A context manager. Workers have no nanny, so one that is killed stays dead, as a batch job does."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.workers = {}
        self._numbers = itertools.count()
        described = self.folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", described)
        eventually(lambda: described.exists() and described.read_text().rstrip().endswith("}"))
        self.address = json.loads(described.read_text())["address"]
        self.client = distributed.Client(self.address, set_as_default=False)

    def _start(self, command, *arguments, **environment):
        arguments = [*arguments, "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), **environment}
        with open(self.folder / "log", "a") as log:
            return subprocess.Popen(
                [sys.executable, "-m", f"distributed.cli.dask_{command}", *map(str, arguments)],
                cwd=self.folder,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def start_worker(self, *arguments, threads=2, **environment):
        """Returns its name at once. `wait_for_workers` waits until it has joined."""
        name = f"worker-{next(self._numbers)}"
        options = ["--no-nanny", "--nthreads", threads, "--name", name, "--local-directory", self.folder / "scratch"]
        self.workers[name] = self._start("worker", self.address, *options, *arguments, **environment)
        return name

    def addresses(self):
        return {worker["name"]: address for address, worker in self.client.scheduler_info(-1)["workers"].items()}

    def wait_for_workers(self):
        eventually(lambda: self.addresses().keys() == self.workers.keys())

    def kill_worker(self, name):
        process = self.workers.pop(name)
        process.kill()
        process.wait()

    def worker_above(self, pid):
        """The name of the worker that started this executor."""
        import psutil

        parent = psutil.Process(pid).ppid()
        return next(name for name, process in self.workers.items() if process.pid == parent)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.client.close()
        for name in list(self.workers):
            self.kill_worker(name)
        self.scheduler.kill()
        self.scheduler.wait()
