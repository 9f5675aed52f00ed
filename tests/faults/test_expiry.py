import os

import pytest
import redis

from nbtasks import group
from tests.faults import audit
from tests.support import eventually
from tests.support.workers import Fleet

LIVE = "workers", "leases", "holds", "idle", "mail_waiters"  # what a worker has while it is up


def send_heavy_runs(app):
    """Code with a large global, a shared argument and large results, in runs that succeed and one that fails."""
    table = os.urandom(2 << 20)
    grow = app.task(lambda shared, size: table[:1] + os.urandom(size), name="grow")
    shared = os.urandom(2 << 20)
    sizes = [2 << 20, 2 << 20], [50_000] * 40, [100] * 100, [-1]
    return [group(grow.s(shared, size) for size in some).delay() for some in sizes]


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_expiry_gives_back_the_room_of_code_arguments_and_results(kind, tmp_path):
    with Fleet(kind, tmp_path, secret="s", worker_lease=2) as fleet:
        folder, app = tmp_path / "store", fleet.app(result_expires=0.1)

        def used():
            if kind == "sqlite":  # the log is used over and over, and has a bounded size
                return sum(file.stat().st_size for file in [folder / "store.db", *folder.glob("blobs/*")])
            with redis.Redis.from_url(fleet.redis.url) as client:
                return client.info("memory")["used_memory_dataset"]

        def left():
            if kind == "sqlite":
                return audit.rows_and_files(folder, besides=LIVE)
            return [key for key in audit.lasting_keys(fleet.redis.url) if key.split(":")[1][1:] not in LIVE]

        assert not app.runs()
        before = used()
        assert len(send_heavy_runs(app)) == len(app.runs())
        assert used() > before + (4 << 20)
        fleet.worker("-l", "critical", app=None)
        eventually(lambda: not left())
        eventually(lambda: used() < before + (1 << 20), 20)
