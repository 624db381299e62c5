"""A director over one pool with no socket, whose workers a test announces."""

import contextlib
import time

import msgspec

from kvroute_common.bus.memory import MemoryBus
from kvroute_common.wire import Heartbeat, RankState
from kvroute_router.models.pool import ModelPool
from kvroute_router.models.settings import PoolSettings
from kvroute_router.models.table import ModelTable
from kvroute_router.requests.director import Director
from kvroute_router.routing.policies import load_policy


class Directed:
    def __init__(self, pool):
        self.pool, self.core = pool, pool.core
        self.director = Director(ModelTable(pool))

    def join(self, name, engine, version="", ranks=1, **traits):
        states = tuple(RankState(rank, 1, 0) for rank in range(ranks))
        traits = {"models": ("m",), "block_size": 16, "engine_version": version, **traits}
        heartbeat = Heartbeat(name, f"http://{name}:8000", engine, states, **traits)
        self.core.fleet.apply(heartbeat, time.monotonic())

    async def prepare(self, path, body, identity=None):
        return await self.director.prepare(path, msgspec.json.encode(body), {}, identity)


@contextlib.asynccontextmanager
async def directed(tokenizer="builtin", **settings):
    settings = PoolSettings(pool="p", tokenizer=tokenizer, **settings)
    pool = ModelPool(settings, load_policy("kv"), MemoryBus(), "router")
    await pool.prompts.start()
    try:
        yield Directed(pool)
    finally:
        await pool.prompts.close()
