"""Real `nbtasks worker` processes.

    with Fleet("redis", tmp_path) as fleet:      # or "sqlite", or "rabbitmq" (with Redis)
        worker = fleet.worker("-Q", "heavy")     # has the tasks of tests/tasks.py; app=None starts it with no -A
        app = fleet.app()
        assert app.send_task("add", [1, 2], queue="heavy").get(60) == 3

A fleet starts its own servers unless it is given some. Fleets that share servers do not see each other.
"""

import contextlib
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from nbtasks import App
from nbtasks.control.control import plain_name
from nbtasks.core import current
from tests.support import eventually
from tests.support.servers import RabbitServer, RedisServer

KINDS = ("sqlite", "redis", "rabbitmq")
ROOT = Path(__file__).parents[2]
PROJECT = "tests.support.project"


class Process:
    """A running `nbtasks` command, with all that it prints in `log`."""

    def __init__(self, name, words, environment, log, cwd):
        self.name, self._log = name, log
        with open(log, "wb") as file:
            command = [sys.executable, "-m", "nbtasks", *map(str, words)]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment, cwd=cwd
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def signal(self, number=signal.SIGTERM):
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait(60)

    def kill(self):
        """Its executors end with it."""
        self.process.kill()
        self.process.wait()


class Fleet:
    """`settings` go to its apps and, through `environment`, to its commands."""

    def __init__(self, kind, folder, *, redis=None, rabbit=None, **settings):
        self.kind, self.folder = kind, Path(folder)
        self._stack = contextlib.ExitStack()
        self._watcher = None
        with self._stack:
            if kind == "sqlite":
                where = {"broker_url": f"sqlite:///{self.folder / 'store'}"}
            else:
                self.redis = redis or self._stack.enter_context(RedisServer())
                where = {"broker_url": self.redis.url, "key_prefix": uuid.uuid4().hex[:12]}
            if kind == "rabbitmq":
                self.rabbit = rabbit or self._stack.enter_context(RabbitServer())
                where.update(broker_url=self.rabbit.url, result_backend=self.redis.url)
            self._stack = self._stack.pop_all()
        self.settings = where | settings

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self._stack.close()

    def environment(self, **settings):
        """For a process that is to use this fleet. A setting given as None is left out."""
        named = {f"NBTASKS_{name.upper()}": value for name, value in (self.settings | settings).items()}
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        return {name: str(value) for name, value in (os.environ | named | {"PYTHONPATH": path}).items() if value}

    def app(self, main="project", **settings):
        """It becomes the current app, until the fleet is closed."""
        app = App(main, **self.settings | settings)
        self._stack.callback(_let_go, app)
        return app

    def start(self, *words, name=None, cwd=None, **settings):
        """Start any `nbtasks` command."""
        log = self.folder / f"{uuid.uuid4().hex}.log"
        process = Process(name, words, self.environment(**settings), log, cwd or self.folder)
        self._stack.callback(self._stop, process)
        return process

    def worker(self, *options, app=PROJECT, concurrency=1, name=None, cwd=None, **settings):
        """Start a worker, and wait until the store lists it."""
        name = name or f"w{uuid.uuid4().hex[:6]}"
        words = [*(["-A", app] if app else []), "worker", "-n", name, "-c", concurrency, *options]
        worker = self.start(*words, name=name, cwd=cwd, **settings)

        def is_listed():
            assert worker.process.poll() is None, worker.log
            return any(f'"pid": {worker.pid},' in each.info for each in self.store.workers())

        eventually(is_listed)
        return worker

    @property
    def store(self):
        if not self._watcher:
            self._watcher = App("project", set_as_current=False, **self.settings)
            self._stack.callback(self._watcher.close)
        return self._watcher._engine.connection.store

    def names(self):
        return sorted(plain_name(worker.id) for worker in self.store.workers())

    def _stop(self, process):
        """Two signals that are not merged into one, so that it stops now and clears away its files."""
        for number in signal.SIGTERM, signal.SIGINT:
            process.signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.process.wait(10)
        process.kill()


def _let_go(app):
    app.close()
    if current.latest_app is app:
        current.latest_app = None
