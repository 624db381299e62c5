"""Two routers with keys, as the official clients use them."""

import asyncio
from collections import Counter

import anthropic
import openai
import pytest

from support.processes import Processes
from support.stack import MODEL, Stack
from support.traffic import CHAT
from support.waiting import until

RPM, TPM = 40, 6000
HELLO = [{"role": "user", "content": "Say hello to everyone here. " * 8}]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    processes = Processes(folder := tmp_path_factory.mktemp("keyed"))
    (keys := folder / "keys").write_text(
        f"sdk tenant=sdk\naudio\nrpm rpm={RPM}\ntpm tenant=t tpm={TPM}\n"
    )
    try:
        stack = Stack(processes)
        stack.add_worker()
        for _ in range(2):
            stack.add_router("--api-keys-file", keys)
        yield stack
    finally:
        processes.close()


async def used(stack, tenant):
    await stack.settled()
    totals = Counter()
    for router in stack.routers:
        for sample in await stack.samples(router.admin_url):
            if sample.name == "kvroute_usage_tokens_total" and sample.labels["tenant"] == tenant:
                assert sample.labels["model"] == MODEL
                totals[sample.labels["kind"]] += sample.value
    return totals


async def engine_counts(stack):
    names = {
        "prompt": "vllm:prompt_tokens_total",
        "cached": "vllm:prefix_cache_hits_total",
        "output": "vllm:generation_tokens_total",
    }
    return Counter({k: await stack.metric(stack.workers[0].url, name) for k, name in names.items()})


async def test_both_sdks_work_and_usage_equals_the_engines_counts(stack):
    first, second = (router.url for router in stack.routers)
    before, asked = await engine_counts(stack), {"model": MODEL, "max_tokens": 5}
    async with openai.AsyncOpenAI(base_url=f"{first}/v1", api_key="sdk", max_retries=0) as api:
        await api.chat.completions.create(messages=HELLO, **asked)
        stream = await api.chat.completions.create(messages=HELLO, stream=True, **asked)
        assert all([chunk.choices async for chunk in stream])
        stream = await api.responses.create(
            model=MODEL, input="hi", max_output_tokens=5, stream=True
        )
        stored = [event async for event in stream][-1].response
        await api.responses.retrieve(stored.id)
    async with anthropic.AsyncAnthropic(base_url=second, api_key="sdk", max_retries=0) as claude:
        counted = await claude.messages.count_tokens(model=MODEL, messages=HELLO)
        await claude.messages.create(messages=HELLO, **asked)
        async with claude.messages.stream(messages=HELLO, **asked) as events:
            usage = (await events.get_final_message()).usage
    aside = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    assert counted.input_tokens == usage.input_tokens + aside
    ours = await used(stack, "sdk")

    async def agree():
        return ours == await engine_counts(stack) - before

    await until(agree, f"the engine's counters to equal {ours}")
    assert ours["cached"]


async def test_recordings_are_transcribed(stack):
    url = f"{stack.routers[0].url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="audio", max_retries=0) as api:
        file = ("a.wav", bytes(64_000))
        assert (await api.audio.transcriptions.create(model=MODEL, file=file)).text


@pytest.mark.parametrize("key", ["rpm", "tpm"])
async def test_a_limit_holds_over_two_routers_in_a_burst(stack, key):
    async def ask(number):
        body = {"model": MODEL, "messages": HELLO, "max_tokens": 20, "stream": bool(number % 3)}
        url = stack.routers[number % 2].url + CHAT
        async with stack.http.post(url, json=body, headers={"x-api-key": key}) as reply:
            await reply.read()
            return reply.status, "retry-after" in reply.headers

    answers = Counter(await asyncio.gather(*map(ask, range(160))))
    assert answers.keys() == {(200, False), (429, True)}
    tokens = await used(stack, "t")
    share = (
        answers[200, False] / RPM if key == "rpm" else (tokens["prompt"] + tokens["output"]) / TPM
    )
    assert 0.8 <= share <= 1.2
