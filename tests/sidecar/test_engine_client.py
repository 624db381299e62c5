import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kvroute_sidecar.poller import EngineClient


async def test_a_page_that_hangs_does_not_cost_the_others(monkeypatch):
    """SGLang renders /metrics in a helper process, which can be stuck while the engine works."""

    async def serve(request):
        if request.path == "/metrics":
            await asyncio.Event().wait()
        return web.Response(body=b"load")

    async def impatient(method, path):
        return await patient(method, path, 0.01 if path == "/metrics" else 60)

    app = web.Application()
    app.router.add_get("/{path:.*}", serve)
    async with Server(app) as server:
        client = EngineClient(str(server.make_url("")))
        patient = client.request
        monkeypatch.setattr(client, "request", impatient)
        assert await client.timely_pages(["/metrics", "/v1/loads"]) == {"/v1/loads": b"load"}
        with pytest.raises(TimeoutError):
            await client.timely_pages(["/metrics"])
        await client.close()
