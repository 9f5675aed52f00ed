import pytest


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("breakpoint()", "breakpoint()"),
        ("import pdb; pdb.set_trace()", "pdb.set_trace()"),
        ("import pdb; pdb.Pdb().set_trace()", "pdb.set_trace()"),
        ("input('Go on? ')", "input()"),
        ("import getpass as module; module.getpass()", "getpass()"),
        ("getpass()", "getpass()"),
    ],
)
def test_a_task_that_prompts_fails_with_the_reason_and_points_to_debug(kernel, line, named):
    kernel.run(f"from getpass import getpass\n@task\ndef asks(x):\n    {line}\n    return x")
    message = kernel.run("asks.delay(1).get(60)", may_fail=True).error["evalue"]
    assert named in message and "no keyboard" in message and "%debug" in message


def test_a_task_that_supplies_its_own_standard_input_can_read_it(kernel):
    kernel.run("""
import io, sys
@task
def answers():
    before, sys.stdin = sys.stdin, io.StringIO("yes")
    try:
        return input()
    finally:
        sys.stdin = before
""")
    assert kernel.value("answers.delay().get(60)") == "'yes'"


NAMES = """
from nbtasks import signature
@task(bind=True)
def dispatch(self, name, padding=None):
    return self.replace(signature(name if isinstance(name, str) else name[-1]))
@task
def first(): return 1
@task
def second(): return 2
@task(name="z")
def short(): return 3
others = [task(abs, name=name) for name in ("north", "south", "east.west")]
@task(bind=True)
def indirect(self): return self.replace(signature("notebook.second"))
"""


@pytest.mark.parametrize(
    ("flow", "last"),
    [
        ("dispatch.each([first.name] * 200 + [second.name])", "2"),
        ("dispatch.each([['x' * 100_000, second.name]])", "2"),
        ("dispatch.each(['z'])", "3"),
        ("dispatch.each([indirect.name])", "2"),
    ],
)
def test_a_step_can_send_a_cells_task_by_name_wherever_the_run_mentions_it(kernel, flow, last):
    kernel.run(NAMES)
    assert kernel.value(f"{flow}.delay().get(60)[-1]") == last
