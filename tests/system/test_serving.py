"""One pool of real processes, used as clients use it. Every test leaves it idle and healthy."""

import asyncio
import io
import resource
import signal
from collections import Counter

import aiohttp
import openai
import pytest

from kvroute_router.base.limits import MIB
from support.processes import Processes
from support.proxied import raw_post
from support.stack import MODEL, Stack, memory_mib
from support.traffic import CHAT, SteadyLoad, chat, chat_body, read_answer
from support.waiting import until

# Minutes of output.
ENDLESS = 20_000
SEATS = 3


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    processes = Processes(tmp_path_factory.mktemp("pool"))
    try:
        stack = Stack(processes)
        for _ in range(2):
            stack.add_worker("--max-num-seqs", SEATS)
        stack.add_router("--queue-requests", 0)
        yield stack
    finally:
        processes.close()


@pytest.fixture
def router(stack):
    return stack.routers[0]


async def in_engines(stack):
    return [(await stack.engine_stats(worker))["requests_in_flight"] for worker in stack.workers]


async def send_and_keep_open(router, body):
    _, writer = await asyncio.open_connection(*router.url.removeprefix("http://").split(":"))
    writer.write(raw_post(body, headers=b"content-type: application/json\r\n"))
    return writer


async def test_the_openai_client_works_streaming_and_not(router):
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="k", max_retries=0) as api:
        assert [model.id async for model in api.models.list()] == [MODEL]
        whole = await api.chat.completions.create(**chat_body(1, stream=False))
        chunks = [chunk async for chunk in await api.chat.completions.create(**chat_body(1))]
        assert (
            "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
        )
        assert whole.usage.completion_tokens == 8

        prompt = {"model": MODEL, "prompt": [300, 301, 302], "max_tokens": 4}
        text = (await api.completions.create(**prompt)).choices[0].text
        pieces = [
            c.choices[0].text async for c in await api.completions.create(**prompt, stream=True)
        ]
        assert "".join(pieces) == text != ""

        asking = {"model": MODEL, "input": "hello", "max_output_tokens": 4}
        *_, last = [event async for event in await api.responses.create(**asking, stream=True)]
        for _ in range(6):
            assert (
                await api.responses.create(**asking, previous_response_id=last.response.id)
            ).output_text
        assert (await api.embeddings.create(model=MODEL, input="hello")).data[0].embedding

        with pytest.raises(openai.NotFoundError):
            await api.chat.completions.create(**{**chat_body(1), "model": "other"})
        with pytest.raises(openai.BadRequestError):
            await api.chat.completions.create(**chat_body(1, tokens=10**6))


async def test_a_repeated_prompt_returns_to_the_worker_that_has_it(stack, router):
    for seed in range(100, 106):
        body = chat_body(seed, words=600, tokens=1)
        first, again = [await chat(stack.http, router.url, body) for _ in range(2)]
        assert (again.worker, again.error) == (first.worker, None)


async def test_a_thousand_requests_reach_the_engines_and_leave_no_trace_when_abandoned(
    stack, router
):
    async def counted():
        names = ("ok", "client_error", "cancelled", "failed")
        metric = "kvroute_requests_total"
        return Counter({n: await stack.metric(router.admin_url, metric, outcome=n) for n in names})

    async def seats_taken():
        return min(await in_engines(stack)) >= SEATS

    async def all_arrived():
        return sum(await in_engines(stack)) == 1000

    before = await counted()
    for seed in range(5):
        assert not (await chat(stack.http, router.url, chat_body(seed, stream=seed % 2 == 0))).error
        assert (await chat(stack.http, router.url, chat_body(seed, tokens=10**6))).error[0] == 400
    # The first few take every seat, so the rest wait inside the engines and none can end.
    clients = []
    try:
        while len(clients) < 1000:
            tokens = 50 if len(clients) > 20 or await seats_taken() else ENDLESS
            body = chat_body(len(clients), 4, tokens, stream=len(clients) % 4 > 0)
            clients.append(await send_and_keep_open(router, body))
        await until(all_arrived, "1,000 requests to be inside the engines")
    finally:
        for client in reversed(clients):
            client.close()
    await stack.settled()
    assert await counted() - before == {"ok": 5, "client_error": 5, "cancelled": 1000}
    await stack.ready()
    fresh = [chat(stack.http, router.url, chat_body(f"fresh {n}")) for n in range(40)]
    shares = Counter(answer.worker for answer in await asyncio.gather(*fresh))
    assert min(shares["w0"], shares["w1"]) >= 10


