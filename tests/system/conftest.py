import pytest


@pytest.fixture
async def stack(started):
    """The module's `started` pool, which each test finds ready and must leave idle and healthy."""
    async with started:
        await started.ready()
        yield started
        await started.settled()
    assert not any("Traceback" in router.process.log for router in started.routers)
