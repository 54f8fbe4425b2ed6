import asyncio

from loadgen.probing.asker import within


def test_a_cancellation_that_comes_just_as_the_work_ends_is_not_lost():
    async def race():
        work = asyncio.get_running_loop().create_future()
        waiting = asyncio.ensure_future(within(60, work))
        await asyncio.sleep(0)
        work.set_result(None)
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(race())
