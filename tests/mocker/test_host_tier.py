"""The host-memory tier: its timing, and its events as each engine sends them."""

import pytest

from kvroute_mocker.core import Timing
from kvroute_mocker.core.host import CopyingHostCache, MovingHostCache
from support.mockers import ANY_PORT, ENGINES, replayed_events, words
from support.scheduling import BLOCK, Recorder, request
from support.stack import MODEL, Stack
from support.waiting import until


def evicted_to_host(host_cache=CopyingHostCache, host_blocks=100):
    """Chains 1 and 2, of ten blocks each, are on the host and not on the GPU."""
    timing = Timing(reload_token_ms=5)
    rig = Recorder(24, host_cache_tokens=host_blocks * BLOCK, host_cache=host_cache, timing=timing)
    for each in (request(40, chain=1), request(40, chain=2), request(95, chain=3)):
        rig.run(each)
    return rig


@pytest.mark.parametrize("host_cache", [CopyingHostCache, MovingHostCache])
def test_reloads_take_turns_and_hold_up_no_other_request(host_cache):
    rig = evicted_to_host(host_cache)
    started_at = rig.now
    rig.run(one := request(41, chain=1), two := request(41, chain=2), new := request(3, chain=4))
    assert (one.cached_tokens, two.cached_tokens) == (40, 40)
    ttfts = [rig.output_times(each)[1] - started_at for each in (new, one, two)]
    assert ttfts == pytest.approx([0.006, 0.206, 0.406], abs=0.001)


@pytest.mark.parametrize(("host_cache", "hit"), [(CopyingHostCache, 0), (MovingHostCache, 40)])
def test_copies_take_room_that_moves_do_not(host_cache, hit):
    rig = evicted_to_host(host_cache, host_blocks=23)
    rig.run(again := request(41, chain=2))
    assert again.cached_tokens == hit


def test_a_cancelled_reload_frees_its_blocks():
    rig = evicted_to_host()
    rig.submit(again := request(41, chain=1))
    rig.step()
    assert rig.engine.cancel(again, rig.now)
    rig.run()
    assert (rig.engine.loads[0].used_blocks, rig.output_times(again)) == (0, {})


async def test_vllm_announces_bare_host_blocks_and_a_reset_leaves_them(start):
    mocker = await start(events=ANY_PORT, replay=ANY_PORT, cache_tokens=64, host_cache_tokens=64)
    await mocker.cached_tokens(words(49))
    gpu, *host = await replayed_events(mocker.replay)
    assert sorted(h for event in host for h in event.pop("block_hashes")) == sorted(
        gpu["block_hashes"]
    )
    # As vLLM 0.26's OffloadingConnector sent it.
    captured = {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": [],
        "block_size": 0,
        "lora_id": None,
        "medium": "CPU",
        "lora_name": None,
        "group_idx": 0,
    }
    assert host == [captured] * 3
    await mocker.post("/reset_prefix_cache")
    assert await mocker.cached_tokens(words(49)) == 48
    await mocker.post("/reset_prefix_cache?reset_external=true")
    assert await mocker.cached_tokens(words(49)) == 0


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_router_follows_a_prompt_through_both_tiers(processes, engine):
    async with Stack(processes) as stack:
        sizes = ["--cache-tokens", 256, "--host-cache-tokens", 640, "--speedup", 100]
        worker = stack.add_worker(*sizes, engine=engine)
        router = stack.add_router()
        await stack.ready()

        async def send(start):
            """The tokens that the engine reused."""
            body = {"model": MODEL, "prompt": words(241, start), "max_tokens": 1}
            async with stack.http.post(f"{worker.url}/v1/completions", json=body) as reply:
                return (await reply.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

        async def until_believed(on_gpu, is_reusable):
            async def agrees():
                route = await stack.route(router, {"model": MODEL, "prompt": words(241)})
                seen = [(c["cached_tokens"], c["reusable_tokens"] > 0) for c in route["candidates"]]
                return seen == [(on_gpu, is_reusable)]

            await until(agrees, f"{on_gpu} tokens on the GPU, reusable: {is_reusable}", 30)

        assert await send(0) == await send(1) == 0
        await until_believed(0, True)
        assert await send(0) == 240
        await until_believed(240, True)
        for start in range(2, 7):
            await send(start)
        await until_believed(0, False)
        assert await send(0) == 0
