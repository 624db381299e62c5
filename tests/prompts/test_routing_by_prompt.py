"""Whole pools in one process: a request finds the engine that holds its rendered prompt."""

import pytest

from support.mockers import words
from support.prompt_cases import TOOL, said
from support.three_workers import BLOCK_SIZE, chat, three_workers
from support.waiting import until


async def assert_chats_stay_home(pool, chats):
    for number in range(chats):
        history, home = [said("user", words(150, 200 * number))], None
        for turn in range(5):
            predicted = await pool.held(chat(history))
            worker, cached = await pool.warm(chat(history))
            if turn:
                assert (worker, cached) == (home, predicted[home])
            home = worker
            history += [said("assistant", words(9, turn)), said("user", words(30, turn))]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_later_turns_return_to_their_worker_and_hit_as_predicted(engine):
    async with three_workers(engine=engine) as pool:
        await assert_chats_stay_home(pool, chats=10)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_tools_arguments_adapters_and_salts_each_find_their_own_cache(engine):
    other_tool = {"type": "function", "function": {"name": "clock"}}
    variants = [
        {},
        {"tools": [TOOL]},
        {"tools": [other_tool]},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"model": "adapter"},
        {"cache_salt": "pepper"},
    ]
    bodies = [chat([said("user", words(300))], **variant) for variant in variants]
    async with three_workers(engine=engine, adapters=("adapter",)) as pool:
        homes = []
        for body in bodies:
            # Two lists of tools begin alike.
            shared_tokens = BLOCK_SIZE if "tools" in body else 0
            assert max((await pool.held(body)).values(), default=0) <= shared_tokens
            homes.append((await pool.warm(body))[0])
        for body, home in zip(bodies, homes, strict=True):
            assert [w for w, tokens in (await pool.held(body)).items() if tokens > 280] == [home]
            worker, cached = await pool.warm(body)
            assert worker == home
            assert cached > 280
        assert await pool.held({**bodies[0], "cache_salt": "another"}) == {}


async def test_engines_that_want_a_key_can_tokenize_for_the_router(model_folder):
    remote_only = model_folder({"tokenizer.json": None, "config.json": {"model_type": "x"}})
    async with three_workers(remote_only) as pool:
        await assert_chats_stay_home(pool, chats=4)


async def test_requests_succeed_without_tokens_and_the_router_says_why(model_folder, monkeypatch):
    monkeypatch.setattr("kvroute_router.prompts.remote.MAX_REPLY_BYTES", 1)
    remote_only = model_folder({"tokenizer.json": None, "config.json": {"model_type": "x"}})
    async with three_workers(remote_only) as pool:
        for number in range(6):
            await pool.send(chat([said("user", words(50, number))]))
        assert 'kvroute_fallbacks_total{reason="engine"} 6.0' in await pool.admin("/metrics")

        async def is_reported():
            return (await pool.admin("/status"))["cache_routing"]["reason"] == "TokenizationFailing"

        await until(is_reported, "the condition")
