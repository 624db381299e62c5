"""Frames that real engines sent, through the real sidecar core into the real router core."""

from collections import Counter

import msgspec
import pytest

from kvroute_sidecar.engines import DIALECTS
from kvroute_sidecar.engines.batches import END_OF_REPLAY, split_frames
from support.wired import DATA, Wired, raw_frames, records


def wired_to_vllm(metrics, **settings):
    wired = Wired(**settings)
    reading = DIALECTS["vllm"]().read({"/metrics": (DATA / metrics).read_bytes()})
    wired.core.on_reading(reading, wired.now)
    wired.advance(1)
    return wired


def mispredictions(wired, folder):
    """Returns the requests whose hit was not as predicted, and how many reported one."""
    messages, fed, wrong = records(f"{folder}/zmq.jsonl"), 0, []
    requests = [r for r in records(f"{folder}/http.jsonl") if r.get("cached_tokens") is not None]
    requests = [
        request for request in requests if request["prompt_token_ids"] and not request.get("run")
    ]
    for request in sorted(requests, key=lambda request: request["zmq_before"]):
        for message in messages[fed : request["zmq_before"]]:
            wired.feed(raw_frames(message["frames"]), message.get("port_offset", 0))
        fed = request["zmq_before"]
        tokens = request["prompt_token_ids"]
        pin = {name.lower(): value for name, value in request["headers"].items()}
        rank = pin.get("x-data-parallel-rank", "0")
        # vLLM always computes the last token.
        predicted = wired.cached(
            tokens[:-1],
            int(rank) if rank.isdigit() else 0,
            cache_salt=request["request"].get("cache_salt"),
        )
        if predicted != request["cached_tokens"]:
            wrong.append(request | {"predicted": predicted})
    return wrong, requests


def test_predictions_equal_vllms_own_cached_tokens():
    wired = wired_to_vllm("vllm-set-a/metrics-idle.txt")
    wrong, requests = mispredictions(wired, "vllm-set-a")
    assert len(requests) >= 64
    hit_in = {request["scenario"] for request in requests if request["cached_tokens"]}
    assert {"shared_system_prompt", "multi_turn", "completions", "cache_salt", "eviction"} <= hit_in
    # Two hit blocks that were not yet announced, one skips the cache, and one follows a reset
    # that vLLM announces only with that request.
    concurrent = [r for r in wrong if r["scenario"] == "identical_concurrent"]
    assert len(concurrent) == 2
    assert [r["name"] for r in wrong if r not in concurrent] == [
        "prompt-logprobs-skips-cache",
        "after-reset",
    ]
    assert wired.is_complete
    assert wired.heartbeat.block_size == 32
    assert wired.heartbeat.ranks[0].capacity_blocks == 47
    assert wired.core.counts["orphan_blocks"] == wired.core.counts["unknown_fields"] == 0


def test_vllms_replay_reply_rebuilds_what_its_live_events_built():
    live, late = Wired(), Wired(replay="tcp://127.0.0.1:5657")
    whole = next(r for r in records("vllm-set-a/replay.jsonl") if len(r["replies"]) > 30)
    for message in records("vllm-set-a/zmq.jsonl")[: len(whole["replies"]) - 1]:
        live.feed(raw_frames(message["frames"]))
    for reply in whole["replies"]:
        late.core.on_replay_frames(0, raw_frames(reply), late.now)
    for wired in (live, late):
        wired.advance(1)
    assert late.heartbeat.ranks[0].digests == live.heartbeat.ranks[0].digests != ()
    assert late.is_complete


def test_a_hybrid_models_two_ranks_follow_their_full_attention_groups_across_a_restart():
    wired = wired_to_vllm("vllm-set-c/metrics.txt")
    assert [rank.capacity_blocks for rank in wired.heartbeat.ranks] == [71, 71]
    copies = [Counter(), Counter()]
    for message in records("vllm-set-c/zmq.jsonl"):
        frames, rank = raw_frames(message["frames"]), message["port_offset"]
        if message["seq"] == 0:
            copies[rank].clear()
        for event in msgspec.msgpack.decode(frames[2])[1]:
            if event["type"] == "AllBlocksCleared":
                copies[rank].clear()
            elif event["group_idx"] == 1 and event["type"] == "BlockStored":
                copies[rank] += Counter(event["block_hashes"])
            elif event["group_idx"] == 1:
                copies[rank] -= Counter(event["block_hashes"])
        wired.feed(frames, rank)
        assert [wired.blocks(rank=rank) for rank in (0, 1)] == [len(each) for each in copies]
    counts = wired.core.counts
    assert counts["engine_restarts"] > 0 and counts["other_group_events"] > 0
    assert counts["gaps"] == counts["orphan_blocks"] == counts["wrong_rank_batches"] == 0


def test_a_hybrid_models_predicted_hits_are_an_upper_bound():
    wrong, requests = mispredictions(wired_to_vllm("vllm-set-c/metrics.txt"), "vllm-set-c")
    assert len(requests) == 14
    assert all(request["predicted"] > request["cached_tokens"] for request in wrong)
    # Two miss in the sliding-window group, and two follow a reset that is announced late.
    assert [request["name"] for request in wrong] == [
        "shares-first-128",
        "first-again",
        "rank-0-after-reset",
        "rank-1-after-reset",
    ]


@pytest.mark.parametrize(
    "sample", records("wire-samples.jsonl"), ids=lambda s: f"{s['engine']}-{s['version']}"
)
def test_every_wire_version_gives_the_same_routing(sample):
    wired, prompt = Wired(engine=sample["engine"]), range(1, 9)
    expected = {"stored": 8, "salted": 8, "eagle-bigram": 8, "removed": 4, "cleared": 0}
    for message in sample["published"]:
        wired.feed(raw_frames(message["frames"]))
        assert wired.cached(prompt) == expected[message["name"]], message["name"]
        if message["name"] == "salted":
            assert wired.cached(prompt, cache_salt="tenant") == 4
    assert wired.is_complete
    assert not wired.core.counts["unknown_fields"] + wired.core.counts["unknown_events"]
    *batches, end = [split_frames(raw_frames(reply)) for reply in sample["replay"]["replies"]]
    assert batches[-1] == split_frames(raw_frames(sample["published"][-1]["frames"]))
    assert end[0] == END_OF_REPLAY


def sglang_steps(version):
    wired = Wired(engine="sglang")
    for step in records("sglang-radix-samples.jsonl"):
        if step["version"] == version:
            wired.feed(raw_frames(step["frames"]) if step["decoded"] else None)
            first, branch = [1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4, 21, 22, 23, 24]
            hits = (
                wired.cached(first),
                wired.cached(branch),
                wired.cached(first, cache_salt="tenant"),
            )
            yield step["step"], hits


def test_sglangs_radix_tree_replays_to_its_state():
    assert dict(sglang_steps("1.0.1")) == {
        "start": (0, 0, 0),
        "insert": (8, 4, 0),
        "insert-again": (8, 4, 0),
        "branch": (8, 8, 0),
        "salted": (8, 8, 8),
        "evict-all": (0, 0, 0),
        "reset": (0, 0, 0),
        "eagle": (8, 4, 0),
    }


def test_an_old_sglang_that_misreports_splits_is_never_overestimated():
    steps = dict(sglang_steps("0.5.6.post2"))
    assert steps["insert"] == steps["eagle"] == (8, 4, 0)
    assert steps["branch"] == steps["evict-all"] == (0, 0, 0)
