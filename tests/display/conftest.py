import pytest

from tests.support.kernels import Kernel

SET_UP = """
%load_ext nbtasks
from tests.support import Gate, eventually

@task
def square(x):
    return x * x

@task
def total(xs):
    return sum(xs)

@task
def held(x, gate):
    gate.wait()
    return x
"""


@pytest.fixture(scope="session")
def one_kernel(tmp_path_factory, private_home):
    with Kernel(tmp_path_factory.mktemp("kernel"), NBTASKS_WORKER_CONCURRENCY="2") as kernel:
        kernel.run(SET_UP)
        yield kernel


@pytest.fixture
def kernel(one_kernel, gate):
    """A kernel with the extension, a few tasks, and this test's `gate`."""
    one_kernel.run(f"gate = Gate({gate.path!r})")
    return one_kernel
