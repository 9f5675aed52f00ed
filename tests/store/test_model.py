"""Random calls, late and repeated ones too, leave every store as they leave a small model."""

import itertools
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as explore

from nbtasks.core import plan as p
from nbtasks.core.plan import DELAYED, FAILURE, QUEUED, REVOKED, STARTED, SUCCESS, WAITING, Plan
from nbtasks.exceptions import StoreUnavailableError
from nbtasks.store.records import ACTIVE, CANCELLED, PAUSED, Change, ClaimRequest, Growth, SharingRequest
from tests.store.driving import Driver, outcome, step

ROLES = [(0, p.NO_CAUSE)] * 3 + [
    (p.JOIN, p.NO_CAUSE),
    (p.ERRBACK, 0),
    (p.ERRBACK, 1),
    (0, 0),
    (p.HAS_NEEDS, p.NO_CAUSE),
]
NODES = st.tuples(st.sampled_from(ROLES), st.integers(0, 1), st.sets(st.integers(0, 5), max_size=2))
ENDINGS = st.sampled_from([SUCCESS, FAILURE, WAITING, QUEUED, DELAYED, REVOKED])
HOLDERS = st.sampled_from("ab")
SERIALS = itertools.count(1)
LANES = "default", "default\tgpu=1"
PICKS = st.integers(0, 50)


@dataclass
class Node:
    before: set = field(default_factory=set)
    flags: int = 0
    floor: int = p.NO_CAUSE
    priority: int = 5
    state: int = WAITING
    cause: int = p.NO_CAUSE
    token: int = 0
    holder: str = ""


class Model:
    """Has no counters: a step is settled once all before it have ended."""

    def __init__(self, nodes):
        self.nodes, self.status = nodes, ACTIVE
        self.settle()

    def numbers(self, *states):
        return [number for number, node in enumerate(self.nodes) if node.state in states]

    def queued_in(self, lane):
        """Their priorities, best first."""
        queued = [self.nodes[number] for number in self.numbers(QUEUED)]
        return sorted(node.priority for node in queued if LANES[bool(node.flags & p.HAS_NEEDS)] == lane)

    def settle(self):
        for number in self.numbers(WAITING):
            node = self.nodes[number]
            before = [self.nodes[other] for other in node.before]
            if all(other.state >= SUCCESS for other in before):
                cause = min([p.NO_CAUSE, *(other.cause for other in before)])
                node.state, node.cause = p.settle(number, node.flags, node.floor, cause)
                return self.settle()

    def revoke(self, numbers):
        for number in numbers:
            self.nodes[number].state, self.nodes[number].cause = REVOKED, ~number

    def save(self, it):
        node = self.nodes[it.number]
        if (node.state, node.token) != (STARTED, it.token):
            return
        if node.flags & p.TO_PRUNE:
            node.state, node.cause = p.PRUNED, p.LEFT_OUT
            return
        if node.flags & p.DOOMED or (self.status == CANCELLED and (it.state < SUCCESS or it.growths)):
            return self.revoke([it.number])
        for growth in it.growths:
            self.nodes[growth.first].state = self.nodes[growth.head].state = WAITING
            self.nodes[growth.target].before.add(growth.head)
            self.nodes[growth.target].flags |= p.REPLACED if growth.target == it.number else p.GREW
        node.state, node.cause = it.state, it.number if it.state > SUCCESS else p.NO_CAUSE


