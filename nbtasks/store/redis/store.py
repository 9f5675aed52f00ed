"""The Redis store, put together from its five parts."""

from nbtasks.store.contract import Store
from nbtasks.store.redis.backlogs import RedisBacklogs
from nbtasks.store.redis.entries import RedisEntries
from nbtasks.store.redis.leases import RedisLeases
from nbtasks.store.redis.mail import RedisMail
from nbtasks.store.redis.runs import RedisRuns


class RedisStore(RedisRuns, RedisLeases, RedisBacklogs, RedisMail, RedisEntries, Store):
    """The store under a key prefix in a Redis server."""

    private = False
    max_value_size = 256 << 20
    keep_success = 86400.0

    def close(self) -> None:
        self._server.close()
