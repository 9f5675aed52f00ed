"""A local executor takes on the folder, environment and receivers of each run's sender."""

import contextlib
import importlib
import importlib.machinery
import os
import pickle
import sys
import threading
import time
from typing import Any

from nbtasks import signals
from nbtasks.app import App
from nbtasks.codec.sources import user_file
from nbtasks.core.run_context import read_context
from nbtasks.core.settings import HIDDEN, SETTINGS, Settings
from nbtasks.local.environment import SenderEnvironment
from nbtasks.tasks.discovery import set_up_django
from nbtasks.worker.base_class import SendersBaseClass
from nbtasks.worker.logs import ExecutorLogging
from nbtasks.worker.modules import is_from_a_snapshot
from nbtasks.worker.step_setup import StepSetup, follow_time_zone


class EnvironmentSwitcher:
    def __init__(
        self, app: App, fixed_environment: dict[str, str], began: float, setup: StepSetup, logs: ExecutorLogging
    ) -> None:
        self.base_class = SendersBaseClass(app)
        self._logs = logs
        self._settings = [app.conf]  # of each app that it has met
        self.began = began
        self._setup = setup
        self._fixed = fixed_environment  # such as the caps on threads, unless the sender has set them
        self._known: dict[str, SenderEnvironment] = {}
        self._arrived = threading.Condition()
        self._context = self._run = self._token = ""
        self._now: SenderEnvironment | None = None
        self._receivers: list[tuple[signals.Signal, Any, Any]] = []
        self._initialised: set[bytes] = set()
        self._files: dict[str, str] = {}  # of users' modules, by name
        self._modules_seen = 0

    def learn(self, token: str, environment: SenderEnvironment) -> None:
        with self._arrived:
            self._known[token] = environment
            self._arrived.notify_all()

    def enter(self, run: str, context: str) -> bool:
        """False if this process holds modules that are not the ones the run would import now."""
        if run != self._run or context != self._context:
            if context != self._context and (token := (read_context(context).environment or "")) != self._token:
                with self._arrived:
                    self._arrived.wait_for(lambda: token in self._known, 10)
                with self._setup.setting_up():
                    if not self._move(self._known[token]):
                        return False
                self._token = token
            if self._has_edited_modules():
                return False
            self._run, self._context = run, context
        return True

    def _users_modules(self) -> dict[str, str]:
        """Those that were imported from their files, and not from a snapshot."""
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            self._files = {
                name: file
                for name, module in list(sys.modules.items())
                if (file := user_file(module)) and not is_from_a_snapshot(module)
            }
        return self._files

    def _has_edited_modules(self) -> bool:
        for file in self._users_modules().values():
            with contextlib.suppress(OSError):
                status = os.stat(file)
                moments = status.st_ctime, status.st_mtime  # on Windows the first is when it was created
                if any(self.began < moment <= time.time() for moment in moments):
                    return True
        return False

    def _move(self, new: SenderEnvironment) -> bool:
        old, self._now = self._now, new
        if old and old.path != new.path:
            for name, file in self._users_modules().items():
                found = None if "." in name else importlib.machinery.PathFinder.find_spec(name, new.path)
                if found and found.origin != file:
                    return False
        sys.path[:] = new.path
        importlib.invalidate_caches()
        before = old.environment if old else dict(os.environ)
        for name in before.keys() - new.environment.keys() - self._fixed.keys():
            os.environ.pop(name, None)
        for name, value in new.environment.items():
            if before.get(name) != value and name != "MPLBACKEND":  # a kernel's backend needs a kernel
                os.environ[name] = value
        follow_time_zone()
        self._setup.move_to(new.folder)
        with contextlib.suppress(OSError):  # the step then fails, and says why
            os.chdir(new.folder)
        for settings in self._settings:
            self.configure(settings)
        set_up_django()
        self.base_class.learn(*new.task_class)
        self._connect_receivers(new)
        return True

    def configure(self, conf: Settings) -> None:
        """Give an app the sender's settings, which may have been changed since its module was imported."""
        if not any(conf is known for known in self._settings):
            self._settings.append(conf)
        settings = {
            name: setting.default for name, setting in SETTINGS.items() if name not in (*HIDDEN, "beat_schedule")
        }
        for name, data in self._now.settings.items() if self._now else ():
            with contextlib.suppress(Exception):  # it then fails, with its own message, where it is used
                settings[name] = pickle.loads(data)
        conf.update(settings)

    def _connect_receivers(self, new: SenderEnvironment) -> None:
        for signal, receiver, sender in self._receivers:
            signal.disconnect(receiver, sender)
        self._receivers = []
        for name, data in new.receivers:
            signal = getattr(signals, name)
            receiver, sender = pickle.loads(data)
            self._receivers.append((signal, signal.connect(receiver, sender), sender))
            if signal is signals.worker_process_init and data not in self._initialised:
                self._initialised.add(data)
                signal.send_to(receiver, None)
            elif signal is signals.setup_logging and data not in self._initialised:
                self._initialised.add(data)
                with self._logs.left_to_receivers() as details:
                    signal.send_to(receiver, None, **details)
