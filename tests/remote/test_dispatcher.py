"""The protocol for steps that run elsewhere, through a system that is not Celery."""

import pytest

from nbtasks import exceptions, group
from nbtasks.remote.attachment import Attachment
from nbtasks.remote.protocol import AccessError, OutageError
from nbtasks.store.records import RESERVED, ClaimRequest
from tests.remote.thread_pool import PoolTask, ThreadPool
from tests.support import eventually
from tests.support.tasks import add, xsum

QUEUE = RESERVED + "pool"


@pytest.fixture
def pool(gate):
    def gated(progress, x):
        progress(3, 4)
        gate.wait()
        return x

    functions = {"echo": lambda progress, x: x, "divide": lambda progress, x, y: x / y, "wait": gated}
    pool = ThreadPool(functions, threads=2)
    yield pool
    gate.open()
    pool.executor.shutdown()


@pytest.fixture
def attach(app, pool):
    made = []

    def attach(to=app, max_steps=100):
        made.append(Attachment(to, "pool", lambda connection: pool, max_steps))
        return made[-1]

    yield attach
    for attachment in made:
        attachment.close()


echo = PoolTask("echo", QUEUE)
divide = PoolTask("divide", QUEUE)
wait = PoolTask("wait", QUEUE)


def test_remote_and_local_steps_mix_in_a_canvas(attach):
    attach()
    flow = add.s(6, 6) | group(divide.s(2), divide.s(3) | add.s(1)) | xsum.s() | echo.s()
    assert flow.delay().get(60) == 11


def test_a_failure_or_a_rejection_fails_its_own_step_alone(attach):
    attach()
    run = group(divide.s(1, 0), PoolTask("absent", QUEUE).s(), echo.s(1)).delay()
    failed, rejected, value = run.get(60, propagate=False)
    assert (type(failed), type(rejected), value) == (ZeroDivisionError, LookupError, 1)


def test_progress_shows_on_the_handle(attach, gate):
    attach()
    run = wait.delay(1)
    eventually(lambda: run.state == "WORKING")
    assert run.info == {"current": 3}
    gate.open()
    assert run.get(60) == 1


def test_a_revoked_step_that_has_not_started_never_does_until_it_is_resumed(attach, pool, gate):
    attach()
    blockers = wait.each([1, 2]).delay()
    gate.arrived(2)
    run = echo.delay(3)
    eventually(lambda: len(pool.futures) == 3)
    run.revoke()
    with pytest.raises(exceptions.TaskRevokedError):
        run.get(60)
    assert [future.cancelled() for future in pool.futures.values()] == [False, False, True]
    gate.open()
    assert (blockers.get(60), run.resume().get(60)) == ([1, 2], 3)


def test_a_running_step_is_held_after_a_revoke_and_ends_with_terminate(attach, pool, gate):
    attach()
    run = wait.delay(1)
    gate.arrived()
    run.revoke()
    eventually(lambda: pool.cancellations == [False])
    assert run._reference.reader.info().open
    run.revoke(terminate=True)
    eventually(lambda: pool.cancellations == [False, True])
    assert run.state == "REVOKED"


def test_the_next_dispatcher_picks_up_a_job_without_submitting_it_again(attach, pool, gate):
    first = attach()
    run = wait.delay(1)
    gate.arrived()
    first.close()
    attach()
    gate.open()
    assert run.get(60) == 1
    assert len(pool.futures) == 1


def test_no_more_than_max_steps_are_out_at_once(attach, pool, gate):
    attach(max_steps=1)
    run = wait.each([1, 2]).delay()
    eventually(lambda: run[0].state == "WORKING")
    assert not run[1]._reference.record.holder
    gate.open()
    assert run.get(60) == [1, 2]


def test_the_steps_of_a_dead_dispatcher_are_taken_over_when_its_lease_ends(make_app, attach, tmp_path):
    app = make_app(broker=f"sqlite:///{tmp_path / 'store'}")
    run = echo.delay(1)
    store = app._engine.connection.store
    store.heartbeat("pool-dead", "{}", ["pool-dead/1"], 1)
    assert store.finish_and_claim("pool-dead/1", (), ClaimRequest([QUEUE], {}))
    attach(app)
    assert run.get(60) == 1


def test_an_outage_fails_the_first_step_and_is_waited_out_once_the_system_has_worked(attach, pool):
    attach()
    pool.fault = OutageError("The pool is down.")
    first = echo.delay(1)
    with pytest.raises(OutageError):
        first.get(60)
    pool.fault = None
    assert first.resume().get(60) == 1
    pool.fault = OutageError("The pool is down.")
    second = echo.delay(2)
    eventually(lambda: second.info == "The pool is down.")
    pool.fault = None
    assert second.get(60) == 2


def test_refused_access_fails_steps_that_are_out_and_a_resume_finds_their_jobs(attach, pool, gate):
    attach()
    out = wait.delay(1)
    gate.arrived()
    pool.fault = AccessError("The pool refused the login.")
    for run in (out, echo.delay(2)):
        with pytest.raises(AccessError, match="refused the login"):
            run.get(60)
    pool.fault = None
    gate.open()
    assert out.resume().get(60) == 1
    assert len(gate.arrivals()) == 1
