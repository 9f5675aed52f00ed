"""The store for many machines: Redis 7.0 or later, or Valkey. `lua/records.lua` explains its keys."""

from nbtasks.store.redis.store import RedisStore

__all__ = ["RedisStore"]