class Machine(RuleBasedStateMachine):
    def __init__(self, store, clock, run):
        super().__init__()
        self.store, self.clock, self.run, self.drive = store, clock, run, Driver(store)
        self.claims, self.sent = [], []

    @initialize(drawn=st.lists(NODES, min_size=1, max_size=7))
    def send(self, drawn):
        nodes = [Node({b for b in before if b < n}, *role, rank) for n, (role, rank, before) in enumerate(drawn)]
        self.steps = [
            step(*(m for m, other in enumerate(nodes) if n in other.before), waits=len(it.before), flags=it.flags,
                 floor=it.floor, priority=it.priority, needs="gpu=1" if it.flags & p.HAS_NEEDS else "")
            for n, it in enumerate(nodes)
        ]  # fmt: skip
        self.drive.send(self.steps, self.run)
        self.model = Model(nodes)
        self.claim("a", 2)

    @rule(holder=HOLDERS, size=st.integers(1, 3), lane=st.sampled_from(LANES))
    def claim(self, holder, size, lane="default"):
        self.clock.ahead += 100
        nodes, claims = self.model.nodes, self.store.finish_and_claim(holder, [], ClaimRequest([lane], {}, size))
        held = [number for number in self.model.numbers(STARTED) if nodes[number].holder == holder]
        if held:
            assert sorted(claim.number for claim in claims) == held
            return
        for number in self.model.numbers(DELAYED):
            nodes[number].state = QUEUED
        waiting = self.model.queued_in(lane)
        best = [priority for priority in waiting if priority == waiting[0]][:size]
        assert [claim.priority for claim in claims] == best
        for claim in claims:
            node = nodes[claim.number]
            assert (node.state, node.token + 1) == (QUEUED, claim.token)
            node.state, node.token, node.holder = STARTED, claim.token, holder
        self.claims += claims

    @precondition(lambda self: self.claims)
    @rule(endings=st.lists(st.tuples(PICKS, ENDINGS, st.booleans()), min_size=1, max_size=2), holder=HOLDERS)
    def finish_and_claim(self, endings, holder):
        outcomes = {}
        for pick, state, adds in endings[: len(self.claims)]:
            claim = self.claims.pop(pick % len(self.claims))
            later = [n for n, node in enumerate(self.model.nodes) if claim.number in node.before and adds]
            targets = [claim.number] if state == WAITING else later[:1] if state == SUCCESS else []
            outcomes[claim.number] = outcome(claim, state, delay=50, growths=[self.stage(n) for n in targets])
        self.sent.append(list(outcomes.values()))
        self.repeat(-1)
        self.drain()
        self.claim(holder, 2)

    def stage(self, target):
        first = self.store.reserve(self.run, 2)
        self.store.stage(self.run, Plan([step(first + 1), step(target, waits=1)], first + 1, first))
        self.model.nodes += [Node(state=p.STAGED), Node({first}, state=p.STAGED)]
        return Growth(first, 2, first + 1, target)

    @precondition(lambda self: self.sent)
    @rule(pick=PICKS)
    def repeat(self, pick):
        outcomes = self.sent[pick % len(self.sent)]
        if self.model.status == PAUSED:
            with pytest.raises(StoreUnavailableError):
                self.store.finish_and_claim("c", outcomes)
            return
        self.store.finish_and_claim("c", outcomes)
        for each in outcomes:
            self.model.save(each)
        self.model.settle()

    @precondition(lambda self: self.model.status != PAUSED)
    @rule(pick=PICKS)
    def revoke(self, pick):
        number = pick % len(self.model.nodes)
        self.store.revoke(self.run, [number])
        if number in self.model.numbers(STARTED):
            self.model.nodes[number].flags |= p.DOOMED
        self.model.revoke({number} & set(self.model.numbers(WAITING, DELAYED, QUEUED)))
        self.model.settle()

    @precondition(lambda self: self.model.status != PAUSED)
    @rule(head=PICKS, other=PICKS)
    def prune(self, head, other):
        nodes = self.model.nodes
        head, other = head % len(nodes), other % len(nodes)
        is_pruned = nodes[head].state != SUCCESS
        assert self.store.prune(self.run, head, [other]) == is_pruned
        for node in [nodes[head], nodes[other]] if is_pruned else []:
            if node.state != p.STAGED:
                node.flags |= p.TO_PRUNE | (p.DOOMED if node.state == STARTED else 0)
            if p.STAGED < node.state < STARTED:
                node.state, node.cause = p.PRUNED, p.LEFT_OUT
        self.model.settle()

    @precondition(lambda self: self.model.status != PAUSED)
    @rule(pick=PICKS)
    def withdraw(self, pick):
        number = pick % len(self.model.nodes)
        self.store.withdraw(self.run, [number])
        if not self.model.nodes[number].flags & p.REPLACED:
            self.model.revoke({number} & set(self.model.numbers(WAITING, DELAYED, QUEUED)))
        self.model.settle()

    @precondition(lambda self: self.model.status != PAUSED and self.steps[-1].flags & p.JOIN)
    @rule(times=st.integers(1, 2))
    def extend(self, times):
        head, first = len(self.steps) - 1, self.store.reserve(self.run, 1)
        join = self.model.nodes[head]
        is_taken = self.model.status == ACTIVE and join.state != REVOKED
        for _ in range(times):
            added = self.store.extend(self.run, Plan([step(head)], first, first), [Growth(first, 1, first, head)])
            assert added == is_taken
        self.model.nodes.append(Node(state=WAITING if is_taken else p.STAGED))
        if is_taken:
            join.state, join.flags = WAITING, join.flags | p.GREW
            join.before.add(first)
        self.model.settle()

    @rule(action=st.sampled_from(["send", "pause", "cancel"]))
    def steer(self, action):
        if action == "send":
            self.drive.send(self.steps, self.run)
        elif action == "pause":
            assert self.store.pause(self.run, "t")
            self.model.status = PAUSED
        else:
            self.store.cancel(self.run)
            if self.model.numbers(WAITING, DELAYED, QUEUED, STARTED):
                self.model.status = CANCELLED
                self.model.revoke(self.model.numbers(WAITING, DELAYED, QUEUED))

    @rule(also_running=st.booleans(), times=st.integers(1, 2))
    def resume(self, also_running, times):
        self.steer("pause")
        kept = {p.STAGED, SUCCESS} if also_running else {p.STAGED, SUCCESS, STARTED}
        nodes, changes = self.model.nodes, []
        for number, node in enumerate(nodes):
            if node.state not in kept:
                node.state, node.flags = WAITING, node.flags & ~p.DOOMED
                waits = sum(nodes[other].state != SUCCESS for other in node.before)
                changes.append(Change(number, WAITING, "{}", 0, p.DOOMED, node.floor, 0, waits, p.NO_CAUSE))
        for _ in range(times):
            self.store.rewrite(self.run, "t", changes)
        for _ in range(times):
            self.store.unpause(self.run, "t", "", "{}")
        self.model.status = ACTIVE
        self.model.settle()

    @rule(is_kept=st.booleans())
    def keep(self, is_kept):
        self.store.keep(self.run, is_kept)
        assert self.store.run(self.run).kept == is_kept

    @rule(old=st.sampled_from(["{}", '{"c": 1}']), new=st.sampled_from(["{}", '{"c": 2}']))
    def swap_context(self, old, new):
        before = self.store.run(self.run).context
        assert self.store.swap_context(self.run, old, new) == (before in (old, new))
        assert self.store.run(self.run).context == (new if before == old else before)

    def drain(self):
        while self.store.drain():
            pass

    @invariant()
    def agrees(self):
        self.drain()
        model, nodes = self.model, self.model.nodes
        records = self.store.records(self.run, range(len(nodes)))
        assert [(it.state, it.flags) for it in records] == [(it.state, it.flags) for it in nodes]
        assert [it.cause for it in records if it.state >= SUCCESS] == [it.cause for it in nodes if it.state >= SUCCESS]
        total, failed = len(nodes) - len(model.numbers(p.STAGED)), len(model.numbers(FAILURE, REVOKED))
        assert self.drive.counts(self.run) == (total, len(model.numbers(WAITING, DELAYED, QUEUED, STARTED)), failed)
        assert self.store.run(self.run).status == model.status
        assert self.store.queues().get("default", 0) == len(model.numbers(QUEUED))
        backlogs = [(lane, min(it), len(it)) for lane in LANES if (it := model.queued_in(lane))]
        assert self.store.backlogs(["default"]) == (backlogs if model.queued_in(LANES[1]) else [])
        assert sorted(number for _, number in self.store.scheduled(99)) == model.numbers(DELAYED)

    def teardown(self):
        self.store.cancel(self.run)
        for lease in self.store.leases():
            self.store.finish_and_claim("c", [outcome(claim) for claim in lease.claims])
        self.store.forget(self.run)
        assert self.store.run(self.run) is None


