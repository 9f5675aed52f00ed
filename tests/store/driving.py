"""Plans built by hand, and a caller that plays sender and executor against a store."""

import json
import time

import pytest

from nbtasks.core.plan import JOIN, NO_STEP, SUCCESS, Plan, Step
from nbtasks.store.records import STATES, ClaimRequest, NewRun, Outcome

DAY = 86400.0
MANY = ClaimRequest(["default"], {}, 500)
ONE = ClaimRequest(["default"], {})

with_owners = pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)  # a broker's runs have none


class Clock:
    """Real time, which a test can push forward."""

    ahead = 0.0

    def __call__(self):
        return time.time() + self.ahead


def step(*next, task="add", waits=0, source=NO_STEP, queue="default", priority=5, args=b"[]", **options):
    return Step(task, "{}", args, queue, priority, source, waits, list(next), **options)


def join(*next, waits, **options):
    return step(*next, task="", waits=waits, flags=JOIN, **options)


def chain(length):
    return [step(*range(n + 1, length)[:1], waits=min(n, 1), source=n - 1) for n in range(length)]


def fan(width):
    """One step, then `width` side by side, then their join."""
    members = [step(width + 1, waits=1, source=0) for _ in range(width)]
    return [step(*range(1, width + 1)), *members, join(waits=width)]


def outcome(claim, state=SUCCESS, value=b"1", **options):
    return Outcome(claim.run, claim.number, claim.token, state, value, **options)


class Driver:
    def __init__(self, store):
        self.store = store
        store.heartbeat("worker", "{}", ["a", "b"], 10)

    def send(self, steps, run="r", *, owner="", keep=(DAY, 30 * DAY), **options):
        self.store.submit(NewRun(run, "name", owner, '{"c": 1}', *keep), Plan(steps, len(steps) - 1, **options))

    def claim(self, holder="a", request=ONE):
        [claim] = self.store.finish_and_claim(holder, [], request)
        return claim

    def finish(self, claim, *how, holder="a", **options):
        self.store.finish_and_claim(holder, [outcome(claim, *how, **options)])
        while self.store.drain():
            pass

    def do(self, *how, **options):
        """Claim the next step and finish it."""
        claim = self.claim()
        self.finish(claim, *how, **options)
        return claim

    def work(self, request=MANY):
        """Run everything that can run, and return the claims in order."""
        done, claims = [], []
        while True:
            claims = self.store.finish_and_claim("a", [outcome(claim) for claim in claims], request)
            if not claims and not self.store.drain():
                break
            done += claims
        if self.store.finish_and_claim("a", [], request):  # the last piece of deferred work queued more
            done += self.work(request)
        return done

    def states(self, run="r"):
        return [shape.state for shape in self.store.shapes(run, 0, self.store.run(run).size).values()]

    def record(self, number, run="r"):
        return self.store.records(run, [number])[0]

    def counts(self, run="r"):
        found = self.store.run(run)
        return found.total, found.open, found.failed

    def logged(self, number, run="r"):
        """The states that the log gives a step."""
        flat = [n for event in self.store.events(run, 0) if event.kind == STATES for n in json.loads(event.data)]
        return [state for which, state in zip(flat[::2], flat[1::2], strict=True) if which == number]

    def tidy(self, gone=False):
        while self.store.tidy(lambda owner: gone):
            pass
