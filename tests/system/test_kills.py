"""Parts of a pool are killed under steady load."""

import asyncio

import pytest

from support.processes import free_port
from support.stack import Stack, memory_mib
from support.traffic import CHAT, SteadyLoad, chat, chat_body, read_answer
from support.waiting import until


async def unsynced(stack, worker):
    async def is_unsynced():
        ranks = await stack.ranks(stack.routers[0])
        return not any(rank["synced"] for rank in ranks if rank["worker"] == worker.id)

    await until(is_unsynced, f"the router to miss {worker.id}'s heartbeats")


async def open_stream_on(worker, stack, router):
    """A stream of a few seconds that the worker has begun to answer."""
    for seed in range(1000):
        body = chat_body(f"{router.url} long {seed}", tokens=500)
        response = await stack.http.post(router.url + CHAT, json=body)
        if response.headers["x-kvroute-worker"] == worker.id:
            await until(lambda r=response: r.content.total_bytes > 1000, "the first tokens")
            return body, response
        response.close()
    raise AssertionError(f"no request went to {worker.id}")


@pytest.mark.parametrize(
    "outage_seconds", [0, pytest.param(300, marks=[pytest.mark.soak, pytest.mark.timeout(900)])]
)
async def test_losing_nats_a_sidecar_or_an_engine_fails_only_begun_streams(
    processes, outage_seconds
):
    async with Stack(processes) as stack:
        # Small caches, so that blocks come and go throughout.
        _, orphan, victim = [stack.add_worker("--cache-tokens", 8192) for _ in range(3)]
        plain, continuing = stack.add_router(), stack.add_router("--continue-streams")
        await stack.ready()
        async with (
            SteadyLoad(stack.http, plain.url, tokens=20) as load,
            SteadyLoad(stack.http, continuing.url, tokens=20) as continued_load,
        ):
            await load.served()
            stack.nats.kill()
            await unsynced(stack, orphan)
            await asyncio.sleep(outage_seconds)
            await load.served()
            assert memory_mib(orphan.sidecar) < 150
            stack.nats.start()
            await stack.ready()

            orphan.sidecar.kill()
            await unsynced(stack, orphan)
            await load.served(3, by=orphan.id)
            orphan.sidecar.start()
            assert load.failures == []

            streams = [await open_stream_on(victim, stack, r) for r in (plain, continuing)]
            victim.engine.kill()
            cut, continued = [await read_answer(*stream) for stream in streams]
            victim.engine.start()
            await stack.ready()
            await load.served(3, by=victim.id)
        assert b'"code":"engine_failed"' in cut.error
        assert {(failure.body, failure.worker) for failure in load.failures} <= {(True, victim.id)}
        assert (continued.error, continued_load.failures) == (None, [])
        assert continued.text == (await chat(stack.http, orphan.url, continued.body)).text
        await stack.settled()


async def test_a_cluster_of_three_nats_servers_survives_losing_any_one(processes):
    routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(3)]
    flags = ["--cluster_name", "test", "--routes", ",".join(routes)]
    servers = [processes.nats("--cluster", route, *flags) for route in routes]
    async with Stack(processes, [server.url for server in servers]) as stack:
        worker, router = stack.add_worker(), stack.add_router()
        await stack.ready()
        async with SteadyLoad(stack.http, router.url, clients=2) as load:
            for number, server in enumerate(servers):
                server.kill()
                # Sent past the router, which can then learn of it only over NATS.
                body = chat_body(f"unseen {number}", words=200)
                await chat(stack.http, worker.url, body)

                async def is_indexed(body=body):
                    return (await stack.route(router, body))["candidates"][0]["cached_tokens"]

                await until(is_indexed, "the prompt to be indexed with a server down")
                await load.served(3)
                server.start()
                server.wait_for_port(server.port)
        assert load.failures == []


async def test_parts_that_start_before_nats_find_each_other(processes):
    port = free_port()
    async with Stack(processes, [f"nats://127.0.0.1:{port}"]) as stack:
        worker, router = stack.add_worker(), stack.add_router()
        await until(lambda: stack.samples(router.admin_url), "the router to start", timeout=120)
        await until(lambda: "NATS" in worker.sidecar.log, "the sidecar to miss NATS", timeout=120)
        processes.nats(port=port)
        await stack.ready()
        assert (await chat(stack.http, router.url, chat_body(0))).error is None
