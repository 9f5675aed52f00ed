"""A process that sends random canvases and waits for them, until it is killed.

The senders that faults kill are its forks, since starting Python would take most of a soak's time. The harness asks for
one by writing one of `ORDERS` to the file `order`, which is removed once that fork has died.

Each process has a ledger, with a line "RECIPE RUN" before each send, and "sent" after one that has returned.
"""

import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

from nbtasks import App
from nbtasks.exceptions import ChordError, StoreUnavailableError, WorkerLostError
from nbtasks.store.pieces import PIECE
from nbtasks.store.sqlite.runs.sending import AT_ONCE
from tests.faults.limited_tasks import CAPACITY
from tests.faults.recipes import KINDS, canvas_of, pick, spec_of

BACKLOG = 500  # queued steps
ORDER = Path("order")
LEFT_BEHIND = "left-behind"  # as a recipe: a run that is not detached, and that never starts


class Sender:
    def __init__(self, seed, apps):
        """`apps` has an app for each word that is to be in the recipes that it sends."""
        self.rng, self.seed, self.apps = random.Random(seed), seed, apps
        self._counts = itertools.count()
        self._ledger = open(f"ledgers/{os.getpid()}-{seed}", "w", buffering=1)  # noqa: SIM115

    def send(self, kind=None, around_submit=contextlib.nullcontext, **options):
        word = self.rng.choice(list(self.apps))
        recipe = f"{kind or pick(self.rng, KINDS)}:{self.seed}.{next(self._counts)}.{word}"
        self.apps[word].set_current()
        sender = self.apps[word]._engine.sender()
        canvas = canvas_of(spec_of(recipe) if kind != LEFT_BEHIND else {"kind": "call", "label": "never"})
        with contextlib.suppress(StoreUnavailableError):
            prepared = sender.prepare(canvas._sent_with(None, None, options))
            self._ledger.write(f"{recipe} {prepared.run.id}\n")
            with around_submit():
                sender.submit(prepared)
            self._ledger.write("sent\n")
            return sender.handle(prepared)
        return None


def die_within_a_send(seed, apps):
    sender = Sender(seed, apps)
    chance = sender.rng.choice([0.1, 0.3])

    def watch(frame, event, function):
        writes = event == "c_return" and function.__name__ in ("execute", "executemany", "sendall", "write")
        if writes and sender.rng.random() < chance:
            os.kill(os.getpid(), signal.SIGKILL)

    @contextlib.contextmanager
    def watched():
        sys.setprofile(watch)
        try:
            yield
        finally:
            sys.setprofile(None)

    in_pieces = (AT_ONCE if apps["open"]._engine.address.folder else PIECE) + 50
    while True:
        sender.send(in_pieces if sender.rng.random() < 0.1 else "one", watched)


def die_at_any_moment(seed, apps):
    sender = Sender(seed, apps)
    signal.setitimer(signal.ITIMER_REAL, sender.rng.uniform(0.001, 0.03))  # with no handler, it ends as by SIGKILL
    while True:
        sender.send("one" if sender.rng.random() < 0.9 else None)


def die_with_detached_runs(seed, apps):
    """As a notebook's kernel, with local workers and a store of their own."""
    del os.environ["NBTASKS_BROKER_URL"]
    sender = Sender(seed, {"local": App("project", worker_concurrency=2, worker_capacity=CAPACITY)})
    sender.send(LEFT_BEHIND, countdown=86400)
    for _ in range(4):
        sender.send(detach=True)
    signal.setitimer(signal.ITIMER_REAL, sender.rng.uniform(0.001, 0.5))
    sender.send(detach=True)
    time.sleep(60)


ORDERS = {order.__name__: order for order in (die_within_a_send, die_at_any_moment, die_with_detached_runs)}


def obey(seed, apps):
    order, pid = ORDERS[ORDER.read_text()], os.fork()
    if not pid:
        try:
            order(seed, apps)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    assert -os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (signal.SIGKILL, signal.SIGALRM)
    ORDER.unlink()


def main(seed):
    # Its receiver goes to local workers with a send. Tests that import this module must not get it.
    import tests.faults.project  # noqa: F401

    apps = {"open": App("project", secret=None)}
    if not apps["open"]._engine.address.folder:
        apps["secret"] = App("project")
    sender, waiting, forks = Sender(seed, apps), collections.deque(maxlen=BACKLOG), itertools.count()
    while True:
        if ORDER.exists():
            obey(f"{seed}-{next(forks)}", apps)
        with contextlib.suppress(StoreUnavailableError, TimeoutError):
            if sum(apps["open"]._engine.connection.store.queues().values()) > BACKLOG:
                time.sleep(0.05)
                continue
            if handle := sender.send():
                waiting.append(handle)
            if len(waiting) > 10 and sender.rng.random() < 0.3:
                result = waiting.popleft().get(0.005, propagate=False)
                assert type(result) in (list, type(None), ValueError, ChordError, WorkerLostError), result


if __name__ == "__main__":
    main(sys.argv[1])
