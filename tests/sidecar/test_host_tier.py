"""Host tiers in every form of event, and across resets."""

import gzip
import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_common.hashing import chain, pack_tokens, root_seed, unpack_hashes
from kvroute_common.wire import Tier
from kvroute_sidecar.engines import DIALECTS
from support.engine_model import frames
from support.wired import DATA, Wired, raw_frames, records, removed, stored

PROMPT = list(range(100, 148))
BLOCKS = list(range(1, 13))
CLEARED = {"type": "AllBlocksCleared"}


def ours(tokens=PROMPT, size=4, salt=None):
    return unpack_hashes(chain(pack_tokens(tokens), size, root_seed(None, salt)))


def on_host(wired):
    held = set(wired.core.ranks[0].cache.mirror.held[Tier.HOST])
    assert wired.blocks(Tier.HOST) == len(held)
    return held


def offloaded(*names):
    return [stored([name], [], block_size=0, medium="CPU") for name in names]


def test_vllms_own_offload_events_outlast_a_reset_of_the_device():
    wired, seen = Wired(), {}
    for record in records("vllm-offload.jsonl"):
        wired.publish(record["event"])
        seen[record["sequence"]] = wired.blocks(), wired.blocks(Tier.HOST)
    # Offloaded, evicted, reloaded, reset, reloaded, evicted, and at last evicted from the host.
    steps = [seen[number] for number in (3, 10, 17, 18, 20, 27, 65)]
    assert steps == [(3, 3), (0, 3), (3, 3), (0, 3), (3, 3), (0, 3), (0, 0)]
    assert wired.is_complete and wired.heartbeat.ranks[0].host_capacity_blocks == 3


@pytest.mark.parametrize(("form", "chunk_blocks"), [("blocks", 1), ("chunks", 4), ("described", 4)])
def test_what_is_held_on_either_tier_is_what_vllm_reuses(form, chunk_blocks):
    lines = gzip.decompress((DATA / "vllm-offload-forms.jsonl.gz").read_bytes()).splitlines()
    requests = [request for request in map(json.loads, lines) if request["form"] == form]
    wired, seq, wrong, from_host = Wired(), itertools.count(), [], 0
    for request in requests:
        for payload in raw_frames(request["batches"]):
            wired.feed(frames(next(seq), payload))
        device, host, _ = wired.core.ranks[0].cache.mirror.held
        prompt = ours([request["token"]] * request["length"], 32, request["salt"])
        on_device, held = (
            len(list(itertools.takewhile(blocks.__contains__, prompt)))
            for blocks in (device, device | host)
        )
        # vLLM recomputes what is less than a chunk.
        reused = held if held - on_device >= chunk_blocks else on_device
        from_host += reused > on_device
        if 32 * reused != request["reused"]:
            wrong.append(request["reset"])
    # Only the request that reveals a reset of both tiers is misjudged.
    assert (len(requests), wrong) == (40, ["all"]) and from_host > 15
    assert wired.heartbeat.ranks[0].host_capacity_blocks == 48


def test_a_block_that_is_offloaded_again_shows_that_the_reset_took_the_host_too():
    wired = Wired(replay=None)
    wired.publish(stored(BLOCKS, PROMPT), *offloaded(*BLOCKS), CLEARED)
    wired.publish(stored([50], PROMPT[4:8]), *offloaded(50))
    assert len(on_host(wired)) == 13
    wired.new_sidecar(wired.core.checkpoint())
    wired.publish(stored([1], PROMPT[:4]), *offloaded(1), wait=2)
    assert on_host(wired) == {ours()[0], *ours(PROMPT[4:8])}
    wired.publish(removed([1], medium="CPU"))
    assert on_host(wired) == set(ours(PROMPT[4:8]))


def test_a_survivor_that_was_evicted_may_be_offloaded_again():
    wired = Wired()
    wired.publish(stored(BLOCKS, PROMPT), *offloaded(*BLOCKS), CLEARED, removed([12], medium="CPU"))
    wired.publish(stored(BLOCKS, PROMPT), *offloaded(12))
    assert on_host(wired) == set(ours())