class CappedMachine(RuleBasedStateMachine):
    """Runs of one capped task. A step is in `held` from its claim until anything takes it from its holder."""

    CAP = 3

    def __init__(self, store, clock, task, scope):
        super().__init__()
        self.scope, self.flags = scope, p.CAPPED | (p.SCOPED if scope else 0)
        self.store, self.clock, self.task, self.drive = store, clock, task, Driver(store)
        self.cap, self.runs, self.held, self.claims = self.CAP, [], {}, []

    def numbers(self, run, *states):
        return [number for number, state in enumerate(self.drive.states(run)) if state in states]

    def count(self, *states):
        return sum(len(self.numbers(run, *states)) for run in self.runs)

    @initialize()
    def begin(self):
        self.send()

    @rule()
    def send(self):
        self.runs.append(f"{self.task}-{len(self.runs)}")
        steps = [step(task=self.task, flags=self.flags, cap=self.CAP, scope=self.scope) for _ in range(4)]
        self.drive.send(steps, self.runs[-1])

    @rule(holder=HOLDERS, most=st.integers(0, 4), pick=PICKS, ending=ENDINGS, times=st.integers(1, 2))
    def finish_and_claim_more(self, holder, most, pick, ending, times):
        outcomes = []
        if self.claims and ending != WAITING:
            claim = self.claims[pick % len(self.claims)]
            outcomes.append(outcome(claim, ending, delay=50))
            self.held.pop(claim, None)
        request = SharingRequest(next(SERIALS), ["default"], [self.task], most, (), self.scope)
        replies = [self.store.finish_and_claim_more(holder, outcomes, request) for _ in range(times)]
        claims = sorted(replies[0].claims)
        assert sorted(replies[-1].claims) == claims and not replies[0].others_wait
        assert len(claims) <= min(most, max(self.cap - len(self.held), 0))
        self.held.update(dict.fromkeys(claims, holder))
        self.claims += claims

    @rule(cap=st.sampled_from([None, 1, 5]))
    def set_cap(self, cap):
        self.store.set_cap(self.task + self.scope, cap)
        self.cap = cap or self.CAP

    @rule(pick=PICKS, action=st.sampled_from(["cancel", "revoke", "reset"]))
    def steer(self, pick, action):
        run = self.runs[pick % len(self.runs)]
        if action == "cancel":
            self.store.cancel(run)
        elif action == "revoke":
            self.store.revoke(run, self.numbers(run, QUEUED))
        else:
            self.store.pause(run, "t")
            again = self.numbers(run, STARTED, REVOKED)
            changes = [Change(n, WAITING, "{}", 0, p.DOOMED, p.NO_CAUSE, 0, 0, p.NO_CAUSE, self.CAP) for n in again]
            self.store.rewrite(run, "t", changes)
            self.store.unpause(run, "t", "", "{}")
            self.held = {claim: holder for claim, holder in self.held.items() if claim.run != run}

    @rule(holder=HOLDERS)
    def no_room_is_lost(self, holder):
        for _ in range(2 * self.cap):
            self.clock.ahead += 100
            self.finish_and_claim_more(holder, 4, 0, WAITING, 1)
        assert len(self.held) >= self.cap or not self.count(DELAYED, p.THROTTLED, QUEUED)

    @invariant()
    def leases_list_what_is_held(self):
        listed = {(it.run, it.number, it.token): lease.holder for lease in self.store.leases() for it in lease.claims}
        assert listed == {(it.run, it.number, it.token): holder for it, holder in self.held.items()}

    def teardown(self):
        for run in self.runs:
            self.store.cancel(run)
        self.store.finish_and_claim("c", [outcome(claim) for claim in self.held])


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_a_cap_is_never_exceeded_and_never_leaks(store, clock):
    names, scopes = map("task{}".format, itertools.count()), itertools.cycle(["", "@1"])
    quick = settings(
        max_examples=30, stateful_step_count=25, derandomize=True, deadline=None, suppress_health_check=HealthCheck
    )
    explore(lambda: CappedMachine(store, clock, next(names), next(scopes)), settings=quick)


def test_a_store_does_what_the_model_does(store, clock):
    names = map(str, itertools.count())
    quick = settings(
        max_examples=200, stateful_step_count=25, derandomize=True, deadline=None, suppress_health_check=HealthCheck
    )
    explore(lambda: Machine(store, clock, next(names)), settings=quick)


def test_every_store_settles_a_step_as_the_plan_says(store, drive):
    flags = map(sum, itertools.product(*[(0, flag) for flag in (p.JOIN, p.REPLACED, p.ERRBACK, p.GREW, p.TO_PRUNE)]))
    causes = [p.NO_CAUSE, p.NOT_NEEDED, p.LEFT_OUT, 0, 1, ~0]
    cases = list(enumerate(itertools.product(flags, [0, 1, 2, p.NO_CAUSE], causes)))
    drive.send([step(waits=1) for _ in cases])
    store.pause("r", "t")
    store.rewrite(
        "r", "t", [Change(n, WAITING, "", flags, 0, floor, 0, 0, cause) for n, (flags, floor, cause) in cases]
    )
    store.unpause("r", "t", "", "{}")
    settled = [(record.state, record.cause) for record in store.records("r", range(len(cases)))]
    assert settled == [p.settle(number, *case) for number, case in cases]
