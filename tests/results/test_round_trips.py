"""A read of a run takes a few round trips to Redis, and no more bytes than the run has."""

import contextlib
import selectors
import socket
import threading

import numpy as np
import pytest

from nbtasks import chain, chord, group
from nbtasks.display.snapshot import StepQuery
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.display.step_table import StepTable
from tests.support import ended
from tests.support.servers import LOOPBACK, RedisServer, shared
from tests.support.tasks import add, fail, identity, xsum
from tests.support.workers import Fleet

FEW = 20


class CountingProxy:
    """Counts the times that a client speaks after having been answered, and the bytes of the answers."""

    def __init__(self, port):
        self.trips = self.bytes = 0
        self._target = port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.url = f"redis://{LOOPBACK}:{self._listener.getsockname()[1]}/0"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, client):
        server, is_answered = socket.create_connection((LOOPBACK, self._target)), True
        with client, server, selectors.DefaultSelector() as selector, contextlib.suppress(OSError):
            for side in client, server:
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(side, selectors.EVENT_READ)
            while data := (side := selector.select()[0][0].fileobj).recv(1 << 22):
                self.trips += side is client and is_answered
                self.bytes += len(data) * (side is server)
                is_answered = side is server
                (server if side is client else client).sendall(data)

    def cost(self, read):
        trips, size = self.trips, self.bytes
        value = read()
        return value, self.trips - trips, self.bytes - size

    def close(self):
        self._listener.close()


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    """A fleet, and an app that reads it through the proxy."""
    server = shared(RedisServer)
    with (
        Fleet("redis", tmp_path_factory.mktemp("far"), redis=server, secret="far away secret") as fleet,
        contextlib.closing(CountingProxy(server.port)) as proxy,
    ):
        fleet.worker(concurrency=2)
        app = fleet.app(broker_url=proxy.url)
        app.runs()
        yield app, proxy


@pytest.fixture
def app(far):
    far[0].set_current()
    return far[0]


@pytest.fixture
def cost(far):
    return far[1].cost


def replacing(app):
    @app.task(bind=True, name="descend")
    def descend(self, number, depth):
        if depth:
            return self.replace(self.s(number, depth - 1))
        print(number)
        return number

    return descend


SHAPES = {
    "large results": lambda app: app.task(lambda i: str(i) * 40_000).each(range(100)),
    "equal large results": lambda app: app.task(lambda i: "x" * 40_000).each(range(100)),
    "arrays": lambda app: app.task(lambda i: np.full(10_000, i)).each(range(100)),
    "one result of many arrays": lambda app: app.task(lambda: [np.full(10_000, i) for i in range(100)]).s(),
    "replaced members": lambda app: replacing(app).each(range(100), depth=2),
    "a step replaced again and again": lambda app: replacing(app).s(1, 100),
    "groups inside a group": lambda app: group(identity.s(i) | group(add.s(1), add.s(2)) for i in range(100)),
    "failed members": lambda app: fail.each(range(100)),
    "members that failed early in their chains": lambda app: group(fail.s(i) | add.s(1) for i in range(100)),
    "a chord of those": lambda app: chord([fail.s(i) | add.s(1) for i in range(100)], xsum.s()),
    "members that failed late in their chains": lambda app: group(identity.s(i) | fail.s() for i in range(100)),
    "failed members with long arguments": lambda app: fail.each({"n": i, "long": "x" * 99} for i in range(100)),
    "a member that failed at the end of a long chain": lambda app: group(
        [add.s(1, 1) | chain(add.s(1) for _ in range(100)) | fail.s()]
    ),
    "a long chain that failed at its start": lambda app: fail.s() | chain(add.s(1) for _ in range(100)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_runs_value_output_and_table_each_take_a_few_round_trips(app, cost, shape):
    run = ended(SHAPES[shape](app).delay())
    for read in lambda: run.get(propagate=False), lambda: run.output, lambda: run.graph, run.to_dataframe:
        assert cost(read)[1] <= FEW + 10 * (read == run.to_dataframe)
    if hasattr(run, "iterate"):
        assert cost(lambda: list(run.iterate(propagate=False)))[1] <= FEW


def test_searching_and_sorting_a_runs_steps_takes_a_few_round_trips(app, cost):
    snapshots = SnapshotReader(ended(group(identity.s(i) | add.s(1) for i in range(500)).delay()))
    snapshots.run()
    table = StepTable(snapshots)
    assert cost(lambda: table.prepare(StepQuery()))[1] <= FEW
    page, trips, _ = cost(lambda: table.page(StepQuery(text="add", sort="0", descending=True)))
    assert page.count == 500 and page.rows[0].label == "add(…, 1) after identity(499)"
    assert trips <= FEW


def test_listing_runs_takes_a_few_round_trips(app, cost):
    for run in [(fail.s(i) | add.s(1) if i % 2 else add.s(i, i)).delay() for i in range(50)]:
        ended(run)
    runs, trips, _ = cost(app.runs)
    table, more_trips, _ = cost(runs._repr_html_)
    assert (len(runs), table.count("✕ failed")) == (50, 25)
    assert trips + more_trips <= 10


def test_a_replaced_members_output_costs_the_same_however_large_its_group(app, cost):
    sizes = []
    for count in 10, 400:
        member = ended(replacing(app).each(range(count), depth=1).delay())[7]
        output, _, size = cost(lambda member=member: member.output)
        assert output == "7\n"
        sizes.append(size)
    assert sizes[1] < 1.2 * sizes[0]


def test_iterating_over_a_group_that_grew_reads_it_once(app, cost):
    @app.task(bind=True)
    def spawn(self, number):
        self.add_to_chord(identity.s(-number))
        return number

    sizes = []
    for count in 100, 400:
        run = ended(spawn.each(range(1, count + 1)).delay())
        values, _, size = cost(lambda run=run: list(run.iterate()))
        assert sorted(values) == [*range(-count, 0), *range(1, count + 1)]
        sizes.append(size)
    assert sizes[1] < 6 * sizes[0]
