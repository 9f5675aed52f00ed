"""A notebook on a Dask cluster."""

from tests.notebook.test_debugging import debug
from tests.support import eventually, is_running
from tests.support.kernels import Kernel


def test_a_notebook_connects_debugs_disconnects_and_dies(cluster, tmp_path, gate):
    with Kernel(tmp_path) as kernel:
        kernel.run(f"""
%load_ext nbtasks
import os
from distributed import Client
from tests.support import Gate
app.conf.worker_concurrency = 1
client, gate = Client({cluster.address!r}), Gate({gate.path!r})
@task
def where(divisor=1):
    place = os.environ.get("WHERE", "here")
    print("running", place)
    return 1 / divisor and place
@task
def waits():
    gate.wait()
""")
        assert "Did you mean 'client'?" in kernel.run("%nbtasks connect clint", may_fail=True).stderr
        assert "has 2 workers with 4 threads" in kernel.run("%nbtasks connect client").stdout
        assert "running on the cluster" in kernel.run("where.delay().get()").stdout

        kernel.run("where.delay(0).get()", may_fail=True)
        assert "('on the cluster', 0)" in debug(kernel, "p place, divisor")

        kernel.run("waiting = waits.delay()")
        [executor] = gate.arrived()
        assert "go on there" in kernel.run("%nbtasks disconnect").stdout
        assert kernel.value("(where.delay().get(), waiting.state)") == "('here', 'STARTED')"
    eventually(lambda: not is_running(executor))
