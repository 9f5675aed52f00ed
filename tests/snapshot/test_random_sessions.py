"""Whatever a user does in a notebook, each step gives what the same call gave in the kernel at the send."""

import random

import pytest

CONFIG = """
RATE = {a}
TABLE = {{"k": {b}, "nested": [{a}]}}
class Rule:
    bonus = {b}
    def apply(self, x):
        return x {operator} self.bonus + RATE
rule = Rule()
def set_rate(rate):
    global RATE
    RATE = rate
def base(x):
    return x {operator} {b} + RATE
"""
LOGIC = """
import LIB_config
from LIB_config import RATE, TABLE, base, rule
from nbtasks import task
OFFSET = {a}
def compute(x):
    through_module = LIB_config.base(x), LIB_config.rule.apply(x), repr(LIB_config.TABLE)
    return x {operator} OFFSET, RATE, base(x), through_module, kept(x)
def kept(x):
    return repr(TABLE), rule.apply(x)
@task
def by_name(x):
    return compute(x), {b}
"""
CELL = """
FACTOR = {a}
def helper(x):
    return x {operator} {b} * FACTOR
@task
def from_cell(x):
    shown = str(decimal.Decimal(x) / 7), str(numpy.array([x / 7])), os.environ.get("SESSION_MODE")
    return helper(x), LIB_logic.compute(x), imported_once(x), LIB_config.RATE, shown
"""
STATEMENTS = [
    "importlib.reload(LIB_config)",
    "importlib.reload(LIB_logic)",
    "LIB_config.RATE = {a}",
    "LIB_config.set_rate({a})",
    "LIB_config.TABLE['k'] = {a}",
    "LIB_config.TABLE['nested'].append({a})",
    "LIB_config.TABLE = dict(k={a}, nested=[])",
    "LIB_logic.TABLE['k'] = {b}",
    "LIB_config.Rule.bonus = {a}",
    "LIB_config.rule.bonus = {a}",
    "LIB_logic.OFFSET = {a}",
    "LIB_logic.base = lambda x: x + FACTOR",
    "LIB_config.base = helper",
    "from LIB_config import base as imported_once",
    "FACTOR = {a}",
    "decimal.getcontext().prec = {a}",
    "numpy.set_printoptions(precision={b})",
    "os.environ['SESSION_MODE'] = '{a}'",
    "spoil.delay();",
]
START = """
import decimal, os, numpy, LIB_config, LIB_logic
from LIB_config import base as imported_once
sent = []
def send(f, x, countdown):
    sent.append((f.apply_async((x,), countdown=countdown), f(x)))
@task
def spoil():
    LIB_config.RATE = LIB_logic.OFFSET = -1
    decimal.getcontext().prec = 1
    numpy.set_printoptions(precision=0)
    os.environ["SESSION_MODE"] = "spoiled"
"""


@pytest.mark.parametrize("seed", range(8))
def test_each_step_gives_what_the_kernel_gave_at_the_send(notebook, seed):
    rng = random.Random(seed)
    done = []

    def filled(template):
        done.append(template.format(a=rng.randint(2, 9), b=rng.randint(2, 9), operator=rng.choice("+-*")))
        return done[-1]

    notebook.write(filled(CONFIG), "LIB_config.py")
    notebook.write(filled(LOGIC), "LIB_logic.py")
    notebook.run(START + filled(CELL))
    for _ in range(60):
        action = rng.choices(["send", "statement", "edit a cell", "edit a module"], [8, 10, 1, 3])[0]
        if action == "send":
            task = rng.choice(["from_cell", "from_cell", "LIB_logic.by_name"])
            notebook.run(filled(f"send({task}, {{a}}, {rng.choice([0, 0, 0.2])})"))  # some run after later changes
        elif action == "statement":
            notebook.run(filled(rng.choice(STATEMENTS)))
        elif action == "edit a cell":
            notebook.run(filled(CELL))
        else:
            source, file = rng.choice([(CONFIG, "LIB_config.py"), (LOGIC, "LIB_logic.py")])
            notebook.write(filled(source), file)
    assert int(notebook.value("len(sent)")) >= 10
    wrong = notebook.value("[(n, run.get(60), right) for n, (run, right) in enumerate(sent) if run.get(60) != right]")
    assert wrong == "[]", wrong + "".join(f"\n{step}" for step in done)
