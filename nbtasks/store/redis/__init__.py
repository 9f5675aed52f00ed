"""The store for many machines: Redis 7.0 or later, or Valkey.

- `store` joins the contract's parts, `runs/`, `leases`, `backlogs`, `mail` and `entries`, which build on `base`.
- Each atomic change is a script, which `scripts` puts together from `lua/`. `lua/records.lua` explains the keys.
- `layout` has the bytes that Python and Lua both read, and `formats` the store's version.
- `connection` talks to the server, and `memory` checks that a large write can fit.
- `prefixes` looks for runs under a prefix that an app has left.
"""

from nbtasks.store.redis.store import RedisStore

__all__ = ["RedisStore"]
