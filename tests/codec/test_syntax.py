"""Cells in the syntax of each supported Python."""

import sys

import pytest

from tests.support import in_cell

late_annotations = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")


def test_a_task_with_constant_slices_runs_and_is_cached(app, log, monkeypatch):
    cell = f"@task(cache=True)\ndef ends(xs):\n    print(file=open({log.path!r}, 'a'))\n    return xs[:2], xs[-1::1]"
    for _ in range(2):
        assert in_cell(app, cell, monkeypatch).ends.delay([1, 2, 3]).get(60) == ([1, 2], [3])
    assert len(log.lines()) == 1


def test_a_classs_annotations_are_there_in_a_step(app, monkeypatch):
    cell = """
import dataclasses, typing
class Plain:
    x: int
@dataclasses.dataclass
class Data:
    y: str
class Row(typing.NamedTuple):
    z: float
class Keys(typing.TypedDict):
    k: bytes
@task
def hints():
    return [typing.get_type_hints(cls) for cls in (Plain, Data, Row, Keys)], Data("a"), Row(1.0)
"""
    main = in_cell(app, cell, monkeypatch)
    assert main.hints.delay().get(60) == main.hints()


@late_annotations
@pytest.mark.parametrize("cache", [False, True])
def test_annotations_may_name_what_is_defined_later_or_never(app, monkeypatch, cache):
    cell = f"""
import dataclasses, threading
unsendable = threading.Lock()
@dataclasses.dataclass
class Node:
    value: int
    parent: Node | None = None
    extra: Missing = None
    def child(self, step: list[Missing] = 1) -> Node:
        return Node(self.value + step, self)
@task(cache={cache})
def grow(node: Node, *, how: Missing = None) -> Later:
    return node.child()
"""
    main = in_cell(app, cell, monkeypatch)
    assert main.grow.delay(main.Node(1)).get(60) == main.Node(2, main.Node(1))
    assert "Missing" in repr(main.grow)
