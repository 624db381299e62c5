"""Discovery, readiness and replicas, with real NATS and each part in its own process."""

import signal

from support.pool import chat
from support.processes import free_port
from support.stack import Stack
from support.waiting import until


async def post(stack, url, body, **headers):
    async with stack.http.post(f"{url}/v1/chat/completions", json=body, headers=headers) as reply:
        await reply.read()
        return reply.status == 200 and reply.headers["x-kvroute-worker"]


async def is_ready(stack, router):
    async with stack.http.get(f"{router.admin_url}/readyz") as reply:
        return reply.status == 200


async def test_replicas_share_load_and_sessions_and_a_dead_ones_load_expires(processes):
    async with Stack(processes) as stack:
        for _ in range(2):
            stack.add_worker()
        first = stack.add_router("--min-workers", 2, "--policy", "round-robin")
        await stack.ready()
        warm = chat(300, max_tokens=1)
        home = await post(stack, first.url, warm, **{"x-session-id": "s"})

        async def cached(router):
            return max(c["cached_tokens"] for c in (await stack.route(router, warm))["candidates"])

        await until(lambda: cached(first), "events")
        second = stack.add_router("--min-workers", 0, "--policy", "round-robin")
        await until(lambda: is_ready(stack, second), "the second router", 120)
        assert await cached(second) >= 288

        async def active():
            return sum(rank["active_requests"] for rank in await stack.ranks(second))

        endless = chat(20, stream=True, max_tokens=100_000)
        async with stack.http.post(f"{first.url}/v1/chat/completions", json=endless):
            await until(active, "the first router's load")
            for seed in range(4):
                body = chat(20, seed, max_tokens=1)
                assert await post(stack, second.url, body, **{"x-session-id": "s"}) == home
            first.process.kill()

        async def is_idle():
            return await active() == 0

        await until(is_idle, "its load to expire")


async def test_a_router_that_starts_without_nats_finds_workers_by_dns(processes):
    async with Stack(processes) as stack:
        stack.nats.kill()
        worker = stack.add_worker()
        port = worker.url.rpartition(":")[2]
        router = stack.add_router("--discover-dns", f"localhost:{port}", "--model", "m")
        body = chat(200, max_tokens=1)
        assert await until(lambda: post(stack, router.url, body), "DNS", 120) == f"127.0.0.1:{port}"
        stack.nats.start()
        await stack.ready()
        assert [rank["worker"] for rank in await stack.ranks(router)] == [worker.id]


async def test_serve_needs_no_nats_and_stops_cleanly(processes):
    async with Stack(processes, nats_urls=["unused"]) as stack:
        workers = []
        for name in "ab":
            port, events = free_port(), f"tcp://127.0.0.1:{free_port()}"
            processes.kvroute("mocker", "--model", "m", "--port", port, "--events", events)
            workers += ["--worker", f"http://127.0.0.1:{port},events={events},id={name}"]
        port = free_port()
        serve = processes.kvroute("serve", *workers, "--port", port, "--admin-port", 0)
        url = f"http://127.0.0.1:{port}"
        await until(lambda: "ready, with" in serve.log, "readiness", 120)
        homes = {await post(stack, url, chat(300, max_tokens=1)) for _ in range(6)}
        assert homes in ({"a"}, {"b"})
    serve.popen.send_signal(signal.SIGINT)
    assert serve.popen.wait(60) == 0
    assert "Traceback" not in serve.log
