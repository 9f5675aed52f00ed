import asyncio

import pytest

from nbtasks import resource


def test_an_async_resource_is_built_once_for_all_steps(make_app, log):
    @resource
    async def connection():
        log.add("built")
        await asyncio.sleep(0)
        return "open"

    @make_app(worker_concurrency=1).task
    async def use(_):
        return await asyncio.gather(connection(), connection())

    assert use.each(range(3)).delay().get(60) == [["open", "open"]] * 3
    assert log.lines() == ["built"]


def test_outside_a_step_a_failed_build_is_tried_again_and_the_value_outlives_its_loop(log):
    @resource
    async def flaky():
        log.add("tried")
        if len(log.lines()) == 1:
            raise OSError("not yet")
        return object()

    with pytest.raises(OSError, match="not yet"):
        asyncio.run(flaky())
    assert asyncio.run(flaky()) is asyncio.run(flaky())
    assert len(log.lines()) == 2
