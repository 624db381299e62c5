import pytest
import uvloop

from support.proxied import Proxied


def pytest_asyncio_loop_factories():
    """The router runs on uvloop, whose transports differ from asyncio's in their details."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def proxy(caplog):
    async with Proxied() as proxied:
        yield proxied
    assert [r.getMessage() for r in caplog.get_records("call") if r.exc_info] == []
