"""The real public port and routing core in this process, in front of scripted engines."""

import asyncio
import time
from contextlib import AsyncExitStack

import aiohttp
import msgspec
import numpy as np

from kvroute_common.bus.memory import MemoryBus
from kvroute_common.wire import Heartbeat, RankState
from kvroute_router.models.pool import ModelPool
from kvroute_router.models.settings import PoolSettings
from kvroute_router.models.table import ModelTable
from kvroute_router.proxy.server import PublicServer
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.requests.director import Director
from kvroute_router.routing.core import TICK_SECONDS
from kvroute_router.routing.policies import Policy, load_policy
from kvroute_router.routing.settings import RoutingSettings
from support.scripted import ScriptedEngine, answer
from support.waiting import until

# A signal cannot stop a test that hangs in uvloop, so every wait has its own limit.
PATIENCE_SECONDS = 60
CHAT = "/v1/chat/completions"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "hello"}]}
# It asks for usage, so the router has nothing to add or to hide.
STREAM = {**HELLO, "stream": True, "stream_options": {"include_usage": True}}


class InOrder(Policy):
    """A request goes to w0, its first retry to w1, and so on."""

    def terms(self, candidates):
        return {"position": np.arange(len(candidates), dtype=float)}


class Proxied(AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.engines = []
        self.heartbeats = {}

    async def start(self, *scripts, policy=None, routing=None, **settings):
        policy = load_policy(policy) if policy else InOrder()
        chosen = PoolSettings(tokenizer="builtin", routing=routing or RoutingSettings())
        pool = ModelPool(chosen, policy, MemoryBus(), "router")
        self.core, self.fleet, self.prompts = pool.core, pool.core.fleet, pool.prompts
        await self.prompts.start()
        self.push_async_callback(self.prompts.close)
        self.director = Director(ModelTable(pool))
        self.server = PublicServer(
            ProxySettings(**{"drain_seconds": 0, **settings}), self.director, lambda: True
        )
        self.port = await self.server.start("127.0.0.1", 0)
        self.push_async_callback(self.server.close)
        self.url = f"http{'s' if 'tls_cert' in settings else ''}://127.0.0.1:{self.port}"
        session = aiohttp.ClientSession(
            self.url,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=PATIENCE_SECONDS),
        )
        self.http = await self.enter_async_context(session)
        self.callback(asyncio.create_task(self._tick()).cancel)
        for script in scripts:
            await self.add(script)
        return self

    async def add(self, script=answer, tls=None, ranks=1, **traits):
        engine = await ScriptedEngine(script).start(tls)
        self.push_async_callback(engine.close)
        states = tuple(RankState(rank, 1, 0) for rank in range(ranks))
        usual = {"worker": f"w{len(self.engines)}", "url": engine.url, "engine": "vllm"}
        heartbeat = Heartbeat(**{**usual, **traits}, ranks=states, models=("m",), block_size=16)
        self.engines.append(engine)
        self.heartbeats[heartbeat.worker] = heartbeat
        self.fleet.apply(heartbeat, time.monotonic())
        return engine

    def report(self, worker, **changes):
        self.heartbeats[worker] = msgspec.structs.replace(self.heartbeats[worker], **changes)

    async def post(self, body, path=CHAT, **options):
        """Returns the response, with its whole body in `data`."""
        payload = {"data": body} if isinstance(body, bytes) else {"json": body}
        async with self.http.post(path, **payload, **options) as response:
            response.data = await response.read()
        return response

    async def connect(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.callback(writer.transport.abort)
        return reader, writer

    async def exchange(self, request):
        """Sends raw bytes, and returns all that comes back before the router closes."""
        reader, writer = await self.connect()
        writer.write(request)
        return await asyncio.wait_for(reader.read(), PATIENCE_SECONDS)

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in self.fleet.metrics.registry.collect()
            for sample in family.samples
            if sample.name == f"kvroute_{name}" and labels.items() <= sample.labels.items()
        )

    async def outcomes(self):
        """Waits until nothing is in flight. Returns how the requests so far were counted."""
        await until(
            lambda: not self.core.in_flight.open_leases and not self.core.queue,
            "every lease to end",
        )
        for target in self.fleet.targets():
            assert (target.own_prefill_tokens, target.own_context_tokens) == (0, 0)
        names = ("ok", "client_error", "cancelled", "failed")
        return {name: n for name in names if (n := self.metric("requests_total", outcome=name))}

    async def _tick(self):
        while True:
            for heartbeat in self.heartbeats.values():
                self.fleet.apply(heartbeat, time.monotonic())
            self.core.tick(time.monotonic())
            await asyncio.sleep(TICK_SECONDS)


def raw_post(body, path=CHAT, headers=b"connection: close\r\n", version=b"1.1"):
    body = body if isinstance(body, bytes) else msgspec.json.encode(body)
    head = b"POST %b HTTP/%b\r\nhost: x\r\ncontent-length: %d\r\n%b\r\n"
    return head % (path.encode(), version, len(body), headers) + body
