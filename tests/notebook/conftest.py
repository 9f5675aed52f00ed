import pytest

from tests.support.kernels import Kernel

START = "%load_ext nbtasks\napp.conf.worker_concurrency = 2\nfrom tests.support import Gate, Log, ended"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run(START)
        yield kernel


@pytest.fixture
def open_notebook(tmp_path):
    """Starts kernels in one folder, as JupyterLab does for a notebook of that name."""
    kernels = []

    def start(name="analysis.ipynb"):
        kernels.append(Kernel(tmp_path, JPY_SESSION_NAME=str(tmp_path / name)))
        kernels[-1].run(START)
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()
