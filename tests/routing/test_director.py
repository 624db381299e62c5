"""Whole requests through the director, with no socket."""

import asyncio
import time

import msgspec
import pytest

from kvroute_common.bus.memory import MemoryBus
from kvroute_common.wire import Heartbeat, RankState
from kvroute_router.base.errors import ApiError
from kvroute_router.base.metrics import Outcome
from kvroute_router.models.pool import ModelPool
from kvroute_router.models.settings import Catalog, PoolSettings, Share
from kvroute_router.models.table import ModelTable
from kvroute_router.prompts.request import MESSAGES, RESPONSES
from kvroute_router.requests.director import Director
from kvroute_router.routing.policies import load_policy
from kvroute_router.routing.settings import RoutingSettings
from support.directed import directed
from support.pool import chat
from support.proxied import CHAT
from support.waiting import until


def join(pool, name, engine="vllm", **traits):
    traits = {"models": (pool.settings.pool,), "block_size": 16, **traits}
    heartbeat = Heartbeat(name, f"http://{name}:8000", engine, (RankState(0, 1, 0),), **traits)
    pool.core.fleet.apply(heartbeat, time.monotonic())


@pytest.fixture
async def director():
    routing = RoutingSettings(saturation_tokens=100)
    settings = [PoolSettings(pool=name, tokenizer="builtin", routing=routing) for name in "ab"]
    pools = [ModelPool(each, load_policy("kv"), MemoryBus(), "router") for each in settings]
    table = ModelTable()
    for pool in pools:
        await pool.prompts.start()
        join(pool, f"{pool.settings.pool}0")
        table.put(pool.settings.pool, pool)
    yield Director(table)
    for pool in pools:
        await pool.prompts.close()


async def route(director, body):
    prepared = await director.prepare(CHAT, msgspec.json.encode(body), {})
    return await director.route(prepared.pool, prepared.request)


def count(core, outcome):
    labels = {"outcome": outcome, "phase": "both"}
    return core.metrics.registry.get_sample_value("kvroute_requests_total", labels)


async def test_a_request_fails_over_and_ends_with_no_socket(director):
    pool = director.table.pools["a"]
    join(pool, "a1")
    routed = await route(director, chat(50, model="a", stream=True))
    first = routed.lease
    assert first.target.own_prefill_tokens > 50
    assert routed.fail(first, True, time.monotonic())
    assert {first.worker.id, routed.lease.worker.id} == {"a0", "a1"}
    routed.first_token(time.monotonic())
    assert routed.lease.target.own_prefill_tokens == 0
    routed.end(Outcome.OK, time.monotonic())
    assert (pool.core.in_flight.open_leases, count(pool.core, "ok")) == (0, 1)


async def test_two_pools_in_one_process_share_no_worker_and_no_queue(director):
    busy = await route(director, chat(20_000, model="a", stream=True))
    waiting = asyncio.create_task(route(director, chat(200, 1, model="a")))
    other = await route(director, chat(200, model="b"))
    await asyncio.sleep(0)
    assert (busy.lease.worker.id, other.lease.worker.id) == ("a0", "b0")
    assert (len(busy.core.queue), len(other.core.queue)) == (1, 0)
    busy.end(Outcome.OK, time.monotonic())
    assert (await waiting).lease.worker.id == "a0"
    with pytest.raises(ApiError, match="`c` does not exist"):
        await route(director, chat(5, model="c"))


@pytest.mark.parametrize("is_released_too", [False, True])
async def test_a_client_that_leaves_the_queue_leaves_nothing_behind(director, is_released_too):
    blocker = await route(director, chat(20_000, model="a", stream=True))
    waiter, core = asyncio.create_task(route(director, chat(300, 1, model="a"))), blocker.core
    await asyncio.sleep(0)
    assert len(core.queue) == 1
    waiter.cancel()
    if is_released_too:
        blocker.end(Outcome.OK, time.monotonic())
    with pytest.raises(asyncio.CancelledError):
        await waiter
    blocker.end(Outcome.OK, time.monotonic())
    assert (len(core.queue), core.in_flight.open_leases, count(core, "cancelled")) == (0, 0, 1)


