import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
from typing import Any, assert_type

from nbtasks import App, AsyncResult, GroupResult, Task, group, resource, shared_task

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
assert_type(token(), str)
add.delay("x")  # wrong
bound.delay("x")  # wrong
length.delay_on_commit(1)  # wrong
"""


def test_a_users_code_is_checked_against_the_tasks_own_types(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports", "silent", program]
    report = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", report))) == wrong, report
