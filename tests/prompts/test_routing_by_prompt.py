"""Whole pools in one process: a request finds the engine that holds its rendered prompt."""

import contextlib

import pytest

from kvroute.local_pool import local_pool
from kvroute_router.config import RouterConfig
from kvroute_sidecar.config import SidecarConfig
from support.mockers import ANY_PORT, mocker_starter, words
from support.prompt_cases import CHAT, TOOL, said
from support.waiting import until

BLOCK_SIZE = 16
KEY = "test-key"


class Pool:
    def __init__(self, router, session):
        self.router, self.session = router, session

    async def admin(self, path, body=None):
        method = "POST" if body else "GET"
        headers = {"Authorization": f"Bearer {KEY}"}
        url = self.router.admin_url + path
        async with self.session.request(method, url, json=body, headers=headers) as response:
            return await (response.text() if path == "/metrics" else response.json())

    async def held(self, body):
        """Cached tokens by worker, for the workers that have any."""
        candidates = (await self.admin("/route", body))["candidates"]
        return {c["worker"]: c["cached_tokens"] for c in candidates if c["cached_tokens"]}

    async def send(self, body):
        """The worker that answered, and the usage."""
        url, headers = self.router.url + CHAT, {"Authorization": f"Bearer {KEY}"}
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
async def three_workers(tokenizer="builtin", **mocker):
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
        config = RouterConfig(port=0, admin_port=0, tokenizer=tokenizer, min_workers=3)
        async with local_pool(config, sidecars) as router:
            await router.wait_until_ready()
            yield Pool(router, engines[0].session)


def chat(messages, **fields):
    return {"model": "mock", "messages": messages, "max_tokens": 1, **fields}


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
