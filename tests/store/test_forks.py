"""`os.fork()` while other threads are in the store."""

import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from nbtasks.core import forks
from nbtasks.core.plan import SUCCESS
from tests.store.driving import ONE, chain, step

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True),
]


def in_a_child(action):
    """Whether it returned something true. A child that hangs is killed."""
    child = os.fork()
    if not child:
        try:
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    try:
        return psutil.Process(child).wait(60) == 0
    except psutil.TimeoutExpired:
        os.kill(child, signal.SIGKILL)
        raise


def test_every_child_can_use_a_store_that_other_threads_were_using(store, drive):
    stop, names = threading.Event(), map(str, itertools.count())

    def hammer(action):
        while not stop.is_set():
            action()

    def read_in_a_new_thread():  # which opens a connection, and closes it as it ends
        thread = threading.Thread(target=store.runs, args=[3])
        thread.start()
        thread.join()

    def use_it():
        drive.send([step(queue="child")], f"child {os.getpid()}")
        return store.run(f"child {os.getpid()}")

    actions = (
        lambda: drive.send(chain(20), next(names)),
        lambda: store.put_entry("notes", "key", os.urandom(100)),
        lambda: store.collect("box", 0.001),
        read_in_a_new_thread,
    )
    with ThreadPoolExecutor(len(actions)) as pool:
        hammers = [pool.submit(hammer, action) for action in actions]
        try:
            assert all(in_a_child(use_it) for _ in range(60))
        finally:
            stop.set()
    assert [hammer.result() for hammer in hammers] == [None] * len(actions)
    assert store.queues()["child"] == 60


def test_a_child_s_writes_outlast_the_connections_of_its_parent_s_other_threads(store, drive):
    def write_after_the_parent_has_closed():
        store.run("r")
        os.write(tell_parent, b".")
        os.read(closed, 1)
        return drive.do()

    def close():
        os.read(connected, 1)
        store.close()
        os.write(tell_child, b".")

    (connected, tell_parent), (closed, tell_child) = os.pipe(), os.pipe()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(drive.send, chain(1)).result()
        pool.submit(close)
        assert in_a_child(write_after_the_parent_has_closed)
    for descriptor in connected, tell_parent, closed, tell_child:
        os.close(descriptor)
    assert drive.states() == [SUCCESS]


def test_threads_that_wait_do_not_hold_up_a_fork(store, drive, monkeypatch):
    monkeypatch.setattr(forks, "PATIENCE", 3600)
    drive.send([step(queue="other")])
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(store.wait, "r", 0, 60), pool.submit(store.collect, "box", 60)]
        pool.submit(store.finish_and_claim, "b", [], ONE, 60)
        time.sleep(0.05)
        assert in_a_child(lambda: store.post("box", "hello") or drive.work(ONE._replace(lanes=["other"])))
        assert (waits[0].result()[0].state, waits[1].result()) == (SUCCESS, ["hello"])
