import contextlib
import os
import pty
import subprocess
import sys

from tests.support.kernels import ROOT


def test_a_script_on_a_terminal_gets_a_bar_without_notebook_libraries(tmp_path, gate):
    script = f"""
import sys
from nbtasks import App
from tests.support import Gate

@App("script", worker_concurrency=2).task
def work(x):
    print("working on", x)
    if x:
        Gate({gate.path!r}).wait()
    return x

print(work.each([0, 1]).delay().get(), sorted({{"IPython", "ipywidgets", "graphviz"}} & sys.modules.keys()))
"""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.closing(os.fdopen(ours, "rb", 0)) as terminal:
            seen = b""
            while b"[##########..........] 1 of 2" not in seen or b"[work(0)] working on 0" not in seen:
                seen += terminal.read(1000)
            gate.open()
            assert process.stdout.read() == b"[0, 1] []\n"


def test_terminal_ipython_gets_text(tmp_path):
    lines = [
        "%load_ext nbtasks",
        "invert = task(name='invert')(lambda x: 1 / x)",
        "run = invert.each([1, 0]).delay()",
        "run.get(propagate=False);",
        "run",
        "run[0]",
        "%nbtasks",
    ]
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--no-confirm-exit"]
    said = subprocess.run(
        command, input="\n".join(lines), cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    for part in ("invert ×2: failed", "invert(0) failed: ZeroDivisionError", "Result of invert(1): 1.0", "served by"):
        assert part in said.stdout
