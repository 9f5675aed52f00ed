"""Steps that share an executor, and what each keeps to itself."""

import asyncio
import calendar
import decimal
import os
import random
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from nbtasks import Task, group, progress, resource
from nbtasks.exceptions import ConfigurationError
from nbtasks.snapshot import seeds
from nbtasks.store.records import DISPLAY
from tests.support import eventually
from tests.support.tasks import identity
from tests.worker.sharing.waiting import passing


def both_kinds(app, gate, before, after, **options):
    """A coroutine task and a threaded one. Each calls `before(task, x)`, waits, and returns `after(task, x)`."""

    @app.task(bind=True, concurrency=9, **options)
    async def on_loop(self, x):
        before(self, x)
        await passing(gate)
        return after(self, x)

    @app.task(bind=True, concurrency=9, threads=True, **options)
    def in_thread(self, x):
        before(self, x)
        gate.wait()
        return after(self, x)

    return {"coroutines": on_loop, "threads": in_thread}


kinds = pytest.mark.parametrize("kind", ["coroutines", "threads"])


@kinds
def test_each_step_has_its_own_request_output_progress_and_retries(app, gate, kind):
    def before(task, x):
        print("before", x)
        next(progress(range(x + 1)))

    def after(task, x):
        display({"text/html": f"<em>shown {x}</em>", "text/plain": ""}, raw=True)  # noqa: F821
        print("after", x, file=sys.stderr)
        if x == 1 and not task.request.retries:
            raise task.retry(countdown=0)
        return task.request.id, task.request.retries, 1 / (x - 2)

    run = both_kinds(app, gate, before, after)[kind].each(range(3)).delay()
    assert len(set(gate.arrived(3))) == 1
    eventually(lambda: [step.output for step in run] == [f"before {x}\n" for x in range(3)])
    assert [step.info["total"] for step in run] == [1, 2, 3]
    gate.open()
    first, second, third = run.get(60, propagate=False)
    assert (first, second, type(third)) == ((run[0].id, 0, -0.5), (run[1].id, 1, -1), ZeroDivisionError)
    assert [step.output for step in run] == [f"before {x}\nafter {x}\n" * (1 + (x == 1)) for x in range(3)]
    assert [len(step._notes(DISPLAY)) for step in run] == [1, 2, 1]


def test_separate_sends_share_the_cap_and_it_can_be_changed_while_they_run(app, gate):
    @app.task(concurrency=2)
    async def wait(x):
        await passing(gate)

    sent = [wait.delay(x) for x in range(6)]

    def running():
        return sum(step.state == "STARTED" for step in sent)

    gate.arrived(2)
    assert (app.task(lambda: 1).delay().get(60), running()) == (1, 2)
    app.control.concurrency(wait, 5)
    gate.arrived(5)
    assert running() == 5
    app.control.concurrency(wait, None)
    gate.open()
    assert [step.get(60) for step in sent] == [None] * 6


def test_other_work_gets_its_turn_during_an_endless_stream(app):
    @app.task(concurrency=5)
    async def wait(x):
        await asyncio.sleep(0.05)
        return os.getpid()

    run = wait.each(range(5000)).delay()
    assert run[0].get(60) == app.task(lambda: os.getpid()).delay().get(30)
    assert not run.ready()
    run.revoke()


def test_a_task_that_is_new_to_the_executor_joins_the_steps_that_fill_it(app, gate):
    async def wait(x):
        await passing(gate)

    first, second = (app.task(wait, name=name, concurrency=2) for name in ("first", "newcomer"))
    runs = [first.each(range(9)).delay()]
    gate.arrived(2)
    runs.append(second.each(range(9)).delay())
    assert len(set(gate.arrived(4))) == 1
    gate.open()
    assert [run.get(60) for run in runs] == [[None] * 9] * 2


def test_the_stages_of_a_pipeline_overlap(app):
    @app.task(concurrency=5)
    async def download(x):
        await asyncio.sleep(0.02)

    @app.task(concurrency=5)
    async def parse(page):
        pass

    run = group(download.s(x) | parse.s() for x in range(1000)).delay()
    run[0].get(60)
    assert not run[-1].parent.ready()
    run.revoke()


def test_a_resume_takes_the_concurrency_that_the_task_has_now(app, gate):
    @app.task(name="changed")
    def before(x):
        raise ValueError

    run = before.each(range(4)).delay()
    run.get(60, propagate=False)

    @app.task(name="changed", concurrency=3)
    async def after(x):
        await passing(gate)

    run.resume()
    gate.arrived(3)
    assert [step.state for step in run].count("STARTED") == 3
    gate.open()
    run.get(60)


def test_steps_share_a_process_only_with_those_that_were_sent_alike(app, monkeypatch, tmp_path):
    @app.task(concurrency=50)
    async def look(x):
        await asyncio.sleep(0.02)
        return os.environ["SHADE"], Path.cwd().name, decimal.getcontext().prec

    runs = {}
    for shade, folder, digits in ("red", "a", 5), ("red", "a", 7), ("red", "b", 7), ("blue", "b", 7):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        monkeypatch.setenv("SHADE", shade)
        with decimal.localcontext(prec=digits):
            runs[shade, folder, digits] = look.each(range(40)).delay()
    assert {sent: set(run.get(60)) for sent, run in runs.items()} == {sent: {sent} for sent in runs}


