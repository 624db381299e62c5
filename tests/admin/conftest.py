import contextlib
from types import SimpleNamespace

import aiohttp
import pytest

from kvroute.local_pool import local_pool
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.server import Mocker
from kvroute_router.config import RouterConfig
from kvroute_sidecar.config import SidecarConfig

ANY_PORT = "tcp://127.0.0.1:0"


@pytest.fixture
async def start_pool():
    """Starts mockers, their sidecars and a router in this process."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(names=("w0", "w1", "w2"), engine=None, sidecar=None, **router_settings):
            settings = {"model": "m", "events": ANY_PORT, "replay": ANY_PORT, "speedup": 20}
            config = MockerConfig(**{**settings, **(engine or {})})
            engines = {name: await stack.enter_async_context(Mocker(config)) for name in names}
            sidecars = [
                SidecarConfig(
                    pool="default",
                    worker_id=name,
                    engine_url=mocker.url,
                    **{"events": mocker.events, "replay": mocker.replay, **(sidecar or {})},
                )
                for name, mocker in engines.items()
            ]
            defaults = {
                "port": 0,
                "admin_port": 0,
                "tokenizer": "builtin",
                "min_workers": len(names),
            }
            config = RouterConfig(**{**defaults, **router_settings})
            router = await stack.enter_async_context(local_pool(config, sidecars))
            await router.wait_until_ready()
            http = await stack.enter_async_context(aiohttp.ClientSession())

            async def admin(path, body=None, method=None):
                method = method or ("GET" if body is None else "POST")
                async with http.request(method, router.admin_url + path, json=body) as reply:
                    return await reply.json()

            async def send(body, path="/v1/chat/completions"):
                async with http.post(router.url + path, json={"max_tokens": 4, **body}) as reply:
                    assert reply.status == 200, await reply.text()
                    await reply.read()
                    return reply.headers["x-kvroute-worker"]

            return SimpleNamespace(
                router=router, engines=engines, http=http, admin=admin, send=send
            )

        yield start
