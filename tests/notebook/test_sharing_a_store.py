"""Notebooks on one store leave each other alone, and a schedule stays its notebook's."""

import json
import subprocess
import sys
import uuid
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from nbtasks.runs.ticks import time_text
from tests.display.reading import press, sees, text_of
from tests.notebook.conftest import START
from tests.support import ROOT, eventually
from tests.support.kernels import Kernel
from tests.support.release import unpack_release
from tests.support.servers import RedisServer, shared

PAUSED = "The schedule entry 'report' is paused. app.schedule.resume('report') starts it again.\n"
REPORT = "app.add_periodic_task({}, signature('add', (1, {})), name='report');"


def become(kernel, path, url=None, prefix=None):
    """What a new kernel for the notebook at this path knows, without the time that it takes to start one."""
    kernel.run(f"app.close()\ndel app\nnbtasks.notebook._own_app = None\n__session__ = {path and str(path)!r}")
    kernel.run("%reload_ext nbtasks\nfrom tests.support.tasks import add")
    kernel.run(f"app.conf.update(worker_concurrency=1, broker_url={url!r}, key_prefix={prefix!r})")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    with Kernel(folder) as one, Kernel(folder) as other:
        for kernel in one, other:
            kernel.run(START + "\nimport nbtasks")
        yield one, other


@pytest.fixture(params=["named", "with no path"])
def on_one_redis(kernels, tmp_path, request):
    prefix = uuid.uuid4().hex
    for kernel, name in zip(kernels, ["one.ipynb", "other.ipynb"], strict=True):
        (tmp_path / name).write_text("{}")
        become(kernel, tmp_path / name if request.param == "named" else None, shared(RedisServer).url, prefix)
        kernel.run(f"app.conf.home = {str(tmp_path)!r}")
    yield kernels
    for kernel in kernels:
        kernel.run("app.close()")


def test_entries_of_one_name_in_two_notebooks_both_fire_and_are_paused_apart(on_one_redis):
    one, other = on_one_redis
    count = "len(app.runs(entry='report'))"
    for number, kernel in enumerate(on_one_redis):
        kernel.run(REPORT.format(0.1, number))
    for number, kernel in enumerate(on_one_redis):
        eventually(lambda kernel=kernel: int(kernel.value(count)) >= 3)
        calls = "{repr(run).split()[2] for run in [*app.runs(entry='report'), app.schedule['report'].last_run] if run}"
        assert kernel.value(calls) == f"{{'{number})'}}"
    one.run("app.schedule.pause('report')")
    stopped_at, going_from = one.value(count), int(other.value(count))
    eventually(lambda: int(other.value(count)) >= going_from + 2)
    assert one.value(count) == stopped_at


def test_purge_spares_other_notebooks_steps_unless_it_is_told(on_one_redis):
    one, other = on_one_redis
    other.run("run = app.send_task('add', (1, 2))")
    one.run("app.send_task('add', (1, 2), queue='gpu')\napp.send_task('add', (1, 2), countdown=1000);")
    assert one.run("%nbtasks purge gpu").stdout.startswith("Cancelled 1 waiting step.\nLeft 1 unfinished run")
    assert one.value("app.control.purge()") == "1"
    assert other.value("run.state") == "'PENDING'"
    assert one.run("%nbtasks purge --all").stdout == "Cancelled 1 waiting step.\n"
    assert other.value("run.state") == "'REVOKED'"


def test_a_pause_follows_its_notebook_between_stores_and_through_a_rename(kernels, tmp_path):
    one, other = kernels
    path, renamed = tmp_path / "Untitled.ipynb", tmp_path / "sales.ipynb"
    path.write_text("{}")
    paused = "app.schedule['report'].paused"
    become(one, path)
    assert one.run(REPORT.format(1000, 1)).stdout == ""
    one.run(f"app.schedule.pause('report')\n%nbtasks connect sqlite:///{tmp_path}/first")
    assert one.value(paused) == "True"
    one.run("app.schedule.resume('report')\n%nbtasks disconnect")
    assert one.value(paused) == "False"
    one.run(f"%nbtasks connect sqlite:///{tmp_path}/first\napp.schedule.pause('report')\napp.close()")

    path.rename(renamed)
    for url in None, f"sqlite:///{tmp_path}/first", f"sqlite:///{tmp_path}/second":
        become(other, renamed, url)
        assert other.run(REPORT.format(1000, 1)).stdout == PAUSED
    other.run("app.conf.beat_schedule = {'other': {'task': 'add', 'schedule': 1000}}\napp.schedule.pause('other')")
    assert "'other' is paused" in other.run("app.conf.beat_schedule = {'other': {'task': 'add', 'schedule': 9}}").stdout
    path.write_text("{}")
    become(one, path)
    assert one.run(REPORT.format(1000, 1)).stdout == ""  # a new notebook with the old name


