"""Runs in Redis: sending, holding, reading, steering and housekeeping, a file each."""

from nbtasks.store.contract.runs import Runs
from nbtasks.store.redis.runs.holding import RedisHolding
from nbtasks.store.redis.runs.housekeeping import RedisHousekeeping
from nbtasks.store.redis.runs.reading import RedisReading
from nbtasks.store.redis.runs.sending import RedisSending
from nbtasks.store.redis.runs.steering import RedisSteering


class RedisRuns(RedisSteering, RedisHolding, RedisSending, RedisHousekeeping, RedisReading, Runs):
    """All that is done to runs, apart from executing their steps."""
