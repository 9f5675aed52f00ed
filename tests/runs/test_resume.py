import importlib
import os
import subprocess

import pytest

from nbtasks import chord, group
from nbtasks.core.plan import STALE
from nbtasks.exceptions import ResumeError, RunInterruptedError, TaskRevokedError
from tests.support import Gate, ended, eventually, is_running
from tests.support.tasks import add, gated, identity, mark, xsum


@pytest.fixture
def define(app, log):
    """Defines the task `step` anew, as running its cell would."""

    def define(version, scale=1):
        def broken(x):
            log.add(x)
            return scale * 6 // x

        def fixed(x):
            log.add(x)
            return scale * 6 // x if x else 0

        return app.task(name="tests.step")({"broken": broken, "fixed": fixed}[version])

    return define


def test_resume_runs_what_failed_with_the_new_code_and_keeps_the_rest(define, log, caplog):
    run = ended((define("broken").each([1, 0, 2]) | xsum.s()).delay())
    define("fixed")
    assert run.resume().get(60) == 9
    assert sorted(log.lines()) == ["0", "0", "1", "2"]
    assert "2 kept steps ran older code" in caplog.text
    assert [bool(member._reference.record.flags & STALE) for member in run.parent] == [True, False, True]
    assert run.resume(stale=True).get(60) == 9
    assert sorted(log.lines()) == ["0", "0", "1", "1", "2", "2"]
    assert not any(member._reference.record.flags & STALE for member in run.parent)


@pytest.mark.parametrize(("stale", "value"), [(True, 90), (False, 9)])
def test_resume_refuses_to_mix_old_and_new_data_until_told(define, stale, value):
    run = ended((define("broken").each([1, 0, 2]) | xsum.s()).delay())
    define("fixed", scale=10)
    with pytest.raises(ResumeError, match=r"'scale' changed after 2 steps.*stale=True"):
        run.resume()
    assert run.failed()
    assert run.resume(stale=stale).get(60) == value


def test_resume_can_go_on_without_the_failed_members_and_take_them_back_later(define, log):
    run = ended((define("broken").each([1, 0, 2]) | identity.s()).delay())
    assert run.resume(allow_failures=True).get(60) == [6, 3]
    assert len(log.lines()) == 3
    define("fixed")
    assert run.resume().get(60) == [6, 0, 3]


def test_a_run_can_be_resumed_while_its_other_steps_still_run(define, gate):
    run = chord([gated.s(5, gate.path), define("broken").s(0)], xsum.s()).delay()
    eventually(run.parent[1].failed)
    define("fixed")
    run.resume()
    assert run.parent[1].get(60) == 0
    gate.open()
    assert run.get(60) == 5
    assert len(gate.arrivals()) == 1


def test_a_cancelled_run_resumes_without_repeating_its_running_step(app, gate):
    run = (gated.s(1, gate.path) | add.s(1)).delay()
    gate.arrived()
    run.revoke()
    run.resume()
    gate.open()
    assert run.get(60) == 2
    assert len(gate.arrivals()) == 1


def test_resume_reaches_into_replacements_and_runs_errbacks_only_for_new_failures(app, define, log):
    @app.task(bind=True)
    def spread(self):
        log.add("spread")
        return self.replace(self.app.signature(flow))

    flow = define("broken").each([1, 0]) | xsum.s()
    run = ended((spread.s() | add.s(1)).on_error(mark.si(0, log.path, "errback")).delay())
    define("fixed")
    assert ended(run.resume(stale=False)).get() == 7
    assert sorted(log.lines()) == ["0", "0", "1", "errback", "spread"]


def test_a_stale_step_that_grew_the_run_takes_its_growth_with_it(app):
    def define(extra):
        @app.task(bind=True, name="tests.grows")
        def grows(self):
            self.add_to_chord(identity.s(extra))
            return self.replace(identity.each([extra]))

        return grows

    run = ended(chord([define(1).s()], identity.s()).delay())
    assert run.get() == [[1], 1]
    define(2)
    assert run.resume(stale=True).get(60) == [[2], 2]


def test_an_ignored_result_that_is_needed_again_is_made_again(app, define):
    run = ended((add.s(1, 1).set(ignore_result=True) | define("broken").s()).delay())
    define("fixed", scale=10)
    assert run.resume(stale=True).get(60) == 30
    assert run.parent._reference.record.value == b""


def test_an_eager_run_resumes_eagerly(define):
    run = (define("broken").each([1, 0]) | xsum.s()).apply()
    define("fixed")
    assert run.resume().result == 6


def test_what_a_closed_app_left_is_interrupted_and_resumes_in_another(make_app, gate, log):
    first = make_app()
    sent = (mark.s(1, log.path) | gated.s(gate.path) | add.s(1)).delay()
    gate.arrived()
    second = make_app()
    with pytest.raises(ResumeError, match="still running"):
        second.AsyncResult(sent.id).resume()
    first.close()
    [run] = second.runs()
    assert run.state == "INTERRUPTED"
    with pytest.raises(RunInterruptedError, match="resume"):
        run.get(60)
    gate.open()
    assert run.resume().get(60) == 2
    assert log.lines() == ["1"]