def test_no_tick_is_repeated_or_lost_as_a_schedule_moves_and_the_secret_changes(kernels, tmp_path):
    kernel, url = kernels[0], shared(RedisServer).url
    become(kernel, tmp_path / "moving.ipynb", prefix=uuid.uuid4().hex)
    kernel.run(f"app.conf.home = {str(tmp_path)!r}")
    kernel.run("app.add_periodic_task(0.1, add.s(1, 2), name='report', catch_up=True)")
    kernel.run("from nbtasks.core.run_context import read_context\nfrom datetime import datetime\nconnections = []")
    for change in "", f"%nbtasks connect {url}", "app.conf.secret = 'late'", "%nbtasks disconnect":
        kernel.run(f"{change}\nbefore = len(app.runs(9999))\nconnections.append(app._engine.connection)")
        eventually(lambda: kernel.value("len(app.runs(9999)) >= before + 2") == "True")
    kernel.run("app.schedule.pause('report')\ndel connections[1], connections[0]")
    ticks = "[read_context(run.context).scheduled_at for each in connections for run in each.store.runs(9999)]"
    times = json.loads(kernel.value(f"sorted(datetime.fromisoformat(tick).timestamp() for tick in {ticks})"))
    newest = "read_context(connections[0].store.runs(1)[0].context).tick"
    assert kernel.value(f"b'report' in bytes.fromhex({newest})") == "False"  # sent with the secret
    assert [round((time - times[0]) * 10) for time in times] == list(range(len(times)))


def test_a_tick_is_named_by_its_entry_and_time_and_is_opened_by_that(kernels, tmp_path):
    kernel = kernels[0]
    become(kernel, tmp_path / "ticks.ipynb")
    kernel.run(f"app.conf.home = {str(tmp_path)!r}\n" + REPORT.format(0.2, 41))
    eventually(lambda: kernel.value("len(app.runs()) >= 2") == "True")
    kernel.run("app.schedule.pause('report')\nfirst = ended(app.runs()[-1])")
    kernel.run("for n in range(210):\n    add.apply_async((n, n), countdown=1000)")
    table = kernel.run("%nbtasks runs entry=report")
    name = " ".join(table.text.splitlines()[-1].split()[1:5])
    assert name.startswith("report @ 20") and "add" not in table.text
    assert kernel.value(f"app.runs()[{name!r}] == first") == "True"
    assert kernel.value("app.runs()['report @ 20'] == app.schedule['report'].last_run") == "True"
    assert "no run named" in kernel.run("app.runs()['report @ 1999']", may_fail=True).error["evalue"]
    assert "app.runs()['report @ 20" in text_of(table.html)
    press(kernel, table, name)
    sees(kernel, table, "Result 42")


def test_the_two_ticks_of_a_repeated_hour_have_different_names():
    first = datetime(2031, 10, 26, 2, 30, tzinfo=ZoneInfo("Europe/Paris"))
    assert time_text(first) == "2031-10-26 02:30:00+0200"
    assert time_text(first.replace(fold=1)) == "2031-10-26 02:30:00+0100"
    assert time_text(first.replace(hour=7)) == "2031-10-26 07:30:00"


RELEASED = """
import sys, nbtasks
__session__ = sys.argv[1]
for url in None, sys.argv[2]:
    app = nbtasks.App("notebook", broker=url, home=sys.argv[3])
    name = "report" if url else "local"
    app.add_periodic_task(1000, "add", name=name)
    app.add_periodic_task(1000, "add", name=name + " going")
    app.schedule.tick()
    app.schedule.pause(name)
    print(app.schedule[name + " going"].next_at.timestamp())
"""


def test_the_pauses_and_places_that_the_release_stored_still_hold(kernels, tmp_path):
    kernel, path, url = kernels[0], tmp_path / "old.ipynb", f"sqlite:///{tmp_path}/shared"
    path.write_text("{}")
    folder = kernel.run("import os\nprint(os.getcwd())").stdout.strip()
    words = [sys.executable, "-c", RELEASED, path, url, tmp_path / "home"]
    environment = {"PYTHONPATH": unpack_release(tmp_path / "release")}
    times = subprocess.run(words, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True).stdout.split()
    for name, broker, next_at in zip(["local", "report"], [None, url], times, strict=True):
        become(kernel, path, broker)
        kernel.run(f"app.conf.home = {str(tmp_path / 'home')!r}")
        define = "app.add_periodic_task(1000, add.s(1, 2), name={!r});"
        assert "is paused" in kernel.run(define.format(name)).stdout
        assert kernel.run(define.format(f"{name} going")).stdout == ""
        assert kernel.value(f"app.schedule['{name} going'].next_at.timestamp()") == next_at


def test_tutorial_8_runs_again_after_it_was_stopped_at_its_pause(kernels, tmp_path):
    kernel = kernels[1]
    become(kernel, tmp_path / "08-schedules.ipynb")
    cells = json.loads((ROOT / "notebooks/08-schedules.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    until_pause = code[: 1 + next(number for number, cell in enumerate(code) if ".pause(" in cell)]
    for cell in until_pause:
        kernel.run(cell)
    assert "'average' is paused" in "".join(kernel.run(cell).stdout for cell in until_pause)
    kernel.run("app.close()")
