"""What only shows after minutes."""

import asyncio
import os
from itertools import count

import aiohttp
import pytest

from support.stack import Stack, memory_mib
from support.traffic import CHAT, chat, chat_body, read_answer
from support.waiting import until

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

NO_TIMEOUT = aiohttp.ClientTimeout()


async def test_memory_is_flat_over_many_unique_requests(processes):
    total, numbers = 200_000, count()
    async with Stack(processes) as stack:
        for _ in range(2):
            stack.add_worker("--speedup", 1000, "--cache-tokens", 65536)
        router = stack.add_router()
        await stack.ready()

        async def client(until_number):
            while (number := next(numbers)) < until_number:
                ids = {name: os.urandom(8).hex() for name in ("x-request-id", "x-session-id")}
                headers = {**ids, "x-kvroute-tenant": ids["x-session-id"]}
                # Of every fifty, one is abandoned, one refused by the router and one by the engine.
                tokens = {0: 2000, 1: 10**6}.get(number % 50, 1)
                body = chat_body(number, words=24, tokens=tokens, stream=number % 2 == 0)
                body["model"] += ids["x-request-id"] if number % 50 == 2 else ""
                async with stack.http.post(router.url + CHAT, json=body, headers=headers) as reply:
                    if number % 50:
                        assert bool((await read_answer(body, reply)).error) == (number % 50 < 3)

        readings = []
        for until_number in (total // 2, total):
            await asyncio.gather(*(client(until_number) for _ in range(64)))
            await stack.settled()
            readings.append(
                (memory_mib(router.process), len(await stack.samples(router.admin_url)))
            )
        print("MiB and series, halfway and at the end:", readings)
        (warm_mib, warm_series), (end_mib, end_series) = readings
        assert end_mib < min(warm_mib + 10, 256)
        assert end_series <= warm_series + 5


async def test_requests_count_for_as_long_as_they_last(processes):
    async with Stack(processes) as stack:
        stack.add_worker("--speedup", 0.1, "--max-num-seqs", 2)
        router, other = stack.add_router(), stack.add_router()
        await stack.ready()
        # One streams, one runs in silence, and the rest wait inside the engine for a first token.
        requests = [
            asyncio.create_task(chat(stack.http, router.url, body, timeout=NO_TIMEOUT))
            for body in (chat_body(n, tokens=100_000, stream=n != 1) for n in range(6))
        ]

        async def counted():
            own = await stack.metric(router.admin_url, "kvroute_in_flight_requests")
            shared = await stack.metric(other.admin_url, "kvroute_worker_active_requests")
            return own == shared == 6

        # Longer than any expiry of load, promises or sessions.
        for _ in range(22):
            await until(counted, "all six requests to count")
            await asyncio.sleep(30)
        assert [request.done() for request in requests] == [False] * 6
        for request in requests:
            request.cancel()
        await stack.settled()
