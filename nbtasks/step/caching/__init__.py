"""`@task(cache=True)`. The executor works it all out, from the code and the files that it really has.

`key` stands for what is known before a step runs, `conditions` for the settings and seeds that it turns out to use,
and `evidence` for its files. `call` puts them together, and `entries` stores the result.
"""

from nbtasks.step.caching.call import CachedCall, look_up
from nbtasks.step.caching.entries import cache_space

__all__ = ["CachedCall", "cache_space", "look_up"]
