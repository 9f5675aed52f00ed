import pytest

from nbtasks import App
from nbtasks.core import current
from nbtasks.integrations.dask import DaskWorkers
from tests.support.dask_cluster import DaskCluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Two workers of two threads, of which one has a GPU. No test may harm it."""
    with DaskCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_worker(WHERE="on the cluster")
        cluster.start_worker("--resources", "gpu=1 memory=8e9", WHERE="on the cluster")
        cluster.wait_for_workers()
        yield cluster


@pytest.fixture(scope="package")
def dask_app(cluster, private_home):
    app = App("on-dask", worker_concurrency=1, set_as_current=False)
    with DaskWorkers(app, cluster.client):
        yield app
    app.close()


@pytest.fixture
def app(dask_app):
    before = dict(dask_app.conf)
    dask_app.set_current()
    yield dask_app
    dask_app.conf.update(before)
    current.latest_app = None
