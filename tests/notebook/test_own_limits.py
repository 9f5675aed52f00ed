"""The rate limits and caps of a cell's task are its notebook's own."""

from nbtasks import App
from nbtasks.core.plan import THROTTLED
from tests.support import Gate, eventually
from tests.support.kernels import Kernel

DEFINE = """
from tests.worker.sharing.waiting import passing
app.conf.worker_concurrency = 1

@task(concurrency=2)
async def fetch(x, gate):
    await passing(Gate(gate))

@task
def numbers():
    return list(range(9))
"""
RUNNING = "sum(len(lease.claims) for lease in app._engine.connection.store.leases())"
PRINT_STORE = "print(app._engine.connection.store.location)"


def test_notebooks_have_their_own_caps_and_keep_them_through_a_rename(open_notebook, tmp_path):
    gates = [Gate(tmp_path / name) for name in ("gate of one", "gate of other")]
    for name in "one.ipynb", "other.ipynb":
        (tmp_path / name).write_text("{}")
    one, other = open_notebook("one.ipynb"), open_notebook("other.ipynb")
    try:
        one.run(DEFINE + f"fetch.each(range(9), gate={gates[0].path!r}).apply_async(detach=True);")
        other.run(DEFINE + f"fetch.each(numbers.lazy(), gate={gates[1].path!r}).delay();")
        assert [len(gate.arrived(2)) for gate in gates] == [2, 2]
        other.run("app.control.concurrency(fetch, 3);")
        assert (len(gates[1].arrived(3)), other.value(RUNNING)) == (3, "5")

        one.run("app.close()")
        (tmp_path / "one.ipynb").rename(tmp_path / "renamed.ipynb")
        open_notebook("renamed.ipynb").run("app.control.concurrency('notebook.fetch', 4);")
        assert (len(gates[0].arrived(4)), other.value(RUNNING)) == (4, "7")

        outside = App("notebook", broker=f"sqlite:///{other.run(PRINT_STORE).stdout.strip()}", set_as_current=False)
        outside.control.concurrency("notebook.fetch", 5)
        assert [len(gate.arrived(5)) for gate in gates] == [5, 5]
        outside.close()
    finally:
        for gate in gates:
            gate.open()
    eventually(lambda: other.value("any(not run.ready() for run in app.runs())") == "False")


def test_on_a_fleet_a_modules_task_has_one_rate_limit_and_a_cells_task_one_for_each_notebook(make_fleet, tmp_path):
    fleet = make_fleet("redis", secret="both kernels and the worker have it")
    fleet.worker()
    send = (
        "%load_ext nbtasks\nfrom tests.support.tasks import add\n"
        "@task(rate_limit='1/h')\ndef fetch(): pass\n"
        "app.control.rate_limit(add, '1/h') if first else None\n"
        "shared = add.delay(1, 2)\nfetch.delay().get(60)\nagain = fetch.delay()\n"
    )
    throttled = f"[it._reference.reader.record(0).state == {THROTTLED} for it in (shared, again)]"
    with Kernel(tmp_path, **fleet.environment()) as one, Kernel(tmp_path, **fleet.environment()) as other:
        for kernel in one, other:
            kernel.run(f"first = {kernel is one}\n{send}")
        eventually(lambda: [one.value(throttled), other.value(throttled)] == ["[False, True]", "[True, True]"])
