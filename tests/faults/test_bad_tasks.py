import pytest

from nbtasks import group
from nbtasks.core import plan
from nbtasks.exceptions import EncodeError, LimitExceededError, RemoteError, TimeLimitExceeded, WorkerLostError
from tests.faults.bad_tasks import Unpicklable, Unprintable, mostly_tiny

BEFORE, AFTER = range(150), range(150, 200)


def among_tiny_steps(bad):
    """The bad step's handle, once its neighbours have turned out right, unblamed and run once."""
    run = group(*map(mostly_tiny.s, BEFORE), bad, *map(mostly_tiny.s, AFTER)).delay()
    values = run.get(60, propagate=False)
    assert values[: len(BEFORE)] + values[len(BEFORE) + 1 :] == [*BEFORE, *AFTER]
    handle = run.results[len(BEFORE)]
    records = run._reference.reader.store.records(run._reference.reader.run, range(run._reference.reader.info().size))
    assert {record.number for record in records if record.losses or record.flags & plan.RAN_AGAIN} <= {
        handle._reference.record.number
    }
    return handle


@pytest.mark.parametrize(
    ("what", "kind", "said"),
    [
        ("segfault", WorkerLostError, "SIGSEGV"),
        ("sys_exit", RemoteError, "SystemExit: 3"),
        ("os_exit", WorkerLostError, "exited with code 3"),
        ("os_exit_0", WorkerLostError, "exited with code 0"),
        ("interrupt", RemoteError, "KeyboardInterrupt"),
        ("exhaust_memory", MemoryError, "in exhaust_memory"),
        ("be_killed_for_memory", WorkerLostError, "memory runs out"),
        ("recurse", RecursionError, "in recurse"),
        ("read_stdin", EOFError, "in read_stdin"),
        ("close_everything", WorkerLostError, "3 times"),
        ("return_a_lock", EncodeError, "result of mostly_tiny"),
        ("return_too_much", LimitExceededError, "max_value_size"),
        ("raise_unpicklable", Unpicklable, "in raise_unpicklable"),
        ("raise_unprintable", Unprintable, "in raise_unprintable"),
        ("raise_surrogates", ValueError, "half a pair"),
    ],
)
def test_a_bad_step_fails_alone_and_says_why(app, what, kind, said):
    app.conf.max_value_size = 1 << 20
    bad = among_tiny_steps(mostly_tiny.s(what))
    with pytest.raises(kind):
        bad.get()
    assert said in bad.traceback


def test_a_segfault_leaves_the_line_where_it_happened(app):
    assert "in segfault" in among_tiny_steps(mostly_tiny.s("segfault")).output


def test_the_children_of_a_step_that_forks_end_as_programs_would(app):
    assert among_tiny_steps(mostly_tiny.s("fork")).get() == [0, 3, 1]


def test_a_step_that_closes_its_output_takes_nobody_elses_away(make_app):
    app = make_app(worker_concurrency=1)
    talk = app.task(lambda: print("heard"), name="talk")
    for what in "close_stdout", "detach_stdout", "silence_stdout":
        assert among_tiny_steps(mostly_tiny.s(what)).successful()
        after = talk.delay()
        assert (after.get(60), after.output) == (None, "heard\n")


def test_a_step_that_prints_without_end_keeps_a_bounded_output(app):
    bad = among_tiny_steps(mostly_tiny.s("print_without_end").set(time_limit=0.6))
    assert isinstance(bad.result, TimeLimitExceeded)
    assert 0 < len(bad.output) <= app.conf.max_output_size


def test_long_output_takes_bounded_room_and_loses_neither_its_end_nor_its_count(app):
    run = mostly_tiny.delay("print_until_room_is_made")
    left_out = run.get(60) + len("the end\n") - app.conf.max_output_size
    assert run.output.endswith("x\nthe end\n") and f" {left_out:,} bytes" in run.output
