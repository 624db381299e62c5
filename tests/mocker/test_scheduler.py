"""Caching, batching and timing, in virtual time."""

import json
import math
from pathlib import Path

import pytest

from kvroute_common.hashing import chain, pack_tokens, root_seed, unpack_hashes
from kvroute_mocker.core import Engine, EngineConfig, Handoff, Listener, Request
from support.scheduling import BLOCK, Recorder, request

CAPTURE = Path(__file__).parents[1] / "data/vllm-set-a/http.jsonl"


def prefill_seconds(tokens, cached=0):
    return (6 + 0.022 * tokens + 0.95e-6 * tokens * (cached + tokens / 2)) / 1000


def decode_seconds(context_tokens):
    return (6 + 4.3e-5 * context_tokens) / 1000


@pytest.mark.parametrize("speedup", [1, 0.5, 10])
def test_passes_follow_the_timing_model(speedup):
    rig = Recorder(blocks=2000, speedup=speedup)
    rig.run(one := request(4000, 4))
    times = rig.output_times(one)
    assert times[1] == pytest.approx(prefill_seconds(4000) / speedup)
    decoding = sum(map(decode_seconds, (4001, 4002, 4003)))
    assert times[4] - times[1] == pytest.approx(decoding / speedup)


def test_new_tokens_attend_to_cached_ones_and_to_earlier_chunks():
    rig = Recorder(blocks=30_000)
    rig.run(request(100_000))
    assert rig.now == pytest.approx(prefill_seconds(100_000) + 12 * 0.006)
    rig.run(request(101_000))
    assert rig.values("pass")[-1].seconds == pytest.approx(prefill_seconds(1000, 100_000))


def test_a_newcomer_joins_the_next_pass_which_pays_for_prefill_and_decode():
    rig = Recorder(blocks=1000)
    rig.submit(request(1000, 4))
    rig.enter_pass()
    rig.run(request(500, 1, chain=2))
    mixed = rig.values("pass")[1]
    assert (mixed.prefill_tokens, mixed.decode_tokens, mixed.batch_size) == (500, 1, 2)
    assert mixed.seconds == pytest.approx(prefill_seconds(500) + decode_seconds(1001) - 0.006)


def test_a_long_prompt_is_prefilled_in_chunks_and_the_next_waits_its_turn():
    rig = Recorder(blocks=6000)
    rig.run(long := request(20_000), short := request(100, chain=2))
    passes = rig.values("pass")
    assert [each.prefill_tokens for each in passes] == [8192, 8192, 3616 + 100]
    assert [each.queued_requests for each in passes] == [1, 1, 0]
    assert rig.output_times(long) == rig.output_times(short) == {1: rig.now}
    assert [len(event.hashes) for event in rig.values("stored")] == [2048, 2048, 904, 25]


@pytest.mark.parametrize(("length", "cached"), [(3, 0), (4, 0), (5, 4), (8, 4), (9, 8), (30, 12)])
def test_whole_blocks_are_reused_but_never_the_last_token(length, cached):
    rig = Recorder()
    rig.run(request(14))
    rig.run(again := request(length))
    assert again.cached_tokens == cached
    assert rig.values("pass")[-1].prefill_tokens == length - cached


def test_output_is_cached_too_but_for_its_last_token():
    rig = Recorder()
    rig.run(request(5, 11))
    rig.run(follow_up := request(30))
    assert follow_up.cached_tokens == 12


def test_a_sibling_in_the_same_pass_reuses_the_prompt():
    rig = Recorder()
    rig.run(request(17), sibling := request(17))
    assert sibling.cached_tokens == 16
    assert [each.prefill_tokens for each in rig.values("pass")] == [18]


def test_the_least_recently_used_chain_is_evicted_tail_first():
    rig = Recorder(blocks=6)
    for name in (1, 2, 1):
        rig.run(request(9, chain=name))
    assert not rig.values("removed")
    rig.run(request(13, chain=3))
    assert [event.hashes for event in rig.values("removed")] == [[200_001, 200_000]]


@pytest.mark.parametrize(("merge_copies", "copies"), [(False, 2), (True, 1)])
def test_a_recomputed_block_is_a_second_copy_unless_copies_merge(merge_copies, copies):
    rig = Recorder(merge_copies=merge_copies)
    rig.run(request(8))
    rig.run(request(8))
    assert rig.announced_copies(0) == {100_000: 1, 100_001: copies}


def test_blocks_with_no_hash_take_room_and_are_not_cached():
    rig = Recorder()
    rig.run(Request(16, 9, hashes=[7, 8]))
    assert max(load.used_blocks for load in rig.values("load")) >= 5
    assert rig.announced_copies(0) == {7: 1, 8: 1}
    assert rig.engine.ranks[0].cache.empty_blocks == 62


def test_the_batch_is_capped():
    rig = Recorder(max_num_seqs=2)
    rig.run(*(request(4, 3, chain=name) for name in range(5)))
    assert max(each.batch_size for each in rig.values("pass")) == 2
    assert sum(generated == 3 for _, generated in rig.values("output")) == 5


def test_the_newest_request_is_preempted_and_resumes_where_it_stopped():
    rig = Recorder(blocks=8)
    rig.run(older := request(8, 20), newer := request(8, 20, chain=2))
    assert (older.preempted, newer.preempted) == (False, True)
    assert rig.output_times(older)[20] < rig.output_times(newer)[20]
    counts = [generated for found, generated in rig.values("output") if found is newer]
    assert counts == sorted(set(counts))
    load = rig.engine.loads[0]
    assert (load.preemptions, load.used_blocks) == (1, 0)
    assert (newer.cached_tokens, load.prefix_query_tokens) == (0, 16)


