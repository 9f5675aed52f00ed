"""A process that sends random canvases and waits for them, until it is killed. SIGUSR1 makes it die within a send.

Its ledger has a line "RECIPE RUN" before each send, and "sent" after one that has returned.
"""

import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import time

from nbtasks import App
from nbtasks.exceptions import ChordError, StoreUnavailableError, WorkerLostError
from nbtasks.store.pieces import PIECE
from nbtasks.store.sqlite.runs.sending import AT_ONCE
from tests.faults import capped
from tests.support.canvas_tasks import build
from tests.support.canvases import EVERYTHING, random_spec

BACKLOG = 200


def spec_of(recipe):
    """A recipe is "seed:width". Some canvases pass a large value around, and a wide one is written in pieces."""
    rng, width = random.Random(recipe), int(recipe.rpartition(":")[2])
    spec = random_spec(rng, size=rng.choice([5, 14, 40]))
    if width:
        members = [{"kind": "call", "label": f"w{number}"} for number in range(width)]
        return {"kind": "chord", "parts": members, "body": {"kind": "call", "label": "all"}, "allow_failures": False}
    if rng.random() < 0.3:  # members added to one group come in the order in which their steps finish
        features = [feature for feature in EVERYTHING if feature != "add"]
        return {"kind": "group", "parts": [random_spec(rng, features) for _ in range(rng.randint(2, 20))]}
    if rng.random() < 0.03:
        large = {"kind": "call", "label": "large" + "." * rng.choice([40_000, 300_000])}
        return {"kind": "chain", "parts": [large, random_spec(rng, size=5)]}
    return spec


def die_at_some_write(rng, chance):
    def watch(frame, event, function):
        writes = event == "c_return" and function.__name__ in ("execute", "executemany", "sendall", "write")
        if writes and rng.random() < chance:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def main(seed):
    rng, doomed, waiting = random.Random(seed), [], collections.deque(maxlen=BACKLOG)
    signal.signal(signal.SIGUSR1, lambda *_: doomed.append(True))
    app = App("project")
    in_pieces = (AT_ONCE if app._engine.address.folder else PIECE) + 50
    with open(f"ledgers/{os.getpid()}", "w", buffering=1) as ledger:
        for count in itertools.count():
            width = in_pieces if doomed and rng.random() < 0.25 else 1200 if rng.random() < 0.001 else 0
            recipe = f"{seed}.{count}:{width}"
            with contextlib.suppress(StoreUnavailableError, TimeoutError):
                parcel = app._engine.sender().prepare(build(spec_of(recipe), os.devnull))
                ledger.write(f"{recipe} {parcel.run.id}\n")
                if doomed:
                    die_at_some_write(rng, rng.choice([0.1, 0.3]))
                try:
                    app._engine.sender().submit(parcel)
                finally:
                    sys.setprofile(None)
                ledger.write("sent\n")
                waiting.append(app._engine.sender().handle(parcel))
                if count % 8 == 0 and not doomed:
                    capped.send_some(app, rng)
                time.sleep(0.01)
                while not doomed and sum(app._engine.connection.store.queues().values()) > BACKLOG:
                    time.sleep(0.05)
                if len(waiting) > 10 and count % 3 == 0:
                    result = waiting.popleft().get(0.02, propagate=False)
                    assert type(result) in (list, type(None), ValueError, ChordError, WorkerLostError), result


if __name__ == "__main__":
    main(sys.argv[1])
