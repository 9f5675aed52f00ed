import re
import subprocess
import sys
from pathlib import Path

import pytest

from nbtasks.canvas.options import OPTIONS, AsyncOptions
from nbtasks.core.routing import READERS, RouteOptions
from nbtasks.core.settings import SETTINGS, SettingValues
from nbtasks.tasks.options import TASK_OPTIONS, TaskOptions
from nbtasks.tasks.retries import RETRY_OPTIONS, RetryOptions

PROGRAM = """
from typing import Any, assert_type

from nbtasks import App, AsyncResult, GroupResult, Task, group, resource, shared_task, task
from nbtasks.control.control import Control
from nbtasks.schedule import Schedule

app = App()

@app.task
def add(x: int, y: int) -> int:
    return x + y

@app.task(bind=True, max_retries=1)
def bound(self: Task[Any, Any], x: int) -> str:
    return str(self.request.id)

@shared_task(name="length")
def length(text: str) -> int:
    return len(text)

@app.task
async def later(x: int) -> float:
    return x / 2

@resource
def token() -> str:
    return ""

async def waits() -> None:
    assert_type(await add.delay(1, 2), int)

assert_type(add.delay(1, 2).get(), int)
assert_type(add(1, 2), int)
assert_type(bound.delay(1), AsyncResult[str])
assert_type(later.delay(1).get(), float)
assert_type(~(bound.s(1) | length.s()), int)
assert_type(group(add.s(1, 2)).delay(), GroupResult)
assert_type(length.each(add.lazy(1, 2)).delay(), GroupResult)
assert_type(token(), str)
add.delay("x")  # wrong
bound.delay("x")  # wrong
length.delay_on_commit(1)  # wrong

class Scaled(Task[Any, Any]):
    factor = 2

@app.task(base=Scaled, factor=3)
def scaled(x: int) -> int:
    return x

@task(base=Scaled, bind=True, factor=3)
def both(self: Scaled, x: int) -> int:
    return x

assert_type(scaled.delay(1).get(), int)
assert_type(both.delay(1).get(), int)
assert_type(app.control, Control)
assert_type(app.schedule, Schedule)
App(worker_concurrency=2, result_expires="1h")
add.apply_async((1, 2), countdown="1min", queue="math")
add.signature((1, 2), immutable=True)
bound.retry(countdown=1, max_retries=2)
App(worker_concurency=2)  # wrong
app.task(max_retrys=1)  # wrong
shared_task(cache=["yes"])  # wrong
add.apply_async((1, 2), countdwon=1)  # wrong
add.s(1).set(priority="high")  # wrong
bound.retry(link=add.s(1))  # wrong
"""


def test_a_users_code_is_checked_against_the_tasks_own_types(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports", "silent", program]
    report = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", report))) == wrong, report


@pytest.mark.parametrize(
    ("typed", "table"),
    [
        (TaskOptions, TASK_OPTIONS),
        (AsyncOptions, OPTIONS),
        (RetryOptions, RETRY_OPTIONS),
        (RouteOptions, READERS),
        (SettingValues, SETTINGS),
    ],
)
def test_editors_are_told_of_exactly_the_options_that_are_read(typed, table):
    assert typed.__optional_keys__ == set(table)
    assert not typed.__required_keys__