def test_what_a_step_sets_in_the_environment_does_not_reach_later_steps(app):
    @app.task(concurrency=1)
    async def mark(x):
        seen, os.environ["MARK"] = os.environ.get("MARK"), "set"
        return seen

    assert mark.each(range(3)).delay().get(60) == [None] * 3


def test_a_redirect_of_the_output_that_is_left_behind_does_not_reach_later_steps(app):
    @app.task(concurrency=1)
    async def talk(x):
        print(x)
        with open(os.devnull, "w") as sys.stdout:  # as two `redirect_stdout` blocks leave it, if they overlap
            pass

    run = talk.each(range(3)).delay()
    run.get(60)
    assert [step.output for step in run] == ["0\n", "1\n", "2\n"]


def test_a_setting_that_a_step_changes_does_not_reach_later_steps(app):
    @app.task(concurrency=1)
    async def change(x):
        seen = calendar.firstweekday()
        calendar.setfirstweekday(calendar.SUNDAY)
        return seen

    assert change.each(range(3)).delay().get(60) == [calendar.MONDAY] * 3


@kinds
def test_a_steps_decimal_context_is_its_own(app, gate, kind, monkeypatch):
    def after(task, x):
        seen, decimal.getcontext().prec = decimal.getcontext().prec, x
        return seen

    app.task(lambda: decimal.MAX_PREC).delay().get(60)
    monkeypatch.setenv("KIND", kind)  # as it takes this on, the executor gets a decimal context of its own
    run = both_kinds(app, gate, lambda task, x: None, after)[kind].each([3, 4, 5]).delay()
    gate.arrived(3)
    gate.open()
    assert run.get(60) == [28] * 3


def test_members_of_an_each_over_a_node_share_an_executor_and_take_their_inputs(app, gate):
    @app.task(concurrency=3)
    async def scale(x, by):
        await passing(gate)
        return x * by

    app.control.concurrency(scale, 4)  # then the step that makes the members is capped too
    run = scale.each(identity.lazy(list(range(9))), by=identity.lazy(10)).delay()
    assert len(set(gate.arrived(4))) == 1
    assert len(app.control.inspect(timeout=30).active().popitem()[1]) == 4
    gate.open()
    assert run.get(60) == list(range(0, 90, 10))
    assert scale.lazy(scale.lazy(2, 3), by=identity.lazy(7)).delay().get(60) == 42


@kinds
def test_calls_submitted_to_an_executor_one_by_one_share_the_cap(app, gate, kind):
    task = both_kinds(app, gate, lambda task, x: None, lambda task, x: x)[kind]
    with app.executor() as pool:
        futures = []
        for x in range(12):
            futures.append(pool.submit(task, x))
            gate.arrived(min(x + 1, 9))
        assert len(app.control.inspect(timeout=30).active().popitem()[1]) == 9
        gate.open()
        assert [future.result(60) for future in futures] == list(range(12))


def test_threads_get_the_senders_settings_and_run_their_own_hooks(app, log):
    class Hooked(Task):
        def after_return(self, *details):
            log.add(threading.get_ident())

    task = app.task(base=Hooked, concurrency=2, threads=True)(lambda: (threading.get_ident(), decimal.Decimal(1) / 3))
    with decimal.localcontext(prec=3):
        thread, third = task.delay().get(60)
    assert ([str(thread)], str(third)) == (log.lines(), "0.333")


def test_seeded_coroutines_draw_what_they_would_draw_alone(app):
    import numpy as np

    async def draw(x):
        drawn = []
        for _ in range(3):
            drawn += random.random(), np.random.random()
            await asyncio.sleep(0.001 * (x % 3))
        return drawn

    def seeded(**options):
        random.seed(1)
        np.random.seed(1)
        return app.task(draw, name=f"draw {options}", **options).each(range(9)).delay().get(60)

    try:
        assert seeded(concurrency=9) == seeded()
    finally:
        for _, generator, module in seeds.loaded_generators():
            generator.unseed(module)


