import gc
import logging

import pytest

from support.mockers import mocker_starter


@pytest.fixture
async def start(caplog):
    """Starts mockers. The test fails if any of them logs a warning or an error."""
    async with mocker_starter() as start_mocker:
        yield start_mocker
    gc.collect(1)
    records = caplog.get_records("call") + caplog.records
    ours = [r for r in records if r.name.startswith(("kvroute_mocker", "aiohttp", "asyncio"))]
    assert [r.getMessage() for r in ours if r.levelno >= logging.WARNING] == []
