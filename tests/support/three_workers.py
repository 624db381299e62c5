"""Three mockers behind sidecars and a router, in one process."""

import contextlib

from kvroute.local_pool import local_pool
from kvroute_router.base.shapes import WAYS
from kvroute_router.config import RouterConfig
from kvroute_router.proxy.settings import ProxySettings
from kvroute_sidecar.config import SidecarConfig
from support.mockers import ANY_PORT, mocker_starter
from support.prompt_cases import CHAT
from support.waiting import until

BLOCK_SIZE = 16
KEY = "test-key"


class Pool:
    def __init__(self, router, session):
        self.router, self.session = router, session
        (pool,) = router.table.pools.values()
        self.core = pool.core

    async def admin(self, path, body=None):
        method = "POST" if body else "GET"
        headers = {"Authorization": f"Bearer {KEY}"}
        url = self.router.admin_url + path
        async with self.session.request(method, url, json=body, headers=headers) as response:
            return await (response.text() if path == "/metrics" else response.json())

    async def requests_by_way(self):
        count = self.core.metrics.registry.get_sample_value
        return {way: count("kvroute_matched_requests_total", {"way": way}) for way in WAYS}

    async def held(self, body):
        """Cached tokens by worker, for the workers that have any."""
        candidates = (await self.admin("/route", body))["candidates"]
        return {c["worker"]: c["cached_tokens"] for c in candidates if c["cached_tokens"]}

    async def send(self, body, path=CHAT):
        """The worker that answered, and the usage."""
        url, headers = self.router.url + path, {"Authorization": f"Bearer {KEY}"}
        async with self.session.post(url, json=body, headers=headers) as response:
            assert response.status == 200, await response.text()
            return response.headers["x-kvroute-worker"], (await response.json())["usage"]

    async def warm(self, body):
        """Sends `body`, and waits until the router has heard of all its blocks."""
        worker, usage = await self.send(body)

        async def is_known():
            return (await self.held(body)).get(worker, 0) > usage["prompt_tokens"] - BLOCK_SIZE

        await until(is_known, "the prompt's blocks")
        return worker, usage["prompt_tokens_details"]["cached_tokens"]


@contextlib.asynccontextmanager
async def three_workers(tokenizer="builtin", chat_template=None, **mocker):
    async with mocker_starter() as start:
        engines = [
            await start(events=ANY_PORT, replay=ANY_PORT, api_key=KEY, **mocker) for _ in "abc"
        ]
        sidecars = [
            SidecarConfig(
                pool="default",
                worker_id=f"w{number}",
                engine=engine.config.engine,
                engine_url=engine.url,
                engine_api_key=KEY,
                events=engine.events,
                replay=engine.replay,
            )
            for number, engine in enumerate(engines)
        ]
        config = RouterConfig(
            port=0,
            admin_port=0,
            tokenizer=tokenizer,
            chat_template=chat_template,
            min_workers=3,
            proxy=ProxySettings(engine_api_key=KEY, drain_seconds=0),
        )
        async with local_pool(config, sidecars) as router:
            await router.wait_until_ready()
            yield Pool(router, engines[0].session)


def chat(messages, **fields):
    return {"model": "mock", "messages": messages, "max_tokens": 1, **fields}