@kinds
def test_each_cached_step_depends_only_on_the_files_that_it_read(app, kind, tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    met = threading.Barrier if kind == "threads" else asyncio.Barrier
    barrier = resource(lambda: met(2))

    @app.task(cache=True, inputs=[], concurrency=2)
    async def on_loop(name):
        text = Path(name).read_text()
        if text == "old":
            await barrier().wait()
            await asyncio.get_running_loop().run_in_executor(None, Path(name).read_text)
            await barrier().wait()
        return text

    @app.task(cache=True, inputs=[], concurrency=2, threads=True)
    def in_thread(name):
        text = Path(name).read_text()
        if text == "old":
            barrier().wait()
            Path(name).read_text()
            barrier().wait()
        return text

    canvas = {"coroutines": on_loop, "threads": in_thread}[kind].each(["a", "b"])
    for name in "ab":
        (folder / name).write_text("old")
    assert canvas.delay().get(60) == ["old", "old"]
    (folder / "b").write_text("newer")
    assert (run := canvas.delay()).get(60) == ["old", "newer"]
    assert [step.why().hit for step in run] == [True, False]


def test_what_a_resources_own_task_reads_counts_for_all_running_steps(app, tmp_path):
    @resource
    async def loader():
        requests = asyncio.Queue()

        async def serve():
            while True:
                batch = [await requests.get() for _ in range(2)]
                for name, reply in batch:
                    reply.set_result(Path(bytes.fromhex(name).decode()).read_text())

        return requests, asyncio.create_task(serve())

    @app.task(cache=True, inputs=[], concurrency=2)
    async def load(name):
        requests, _ = await loader()
        requests.put_nowait((name, reply := asyncio.Future()))
        return await reply

    files = [tmp_path / name for name in "ab"]
    canvas = load.each([bytes(file).hex() for file in files])  # so that only their opening tells of them
    for text in "old", "newer":
        for file in files:
            file.write_text(text)
        assert canvas.delay().get(20) == [text, text]


def test_an_async_resource_is_built_once_and_a_rate_limit_holds_too(app, log):
    @resource
    async def client():
        log.add("built")
        await asyncio.sleep(0.2)

    @app.task(concurrency=9, rate_limit="50/s")
    async def ask(x):
        await client()

    run = ask.each(range(6)).delay()
    run.get(60)
    starts = sorted(record.started for record in app._engine.connection.store.records(run.id, range(1, 7)))
    assert log.lines() == ["built"] and starts[-1] - starts[0] > 0.06


def test_threads_build_a_resource_once_and_a_slow_build_holds_up_no_other(app, gate, log):
    @resource
    def client(host):
        log.add(host)
        if host == "slow":
            gate.wait()
        return host

    connect = app.task(concurrency=9, threads=True)(lambda host: client(host))
    slow = connect.each(["slow"] * 3).delay()
    gate.arrived()
    assert connect.delay("quick").get(30) == "quick"
    gate.open()
    assert (slow.get(60), log.lines()) == (["slow"] * 3, ["slow", "quick"])


def test_a_figure_is_shown_by_the_step_that_made_it(app, make_gate):
    gates = [make_gate(name) for name in "ab"]

    @app.task(concurrency=2)
    async def plot(x):
        if x:
            import matplotlib.pyplot as plt

            plt.subplots(figsize=(1, 1))
        await passing(gates[x])

    run = plot.each(range(2)).delay()
    gates[1].arrived()
    for gate, step in zip(gates, run, strict=True):
        gate.open()
        step.get(60)
    assert [len(step._notes(DISPLAY)) for step in run] == [0, 1]


def test_a_child_processs_output_is_kept_and_long_output_is_cut(app):
    @app.task(concurrency=2)
    async def talk():
        print("start", "x" * (2 * app_limit), "end")
        subprocess.run([sys.executable, "-S", "-c", "print('from a child')"])

    app_limit = app.conf.max_output_size
    (run := talk.delay()).get(60)
    assert re.fullmatch(r"start x+\n\[… [\d,]+ bytes of output left out …\]\nx+ end\nfrom a child\n", run.output)


def test_maps_chains_and_eager_runs_work_as_for_any_task(app):
    @app.task(concurrency=2)
    async def double(x):
        return 2 * x

    canvas = group(double.map([1, 2]), double.starmap([(3,)]), double.s(1) | double.s())
    assert canvas.delay().get(60) == canvas.apply().get() == [[2, 4], [6], 4]


@pytest.mark.parametrize(
    ("options", "said"),
    [({"concurrency": 0}, "1 or more"), ({"threads": True}, "add concurrency="), ({"threads": 4}, "true or false")],
)
def test_options_that_cannot_work_are_refused(app, options, said):
    with pytest.raises(ConfigurationError, match=said):
        app.task(**options)(lambda: None)


def test_a_base_class_may_have_its_own_use_for_the_name_threads(app):
    class Model(Task):
        threads = 2

    assert app.task(base=Model, bind=True, threads=4)(lambda self: self.threads).apply().get() == 4


def test_a_fleet_holds_the_cap_for_a_sender_that_knows_only_the_name(fleet, gate, tmp_path):
    (tmp_path / "waits.py").write_text(
        "from nbtasks import App\nfrom tests.support import Gate\nfrom tests.worker.sharing.waiting import passing\n"
        "app = App('project')\n@app.task(name='wait', concurrency=3)\nasync def wait(path): await passing(Gate(path))"
    )
    fleet.worker(app="waits")
    app = fleet.app()
    run = group(app.signature("wait", [gate.path]) for _ in range(8)).delay()
    gate.arrived(3)
    assert [len(steps) for steps in app.control.inspect(timeout=30).active().values()] == [3]
    gate.open()
    assert run.get(60) == [None] * 8
