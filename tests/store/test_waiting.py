"""The contract: blocking calls, threads and processes."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbtasks.core.plan import QUEUED, SUCCESS
from tests.store.driving import ONE, chain, fan, outcome, step


@pytest.fixture
def blocked(store, monkeypatch):
    """Starts a call in a thread. Stores look again now and then, which here must not hide a lost wake-up."""
    for name, module in list(sys.modules.items()):
        if name.startswith("nbtasks.store") and hasattr(module, "LONGEST_SLEEP"):
            monkeypatch.setattr(module, "LONGEST_SLEEP", 30.0)

    def start(*call):
        future = pool.submit(*call)
        time.sleep(0.05)
        assert not future.done()
        return future

    with ThreadPoolExecutor(4) as pool:
        yield start


def test_idle_executors_wake_for_new_steps(store, drive, blocked):
    executors = [blocked(store.finish_and_claim, holder, [], ONE, 30) for holder in "ab"]
    drive.send([step(), step()])
    assert sorted(executor.result(20)[0].number for executor in executors) == [0, 1]


def test_an_idle_executor_wakes_when_a_step_is_due(store, drive, blocked):
    def next_claim():
        while not (claims := store.finish_and_claim("a", [], ONE, 30)):
            pass
        return claims[0]

    executor = blocked(next_claim)
    drive.send([step(delay=0.1)])
    assert executor.result(20).number == 0


def test_readers_wake_for_an_ending_and_for_events(store, drive, blocked):
    drive.send(chain(2))
    assert store.wait("r", 1, 0.01)[0].state < QUEUED
    ending, events = blocked(store.wait, "r", 0, 30), blocked(store.wait_for_events, "r", store.run("r").events, 30)
    claim = drive.claim()
    events.result(20)
    drive.finish(claim)
    assert ending.result(20)[0].state == SUCCESS


def test_a_sender_wakes_for_its_result(store, drive, blocked):
    result = blocked(lambda: drive.send(chain(1)) or store.wait("r", 0, 30))
    drive.finish(*store.finish_and_claim("a", [], ONE, 30))
    assert result.result(20)[0].value == b"1"


def test_mail_is_collected_once_and_in_order(store, blocked):
    for message in "é", "2":
        store.post("box", message)
    assert (store.collect("box", 30), store.collect("box", 0), store.collect("box", 0.01)) == (["é", "2"], [], [])
    mail = blocked(store.collect, "box", 30)
    store.post("box", "3")
    assert mail.result(20) == ["3"]


def test_threads_share_a_run_without_doubling_a_step(store, drive):
    def work(holder):
        numbers, claims = [], []
        while claims or store.run("r").open:
            claims = store.finish_and_claim(holder, [outcome(claim) for claim in claims], ONE, 0.01)
            numbers += [claim.number for claim in claims]
        return numbers

    drive.send(fan(300))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(work, "ab")
    assert sorted(first + second) == list(range(301))


def test_an_interrupted_wait_leaves_the_next_call_working(store, drive):
    drive.send(chain(1))
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(lambda: time.sleep(0.1) or os.kill(os.getpid(), signal.SIGUSR1))
            store.wait("r", 0, 30)
    finally:
        signal.signal(signal.SIGUSR1, before)
    drive.do()
    assert store.wait("r", 0, 30)[0].state == SUCCESS


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_uses_the_store_without_disturbing_its_parent(store, drive):
    drive.send(chain(2))
    if not (child := os.fork()):
        try:
            drive.do()
            store.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert drive.do().number == 1