def test_terminate_kills_exactly_that_step_with_its_children(app, gate, tmp_path):
    stuck = Gate(tmp_path / "stuck")

    @app.task
    def in_c_code():
        import ctypes

        child = subprocess.Popen(["sleep", "100"], start_new_session=True)
        with open(f"{stuck.path}.arrived", "a") as file:
            file.write(f"{os.getpid()}\n{child.pid}\n")
        ctypes.PyDLL(None).sleep(100)

    run = group(in_c_code.s(), gated.s(1, gate.path)).delay()
    doomed, _ = stuck.arrived(2), gate.arrived()
    run[0].revoke(terminate=True)
    assert run[0].state == "REVOKED"
    eventually(lambda: not any(map(is_running, doomed)))
    gate.open()
    assert (run[1].get(60), len(gate.arrivals())) == (1, 1)


def test_terminating_a_run_leaves_another_alone(app, gate, make_gate):
    other = make_gate("other")
    run, bystander = (gated.s(1, gate.path) | add.s(1)).delay(), gated.delay(2, other.path)
    [pid], _ = gate.arrived(), other.arrived()
    run.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        run.get(60)
    assert (run.parent.state, is_running(pid)) == ("REVOKED", False)
    other.open()
    assert (bystander.get(60), len(other.arrivals())) == (2, 1)
    gate.open()
    assert run.resume().get(60) == 2


def test_a_step_that_is_still_running_on_old_data_is_not_mixed_in(app, gate):
    exec("def f(x): return gate.wait() or K if x else K // (K - 1) * K // 2", cell := {"__name__": "__main__", "K": 1})
    cell["gate"] = gate
    run = app.task(cell["f"], name="tests.running").each([1, 0]).delay()
    gate.arrived()
    eventually(run[1].failed)
    cell["K"] = 2
    with pytest.raises(ResumeError, match="'K'"):
        run.resume()
    run.resume(stale=True)
    gate.open()
    assert run.get(60) == [2, 2]


def test_data_on_a_class_is_data_and_an_instances_methods_are_code(app):
    source = "class Config:\n rate = {}\n def get(self, x): return self.rate // {}\nconfig = Config()\n"
    source += "@app.task(name='tests.configured')\ndef f(x): return config.get(x)"
    exec(source.format(1, "x"), cell := {"__name__": "__main__", "app": app})
    run = ended(cell["f"].each([1, 0]).delay())
    exec(source.format(50, "x"), cell)
    with pytest.raises(ResumeError, match=r"'Config\.rate'"):
        run.resume()
    exec(source.format(1, "(x or 1)"), cell)
    assert run.resume().get(60) == [1, 1]
    assert run[0]._reference.record.flags & STALE


def test_an_edited_helper_in_a_module_makes_a_cell_tasks_steps_stale(app, tmp_path, monkeypatch):
    (file := tmp_path / "cleaning.py").write_text("SCALE = (10,)\ndef clean(x): return SCALE[0] // x")
    monkeypatch.syspath_prepend(tmp_path)
    cleaning = importlib.import_module("cleaning")
    run = ended(app.task(lambda x: cleaning.clean(x), name="tests.cleans").each([1, 2]).delay())
    file.write_text("SCALE = (1000,)\ndef clean(x): return SCALE[0] // x")
    importlib.reload(cleaning)
    assert run.resume(stale=True).get(60) == [1000, 500]


def test_a_factorys_task_resumes_with_the_product_that_has_its_parameters(make_app, caplog):
    source = "def make(n):\n @app.task\n def scaled(): return n // {}\n return scaled"
    exec(source.format(0), cell := {"__name__": "__main__", "app": make_app()})
    run = ended(cell["make"](2).delay())
    exec(source.format(1) + "\nmake(10)", cell)
    with caplog.at_level("INFO"):
        assert ended(run.resume()).failed()
    assert "keeps its code" in caplog.text
    cell["make"](2)
    assert run.resume().get(60) == 2


def test_resume_goes_back_to_the_arguments_that_a_retry_changed(app):
    @app.task(bind=True)
    def retries(self, x):
        return x if self.request.retries else self.retry((x * 10,), countdown=0)

    exec("def source(): return N", cell := {"__name__": "__main__", "N": 1})
    run = (app.task(cell["source"]).s() | retries.s()).delay()
    assert run.get(60) == 10
    cell["N"] = 2
    assert run.resume(stale=True).get(60) == 20


def test_tasks_under_a_decorator_that_hides_their_names_resume_with_their_own_new_code(make_app):
    cell = {"__name__": "__main__", "app": make_app()}
    exec("def hidden(function):\n def wrapper(): return function()\n return wrapper", cell)
    source = "@app.task\n@hidden\ndef {}(): return {}\n"
    exec(source.format("first", "1 // 0"), cell)
    run = ended(cell["first"].delay())
    exec(source.format("first", "'fixed'") + source.format("second", "'another'"), cell)
    assert run.resume().get(60) == "fixed"
