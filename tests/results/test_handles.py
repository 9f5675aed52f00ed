import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbtasks import AsyncResult, GroupResult, group
from nbtasks.exceptions import BlockingInTaskError, TimeoutError, UnknownResultError
from tests.support import ended, eventually
from tests.support.tasks import add, fail, gated, identity, xsum


def test_a_timeout_ends_only_the_wait(app, gate):
    run = gated.delay(1, gate.path)
    gate.arrived()
    assert (run.state, run.ready(), run.result) == ("STARTED", False, None)
    with pytest.raises(TimeoutError):
        run.get(0.05)
    gate.open()
    assert (run.get(60), run.get(0), run.state, run.successful()) == (1, 1, "SUCCESS", True)


def test_without_propagate_a_failure_is_returned(either):
    assert isinstance(fail.delay().get(60, propagate=False), ValueError)
    failed, fine = group(fail.s(), add.s(1, 1)).delay().join(60, propagate=False)
    assert (type(failed), fine) == (ValueError, 2)


def test_any_number_of_threads_can_send_and_wait(app, gate):
    shared = gated.delay(7, gate.path)
    with ThreadPoolExecutor(40) as threads:
        waits = [threads.submit(shared.get, 60) for _ in range(20)]
        assert list(threads.map(lambda i: add.delay(i, 1).get(60), range(100))) == list(range(1, 101))
        gate.open()
        assert [wait.result() for wait in waits] == [7] * 20


def test_handles_can_be_awaited_together(app):
    async def main():
        with pytest.raises(ValueError):
            await fail.delay()
        return await asyncio.gather(*(add.delay(i, i) for i in range(50)))

    assert asyncio.run(main()) == list(range(0, 100, 2))


def test_iterate_goes_by_finishing_order_and_join_by_declared_order(app, make_gate):
    first, second = make_gate("first"), make_gate("second")
    run = group(gated.s("a", first.path), gated.s("b", second.path)).delay()
    values = run.iterate(60)
    second.open()
    assert next(values) == "b"
    assert (run.completed_count(), run.waiting()) == (1, True)
    first.open()
    assert list(values) == ["a"]
    assert (run.join(60), list(run.iterate())) == (["a", "b"], ["b", "a"])


def test_parents_are_found_from_an_id_alone(either):
    run = (add.s(1, 1) | group(add.s(1), add.s(2)) | xsum.s()).delay()
    again = AsyncResult(run.id)
    assert (again.get(60), again.parent.get(), again.parent.parent.get()) == (7, [3, 4], 2)
    assert again.parent.parent.parent is None
    assert isinstance(either.AsyncResult(again.parent.id), GroupResult)
    assert either.AsyncResult(again.parent[1].id).get() == 4


def test_collect_follows_what_steps_sent(either):
    @either.task
    def sender(count):
        identity.each(range(count)).delay()
        return "sent"

    run = sender.delay(2)
    assert [value for _, value in run.collect(timeout=60)] == ["sent", [0, 1], 0, 1]
    assert len(run.children) == 1


def test_the_graph_says_what_each_step_waits_for(app):
    run = ended((add.each([1, 2], y=1) | xsum.s()).delay())
    assert run.graph[run] == [run.parent]
    assert run.graph[run.parent] == run.parent.results
    run.graph.to_dot(file := io.StringIO())
    assert "digraph" in file.getvalue()


def test_a_group_is_restored_by_its_id(either):
    saved = add.each([1, 2], y=1).delay().save()
    assert GroupResult.restore(saved.id).get(60) == [2, 3]
    assert either.GroupResult.restore(saved.id) == saved
    assert GroupResult.restore("no such group") is None


def test_an_unknown_id_says_so_at_once(app):
    handle = app.AsyncResult("never sent")
    assert (handle.state, handle.ready(), handle.result) == ("UNKNOWN", False, None)
    with pytest.raises(UnknownResultError, match="never sent"):
        handle.get()


def test_forget_deletes_a_step_or_a_run(app):
    run = ended((add.s(1, 1) | add.s(1)).delay())
    run.parent.forget()
    assert (run.parent.state, run.get()) == ("UNKNOWN", 3)
    run.forget()
    assert run.state == "UNKNOWN"
    assert run not in app.runs()


def test_a_run_expires_after_its_last_activity(app):
    app.conf.result_expires = 0.5
    runs = [ended(add.delay(1, 1)), ended(fail.delay())]
    eventually(lambda: [run.state for run in runs] == ["UNKNOWN"] * 2)


def test_runs_are_listed_newest_first(make_app):
    app = make_app()
    sent = [add.delay(1, 1), identity.each([1]).delay()]
    assert app.runs() == sent[::-1]
    assert app.runs()[0].get(60) == [1]


def test_a_task_may_not_block_on_another(either):
    @either.task
    def waits():
        return add.delay(1, 1).get()

    @either.task
    def applies():
        return add.apply((1, 1)).get()

    with pytest.raises(BlockingInTaskError, match="replace"):
        waits.delay().get(60)
    assert applies.delay().get(60) == 2