async def test_a_request_goes_only_to_the_engine_that_it_was_made_ready_for(director):
    pool = director.table.pools["a"]
    join(pool, "a1")
    join(pool, "other", "sglang", adapters=("sql",))
    director.table.index_names()
    prepared = await director.prepare(CHAT, msgspec.json.encode(chat(5, model="sql")), {})
    assert prepared.body["lora_path"] == "sql"
    assert (await director.route(pool, prepared.request)).lease.worker.id == "other"
    served = [await route(director, chat(5, seed, model="a")) for seed in range(9)]
    assert {routed.lease.worker.id for routed in served} == {"a0", "a1"}


async def test_an_agents_session_stays_on_one_worker_while_its_subagents_spread(director):
    for number in (1, 2, 3):
        join(director.table.pools["a"], f"a{number}")

    async def worker_of(seed, headers):
        body = msgspec.json.encode(chat(10, seed, model="a", stream=True))
        prepared = await director.prepare(CHAT, body, headers)
        routed = await director.route(prepared.pool, prepared.request)
        routed.first_token(time.monotonic())
        return routed.lease.worker.id

    session = {"x-claude-code-session-id": "s"}
    assert len({await worker_of(seed, session) for seed in range(4)}) == 1
    subagents = [{**session, "x-claude-code-agent-id": str(number)} for number in range(3)]
    assert len({await worker_of(10 + n, each) for n, each in enumerate(subagents)}) == 3


async def test_a_backend_that_would_refuse_a_request_leaves_it_to_the_others(director):
    shares = (Share("a", 1), Share("b", 99, model="no-such-adapter"))
    director.table.catalog = Catalog(routes={"chat": shares})
    assert (await route(director, chat(5, model="chat"))).lease.worker.id == "a0"


async def test_a_salted_request_waits_for_a_worker_that_keeps_its_salt():
    async with directed(routing=RoutingSettings(wake_seconds=60)) as router:
        prepared = await router.prepare(MESSAGES, chat(5, model="m", cache_salt="s"))
        routing = asyncio.create_task(router.director.route(router.pool, prepared.request))
        await asyncio.sleep(0)
        for name, version in (("old", "0.5.23"), ("new", "1.0.1")):
            router.join(name, "sglang", version)
            router.core.tick(time.monotonic())
        assert (await routing).lease.worker.id == "new"


async def test_no_salt_follows_a_stored_response_to_an_engine_that_would_drop_it():
    async with directed() as router:
        router.join("keeps", "vllm")
        router.join("drops", "trtllm")
        router.core.responses.bind("resp_1", "drops", 0, time.monotonic())
        body = {"input": "a", "previous_response_id": "resp_1", "cache_salt": "s"}
        prepared = await router.prepare(RESPONSES, body)
        with pytest.raises(ApiError, match="No worker"):
            await router.director.route(router.pool, prepared.request)


async def test_a_pool_that_stops_refuses_those_that_wait(director):
    async with director.table.pools["a"].running():
        await route(director, chat(200_000, model="a", stream=True))
        waiting = asyncio.create_task(route(director, chat(300, 1, model="a")))
        await asyncio.sleep(0)
    with pytest.raises(ApiError, match="No worker"):
        await waiting


async def test_a_pool_notices_that_its_router_was_held_up(director):
    pool = director.table.pools["a"]
    async with pool.running():
        await until(lambda: pool.core.last_busy_at, "the first tick")
        time.sleep(0.5)
        await until(lambda: pool.core.fleet.lag_seconds > 0.2, "the lag to be noted")


async def test_the_share_of_failures_is_current_when_asked_for_and_then_fades():
    async with directed() as router:
        monitor, now = router.pool.monitor, time.monotonic()
        for status in (503, 400, 400, 400):
            router.core.metrics.count_refusal(status, "code")
        assert monitor.failed_share(now + 1) == 0.25
        assert 0 < monitor.failed_share(now + 31) < 0.01
