"""What `%debug` has after a step's failure."""


def debug(kernel, *commands):
    """What the debugger prints for these commands."""
    cell = kernel.start("%debug")
    for command in (*commands, "quit"):
        kernel.client.get_stdin_msg(timeout=90)
        kernel.client.input(command)
    kernel.until(lambda: cell.done)
    return cell.stdout


def test_the_users_frames_get_the_room_before_a_librarys(kernel):
    kernel.run("""
import traceback, numpy as np, pandas as pd
@task
def summarise(rows):
    df = pd.DataFrame({"key": np.arange(rows) % 7, "a": np.ones(rows), "b": np.ones(rows)})
    return df.groupby("key").agg({"a": lambda column: column.missing})
def frames(error):
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
""")
    kernel.run("errors = ended(summarise.each([50_000] * 12).delay()).get(propagate=False)")
    assert kernel.value("{frames(error)[0].f_locals['df'].shape for error in errors}") == "{(50000, 3)}"
    depth = int(kernel.value("len(frames(errors[0]))"))
    kernel.run("summarise.delay(50_000).get()", may_fail=True)
    assert "('sum', 50000)" in debug(kernel, f"up {depth - 1}", "p 'sum', int(df.a.sum())")


def test_args_and_globals_are_as_at_the_failure(kernel):
    kernel.run("""
RATE, seen, ONLY_THE_HELPERS = 3, [], "then"
def helper(): return ONLY_THE_HELPERS
@task
def scale(x, *more, unit="m", **options):
    seen.append(x)
    x += 1
    return helper() and RATE / 0
""")
    kernel.run("run = ended(scale.delay(7, 8, fast=True))\nRATE, ONLY_THE_HELPERS, LATER = 99, 'now', 'later'")
    kernel.run("run.get()", may_fail=True)
    shown = debug(
        kernel,
        "args",
        "p 'globals', RATE, seen, ONLY_THE_HELPERS, LATER",
        "p 'inside', [RATE * n for n in (1, 2)]",
        "('bare', RATE, sorted(locals().keys() & {'x', 'RATE'}))",
    )
    assert "x = 8\nunit = 'm'\nmore = (8,)\noptions = {'fast': True}\n" in shown
    assert "('globals', 3, [7], 'then', 'later')" in shown
    assert "('inside', [3, 6])" in shown
    assert "('bare', 3, ['x'])" in shown
    assert kernel.value("(RATE, seen)") == "(99, [])"


def test_a_global_that_holds_a_credential_or_does_not_fit_is_a_placeholder(kernel):
    kernel.run("""
import os
os.environ["SHOP_TOKEN"] = TOKEN = "tok-" + "9f8e7d6c5b4a" * 2
LARGE = bytes(20 << 20)
@task
def uses(x):
    return len(TOKEN) + len(LARGE) + x / 0
""")
    kernel.run("uses.delay(5).get()", may_fail=True)
    shown = debug(kernel, "p TOKEN", "p LARGE", "args")
    assert "left out" in shown and "tok-9f8e" not in shown
    assert "‹20,971,520 bytes›" in shown and "x = 5" in shown


def test_the_users_frames_in_an_errors_cause_have_their_variables(kernel):
    kernel.run("""
def parse(text):
    return int(text)
@task
def wraps():
    try:
        parse("seven")
    except ValueError as error:
        raise RuntimeError("unreadable") from error
cause = ended(wraps.delay()).result.__cause__
""")
    assert kernel.value("cause.__traceback__.tb_next.tb_frame.f_locals['text']") == "'seven'"