def test_sglangs_reset_empties_the_host_too():
    wired = Wired(engine="sglang")
    wired.publish(stored(BLOCKS, PROMPT), stored(BLOCKS, PROMPT, medium="CPU_PINNED"))
    assert on_host(wired) == set(ours())
    wired.publish(CLEARED)
    assert not on_host(wired)


@given(st.sampled_from([1, 2, 3, 4, 6]), st.randoms(), st.booleans())
def test_chunks_named_by_their_last_block_are_credited_whole(size, rng, one_batch):
    wired, named = Wired(), BLOCKS[size - 1 :: size]
    wired.publish(stored(BLOCKS, PROMPT))
    if one_batch:
        wired.publish(*offloaded(*rng.sample(named, len(named))))
    # A store of two chunks tells their size, which then holds for stores of one.
    for names in () if one_batch else (named[:2], *zip(named[2:])):
        wired.publish(*offloaded(*names))
    wired.publish(removed(BLOCKS, medium="GPU"))
    assert on_host(wired) == set(ours())
    wired.publish(removed(named[-1:], medium="CPU"))
    assert on_host(wired) == set(ours()[:-size])
    wired.publish(removed(named[:-1], medium="CPU"))
    assert not on_host(wired)


def test_blocks_offloaded_one_by_one_are_not_taken_for_chunks():
    wired = Wired()
    wired.publish(stored(BLOCKS, PROMPT), *offloaded(3))
    wired.publish(*offloaded(6))
    assert on_host(wired) == {ours()[2], ours()[5]}


def test_chunks_that_part_midway_keep_what_they_share():
    wired, branch = Wired(), PROMPT[:24] + list(range(8))
    wired.publish(stored(BLOCKS, PROMPT), stored([21, 22], branch[24:], parent=6))
    wired.publish(*offloaded(4, 8, 22))
    wired.new_sidecar(wired.core.checkpoint())
    wired.publish(removed([8], medium="CPU"), wait=2)
    assert on_host(wired) == set(ours(branch))


def test_a_chunk_size_that_proves_too_large_is_taken_back():
    wired = Wired()
    wired.publish(stored(BLOCKS, PROMPT), *offloaded(4, 8))
    wired.publish(*offloaded(9))
    assert on_host(wired) == {ours()[place] for place in (3, 7, 8)}


@pytest.mark.parametrize("evicted_first", [False, True])
def test_a_self_describing_offload_keeps_the_salt_that_it_does_not_repeat(evicted_first):
    wired = Wired()
    wired.publish(stored(BLOCKS[:4], PROMPT[:16], extra_keys=[["a"], None, None, None]))
    events = [stored(BLOCKS[:8], PROMPT[:32], medium="CPU"), removed(BLOCKS[:4], medium="GPU")]
    wired.publish(*(events[::-1] if evicted_first else events))
    assert on_host(wired) == set(ours(salt="a")[:8])


def test_tiny_pages_are_placed_below_a_block_that_only_the_host_holds():
    wired, pages = Wired(engine="sglang"), random.Random(0).sample(range(2**40), 48)
    for medium in ("GPU", "CPU_PINNED"):
        wired.publish(stored(pages[:16], PROMPT[:16], block_size=1, medium=medium))
    wired.publish(removed(pages[:16], medium="GPU"))
    wired.publish(stored(pages[16:], PROMPT[16:], pages[15], block_size=1, medium="CPU_PINNED"))
    assert on_host(wired) == set(ours(size=16))


def test_sglang_and_tensorrt_llm_tell_the_hosts_capacity():
    sglang, trtllm = Wired(engine="sglang"), Wired(engine="trtllm", events=None)
    page = b'sglang:hicache_host_total_tokens{tp_rank="0"} 4096\nsglang:page_size 1\n'
    sglang.core.on_reading(DIALECTS["sglang"]().read({"/metrics": page}), sglang.now)
    created = {"event_id": 0, "data": {"type": "created", "num_blocks_per_cache_level": [10, 256]}}
    trtllm.core.on_polled_events(json.dumps([created]).encode(), trtllm.now)
    for wired in (sglang, trtllm):
        wired.advance(2)
        assert wired.heartbeat.ranks[0].host_capacity_blocks == 256
