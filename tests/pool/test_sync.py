import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_common import wire
from kvroute_common.hashing import root_seed
from kvroute_common.wire import Tier
from kvroute_router.workers import cache_copy
from support.pool import Pool, tokens

PROMPT = tokens(160)


def test_a_match_stops_at_the_first_hole():
    pool = Pool(2)
    pool["w1"].store(PROMPT)
    assert pool.candidates(PROMPT) == {"w0": 0, "w1": 160}
    pool["w1"].change(removed=[pool["w1"].hashes(PROMPT)[3]])
    assert pool.candidates(PROMPT) == {"w0": 0, "w1": 48}


def test_workers_may_differ_in_block_size():
    pool = Pool(1)
    pool.add("big", block_size=64).store(PROMPT)
    pool["w0"].store(PROMPT[:100])
    assert pool.candidates(PROMPT) == {"w0": 96, "big": 128}


def test_lower_tiers_continue_a_prefix_at_a_discount_and_are_never_device_hits():
    pool = Pool(2)
    pool["w0"].store(PROMPT[:32])
    pool["w0"].store(PROMPT[:96], Tier.HOST, start=2)
    pool["w0"].store(PROMPT, Tier.DISK, start=6)
    pool["w1"].store(PROMPT, Tier.HOST, start=1)
    assert pool.candidates(PROMPT) == {"w0": 32, "w1": 0}
    assert pool.candidates(PROMPT, "reusable_tokens") == pytest.approx(
        {"w0": 32 + 0.85 * 64 + 0.25 * 64, "w1": 0}
    )


def test_adapters_and_salts_match_only_their_own_blocks():
    pool = Pool(0)
    pool.add("plain").store(PROMPT)
    pool.add("lora", adapters=("sql",)).store(PROMPT, seed=root_seed("sql"))
    pool.add("salted").store(PROMPT, seed=root_seed(salt="s"))
    assert pool.candidates(PROMPT) == {"plain": 160, "lora": 0, "salted": 0}
    assert pool.candidates(PROMPT, model="sql") == {"lora": 160}
    assert pool.candidates(PROMPT, cache_salt="s") == {"plain": 0, "lora": 0, "salted": 160}
    assert set(pool.candidates(PROMPT, cache_salt="new").values()) == {0}


@pytest.mark.parametrize("reason", ["gap", "epoch", "digest"])
def test_a_silent_difference_is_repaired_at_the_next_heartbeat(reason):
    pool = Pool(1)
    sidecar = pool["w0"]
    sidecar.store(PROMPT)
    sidecar.blocks[Tier.DEVICE] = set(sidecar.hashes(PROMPT[:32]))
    sidecar.seq += reason == "gap"
    sidecar.epoch += reason == "epoch"
    sidecar.beat()
    assert not pool.described("w0")["synced"]
    pool.answer_snapshots()
    assert pool.candidates(PROMPT) == {"w0": 32}
    assert pool.described("w0")["synced"]
    assert pool.metric("resyncs_total", reason=reason) == 1


@pytest.mark.parametrize(("room", "snapshots"), [(100, 1), (1, 2)])
def test_deltas_that_overtake_a_snapshot_are_applied_after_it(monkeypatch, room, snapshots):
    monkeypatch.setattr(cache_copy, "MAX_WAITING_DELTAS", room)
    pool = Pool(1)
    sidecar = pool["w0"]
    sidecar.epoch += 1
    sidecar.store(PROMPT[:32])
    pages = [sidecar.page(wire.encode(wire.SnapshotRequest(0, 1, page))) for page in range(3)]
    sidecar.store(PROMPT[:64])
    sidecar.store(PROMPT)
    for page in pages:
        (fetch,) = pool.fleet.snapshots.due(pool.now)
        pool.fleet.snapshots.on_reply(fetch, page, pool.now)
    pool.answer_snapshots()
    assert pool.candidates(PROMPT) == {"w0": 160}
    assert pool.described("w0")["synced"]
    resyncs = (pool.metric("resyncs_total", reason=reason) for reason in ("epoch", "gap"))
    assert sum(resyncs) == snapshots


def test_a_failed_snapshot_keeps_the_old_copy_and_is_tried_again():
    pool = Pool(1)
    pool["w0"].store(PROMPT)
    pool["w0"].epoch += 1
    pool["w0"].beat()
    (fetch,) = pool.fleet.snapshots.due(pool.now)
    pool.fleet.snapshots.on_reply(fetch, wire.encode(wire.SnapshotRefused("busy")), pool.now)
    assert pool.fleet.snapshots.due(pool.now) == []
    assert pool.candidates(PROMPT) == {"w0": 160}
    pool.advance(0.5)
    assert pool.described("w0")["synced"]


@given(st.binary(max_size=64))
def test_a_malformed_message_is_counted_and_dropped(payload):
    pool = Pool(1)
    pool.fleet.on_message(payload, pool.now)
    assert pool.metric("dropped_messages_total", reason="malformed") == 1
    assert pool.described("w0")["synced"]


def test_a_newer_sidecars_extra_fields_are_ignored():
    pool = Pool(0)
    beat = {"type": "heartbeat", "worker": "w", "url": "http://w", "engine": "vllm", "new": 1}
    pool.fleet.on_message(wire.encode({**beat, "ranks": [{"rank": 0, "epoch": 1, "seq": 0}]}), 0)
    assert list(pool.fleet.workers) == ["w"]


def test_a_heartbeat_with_no_rank_makes_no_worker():
    pool = Pool(0)
    pool.fleet.on_message(wire.encode(wire.Heartbeat("w", "http://w", "vllm", ())), 0)
    assert not pool.fleet.workers
    assert pool.metric("dropped_messages_total", reason="malformed") == 1
