"""What a real kernel shows for `name?` and for the Tab key."""

import re
from pathlib import Path

import pytest

from tests.support.kernels import Kernel

DOCS = Path(__file__).parent.parent / "docs"
CELL = '''
from nbtasks import App, chord, group, task

app = App("help")

@task
def add(x, y):
    """Add two numbers."""
    return x + y

call = add.s(1, 2)
members = add.each([1, 2], y=1)
series = call | call
joined = chord(members, call)
run = app.AsyncResult("an id")
runs = members.freeze()
'''


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("help")) as kernel:
        kernel.run(CELL)
        yield kernel


def reply_to(kernel, request):
    while True:
        reply = kernel.client.get_shell_msg(timeout=90)
        if reply["parent_header"]["msg_id"] == request:
            return reply["content"]


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("add.delay", ["Send the task to a worker", "Args:", ">>> add.delay(1, 2)"]),
        ("App", ["Holds tasks and settings", "broker:", "Example:"]),
        ("group.delay", ["Send this canvas", "Args:", ">>> group("]),
        ("task", ["Make a function a task", "Args:", ">>> @task"]),
        ("add", ["Add two numbers."]),
    ],
)
def test_a_question_mark_shows_the_names_own_help(kernel, name, texts):
    [page] = reply_to(kernel, kernel.client.execute(f"{name}?"))["payload"]
    assert [text for text in texts if text not in page["data"]["text/plain"]] == []


def documented(page, heading):
    """The names in code spans under a heading."""
    section = re.split(r"^#+ ", (DOCS / page).read_text().split(f"# {heading}")[1], flags=re.MULTILINE)[0]
    return set(re.findall(r"`(\w+)[`(]", section))


@pytest.mark.parametrize(
    ("names", "sections"),
    [
        (["app"], [("reference.md", "`App(")]),
        (["add"], [("reference.md", "A task"), ("tasks.md", "Options")]),
        (["call", "members", "series", "joined"], [("reference.md", "A canvas")]),
        (["run", "runs"], [("reference.md", "A handle"), ("results.md", "Any handle"), ("results.md", "A group's")]),
    ],
    ids=["app", "task", "canvas", "handle"],
)
def test_tab_offers_the_documented_names_and_no_others(kernel, names, sections):
    offered = set()
    for name in names:
        matches = reply_to(kernel, kernel.client.complete(f"{name}."))["matches"]
        offered |= {match.rpartition(".")[2] for match in matches}
    expected = set().union(*(documented(*section) for section in sections))
    assert offered - expected == set()
    existing = kernel.value(
        f"[n for n in {sorted(expected)} if any(hasattr(type(x), n) for x in [{', '.join(names)}])]"
    )
    assert set(re.findall(r"\w+", existing)) <= offered
