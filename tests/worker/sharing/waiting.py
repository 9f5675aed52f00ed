"""Gates for coroutines."""

import asyncio
import os

from tests.support import Log


async def passing(gate):
    """As `gate.wait()`, leaving the loop free."""
    Log(f"{gate.path}.arrived").add(os.getpid())
    while not os.path.exists(gate.path):
        await asyncio.sleep(0.01)