async def test_a_frozen_engine_costs_only_the_streams_that_it_had_begun(stack, router):
    body = chat_body("frozen", tokens=ENDLESS)
    async with stack.http.post(router.url + CHAT, json=body) as response:
        await response.content.readuntil(b"\n\n")
        (frozen,) = [w for w in stack.workers if w.id == response.headers["x-kvroute-worker"]]
        frozen.engine.popen.send_signal(signal.SIGSTOP)
        try:
            others = [chat_body(f"cold {n}", stream=n % 2 == 0) for n in range(12)]
            answers = await asyncio.gather(*(chat(stack.http, router.url, b) for b in others))
            assert [answer.error for answer in answers] == [None] * 12
            assert b"stopped answering" in (await read_answer(body, response)).error
        finally:
            frozen.engine.popen.send_signal(signal.SIGCONT)
    async with SteadyLoad(stack.http, router.url) as load:
        await load.served(3, by=frozen.id)
    assert load.failures == []


async def test_probes_and_streams_go_on_while_long_prompts_arrive(stack, router):
    async def probe():
        async with stack.http.get(f"{router.admin_url}/healthz") as response:
            return response.status

    # The engines refuse these, but only after the router has tokenized and matched them.
    bodies = [chat_body(seed, words=30_000, tokens=10**6) for seed in range(16)]
    async with stack.http.post(router.url + CHAT, json=chat_body(0, tokens=ENDLESS)) as stream:
        long = asyncio.gather(*(chat(stack.http, router.url, body) for body in bodies))
        while not long.done():
            assert await probe() == 200
            assert await stream.content.readany()
    assert [answer.error[0] for answer in await long] == [400] * 16


def oversized_bodies():
    yield b'{"prompt":"%b"}' % (b"x" * 80 * MIB), "body_too_large"
    yield b'{"a":' + b"[" * 60 * MIB, "json_too_deep"
    yield b'{"a":[%b0]}' % (b"[]," * 20 * MIB), "too_many_values"
    yield b'{"a":[%b0]}' % (b'"",' * 20 * MIB), "too_many_values"
    yield b'{"messages":[%b{}]}' % (b'{"role":"user"},' * 100_000), "too_many_messages"


async def test_bodies_past_the_limits_are_refused_under_a_memory_cap(stack, router):
    pid = router.process.popen.pid
    cap = int(memory_mib(router.process, "VmData") + 512) * MIB
    limits = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, (cap, limits[1]))
    try:
        for body, code in oversized_bodies():
            options = {"data": io.BytesIO(body), "timeout": aiohttp.ClientTimeout(total=30)}
            async with stack.http.post(router.url + CHAT, **options) as response:
                assert (await response.json())["error"]["code"] == code
        # A million tokens pass the router, and meet the engine's own limit.
        body = {"model": MODEL, "prompt": [300] * 1_000_000}
        async with stack.http.post(f"{router.url}/v1/completions", json=body) as response:
            assert (response.status, "x-kvroute-worker" in response.headers) == (400, True)
    finally:
        resource.prlimit(pid, resource.RLIMIT_DATA, limits)


async def test_on_sigterm_a_router_finishes_its_requests_and_exits(stack):
    leaving = stack.add_router()
    await stack.ready()
    stack.routers.remove(leaving)
    body = chat_body("drain", tokens=300)
    async with stack.http.post(leaving.url + CHAT, json=body) as response:
        leaving.process.popen.terminate()
        answer = await read_answer(body, response)
    assert (answer.error, len(answer.text.split())) == (None, 300)
    await until(lambda: leaving.process.popen.poll() is not None, "the router to exit")
    assert leaving.process.popen.returncode == 0


async def test_the_load_of_a_killed_router_expires(stack, router):
    async def seen():
        return await stack.metric(router.admin_url, "kvroute_worker_active_requests")

    doomed = stack.add_router()
    await stack.ready()
    stack.routers.remove(doomed)
    async with stack.http.post(doomed.url + CHAT, json=chat_body(0, tokens=ENDLESS)):
        await until(seen, "the other router's request to be counted")
        doomed.process.kill()
        await stack.settled()
    assert await seen() == 0