def test_the_hit_rate_outlives_decode_passes_and_a_miss_replaces_it():
    rig = Recorder()
    rig.run(request(16))
    rig.run(request(20, 30))
    assert rig.engine.loads[0].prefix_hit_rate == 0.8
    rig.run(request(20, chain=2))
    assert rig.engine.loads[0].prefix_hit_rate == 0.0


@pytest.mark.parametrize(
    "impossible", [request(60, 5), request(0), request(4, 0), request(4, rank=1)]
)
def test_a_request_that_could_never_run_is_refused(impossible):
    rig = Recorder(blocks=16)
    with pytest.raises(ValueError):
        rig.submit(impossible)
    assert rig.engine.wake_at == math.inf


def test_decoding_wakes_the_driver_once_a_block():
    engine = Engine(EngineConfig(block_size=512), Listener())
    for _ in range(50):
        engine.submit(Request(100, 2000), 0.0)
    wakes = 0
    while engine.wake_at != math.inf:
        engine.advance(engine.wake_at)
        wakes += 1
    # The start, the first token, four full blocks and the end.
    assert wakes == 7


def test_hits_equal_those_of_a_real_vllm():
    engine = Engine(EngineConfig(cache_tokens=47 * 32, block_size=32), Listener())
    scenarios = {"shared_system_prompt", "multi_turn", "tools", "template", "cache_salt"}
    compared = 0
    for now, line in enumerate(map(json.loads, CAPTURE.read_text().splitlines())):
        if line["scenario"] not in scenarios or line["status"] != 200:
            continue
        prompt, output = line["prompt_token_ids"], line["response"]["choices"][0]["token_ids"]
        seed = root_seed(salt=line["request"].get("cache_salt"))
        hashes = unpack_hashes(chain(pack_tokens(prompt + output), 32, seed))
        engine.submit(replayed := Request(len(prompt), len(output), hashes), now * 10)
        engine.advance(now * 10 + 9)
        assert replayed.cached_tokens == line["cached_tokens"], line["name"]
        compared += 1
    assert compared > 25


class TestHandoff:
    def test_prefill_holds_its_blocks_until_they_are_fetched(self):
        rig = Recorder()
        source = rig.submit(request(18, handoff=Handoff.SEND))
        rig.step()
        rig.step()
        assert rig.kinds().index("output") < rig.kinds().index("held")
        assert rig.engine.ranks[0].held_blocks == rig.engine.loads[0].used_blocks == 5
        assert not rig.engine.reset_cache(rig.now)
        assert rig.engine.cancel(source, rig.now)
        assert rig.values("released") == [source]
        assert rig.engine.loads[0].used_blocks == 0

    def test_held_blocks_time_out_and_let_a_waiting_request_in(self):
        rig = Recorder(blocks=6, hold_seconds=30, speedup=10)
        rig.run(request(18, handoff=Handoff.SEND), blocked := request(18, chain=2))
        assert rig.times("expired") == [rig.times("held")[0] + 30]
        assert rig.output_times(blocked)[1] > 30

    def test_a_renewal_restarts_the_timeout(self):
        rig = Recorder(hold_seconds=30)
        source = rig.submit(request(18, handoff=Handoff.SEND))
        rig.engine.renew_hold(source, 20.0)
        rig.run()
        assert rig.times("expired") == [50.0]

    @pytest.mark.parametrize("tokens", [100, 10_000])
    def test_decode_reserves_waits_for_the_transfer_and_does_no_prefill(self, tokens):
        rig = Recorder(blocks=3000)
        rig.submit(request(tokens, 3, handoff=Handoff.RECEIVE))
        assert rig.engine.loads[0].used_blocks == tokens // BLOCK
        rig.run()
        assert rig.times("reserved") == [0]
        assert rig.times("received") == [pytest.approx((2 + 0.00524 * tokens) / 1000)]
        assert sum(each.prefill_tokens for each in rig.values("pass")) == 0
        assert sum(each.decode_tokens for each in rig.values("pass")) == 3
        assert [generated for _, generated in rig.values("output")] == [1, 3]

    def test_only_the_blocks_that_decode_lacks_are_transferred(self):
        rig = Recorder(blocks=3000)
        rig.run(request(8000))
        started = rig.now
        rig.run(request(10_000, handoff=Handoff.RECEIVE))
        assert rig.times("received")[0] - started == pytest.approx((2 + 0.00524 * 2000) / 1000)

    def test_the_transfer_waits_for_its_source(self):
        rig = Recorder()
        rig.run(destination := request(8, handoff=Handoff.RECEIVE, source_is_ready=False))
        assert not rig.values("received")
        rig.engine.source_ready(destination, 5.0)
        rig.run()
        assert rig.output_times(destination)[1] > rig.times("received")[0] > 5

    def test_life_cycle_events_wait_for_a_pass_boundary(self):
        rig = Recorder(blocks=3000)
        rig.submit(request(8000))
        rig.enter_pass()
        boundary = rig.engine.wake_at
        rig.run(request(8, chain=2, handoff=Handoff.RECEIVE))
        assert rig.times("reserved") == rig.times("received") == [boundary]
