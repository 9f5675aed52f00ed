import itertools
import textwrap
from pathlib import Path

import pytest

from tests.support.kernels import Kernel

START = "%load_ext nbtasks\napp.conf.worker_concurrency = 2\nimport importlib\nfrom tests.support import Gate, ended"
_numbers = itertools.count()


class Notebook:
    """A kernel, with the folder that its helper modules are in. In code, `LIB` stands for this test's own module."""

    def __init__(self, kernel, folder):
        self.kernel = kernel
        self.folder = Path(folder)
        self.name = f"lib{next(_numbers)}"

    def _fill(self, text):
        return textwrap.dedent(text).replace("LIB", self.name)

    def write(self, source, file="LIB.py"):
        path = self.folder / self._fill(file)
        path.parent.mkdir(exist_ok=True)
        path.write_text(self._fill(source))
        self.kernel.run("importlib.invalidate_caches()")

    def run(self, code):
        return self.kernel.run(self._fill(code))

    def value(self, expression):
        return self.kernel.value(f"({self._fill(expression)})")

    def refusal(self, code):
        return self.kernel.run(self._fill(code), may_fail=True).error["evalue"].replace(self.name, "LIB")

    def both(self, call):
        """What a step gives for `f(...)`, which has to be what the notebook gives."""
        in_a_step = self.value(call.replace("(", ".delay(", 1) + ".get(60)")
        assert in_a_step == self.value(call)
        return in_a_step


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with Kernel(folder) as kernel:
        kernel.run(START)
        yield kernel, folder


@pytest.fixture
def notebook(shared_kernel):
    return Notebook(*shared_kernel)


@pytest.fixture
def new_notebook(tmp_path):
    """Starts a kernel in which nbtasks is not loaded yet."""
    kernels = []

    def start(**environment):
        folder = tmp_path / f"notebook{len(kernels)}"
        folder.mkdir()
        kernels.append(Kernel(folder, **environment))
        kernels[-1].run("import importlib")
        return Notebook(kernels[-1], folder)

    yield start
    for kernel in kernels:
        kernel.close()
