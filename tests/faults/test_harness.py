import subprocess
import sys

import psutil
import pytest

from tests.faults import usage
from tests.faults.faults import FAULTS
from tests.faults.harness import survive
from tests.support.workers import KINDS


@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", KINDS)
def test_canvases_graphs_caps_and_capacities_survive_every_kind_of_fault(kind, tmp_path):
    injected, figures, _ = survive(kind, tmp_path, 1, faults=20, steps=3000, lease=1, may_starve=True)
    assert len(injected) == len(FAULTS[kind])
    assert figures["steps"] >= 3000
    for what in (
        "in graphs",
        "with concurrency=",
        "with needs=",
        "of detached runs" if kind == "sqlite" else "encrypted",
    ):
        assert figures[f"steps {what}"], what


def watch_while(statement):
    """Watches a process that carries out this statement between each two samples."""
    source = f"import os, sys\nkept = []\nfor _ in sys.stdin:\n    {statement}\n    print(flush=True)"
    watch = usage.Watch(warm_up=0)
    with psutil.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as it:
        for _ in range(40):
            it.stdin.write(b"\n")
            it.stdout.readline()
            watch.sample([it])
    return watch.check()


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("kept.append(b'x' * (2 << 20))", "has grown: memory"),
        ("kept.append(open(os.devnull))", "has grown: files"),
        ("kept = kept or [open(os.devnull) for _ in range(200)]", "held too much: files"),
    ],
)
def test_the_watch_fails_on_a_process_that_leaks(statement, said):
    with pytest.raises(AssertionError, match=said):
        watch_while(statement)


def test_the_watch_passes_a_process_that_only_warms_up():
    assert watch_while("kept = kept[-4:] + [b'x' * (4 << 20)]")["memory of a process, in kB"] > 20_000
