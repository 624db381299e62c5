"""What each kind of engine event does to a router's predictions."""

import json
from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_common.wire import Tier
from kvroute_sidecar.engines.base import RankReading, Reading
from kvroute_sidecar.engines.batches import decode_batch
from kvroute_sidecar.events import MalformedError
from support.engine_model import frames
from support.wired import Wired, removed, stored

PROMPT = list(range(100, 112))


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(
    "name", [int, lambda n: -n, lambda n: 2**64 - n, lambda n: bytes([n]) * 32, "{:064x}".format]
)
def test_one_history_routes_alike_in_every_encoding(as_array, name):
    events = [
        stored([name(1), name(2)], PROMPT[:8], lora_id=None, medium="GPU"),
        {"type": "BlockPrefetched", "what": [1]},
        stored([name(3)], PROMPT[8:], name(2), lora_id=None, medium="GPU"),
        removed([name(3)], medium="GPU", group_idx=None, from_the_future=1),
    ]
    wired = Wired()
    for event, expected in zip(events, [8, 8, 12, 8], strict=True):
        wired.publish(list(event.values()) if as_array else event)
        assert wired.cached(PROMPT) == expected
    assert wired.is_complete
    assert wired.core.counts["unknown_events"] == 1
    assert wired.core.counts["unknown_fields"] >= 1


@pytest.mark.parametrize("wait", [0, 1], ids=["in one window", "across windows"])
def test_a_block_stays_until_its_last_copy_goes(wait):
    wired = Wired()
    for event in (stored([1], PROMPT[:4]), stored([1], PROMPT[:4]), removed([1])):
        wired.publish(event, wait=wait)
    wired.advance(1)
    assert wired.cached(PROMPT) == 4
    wired.new_router()
    wired.advance(1)
    assert wired.cached(PROMPT) == 4
    wired.publish(removed([1]))
    assert wired.cached(PROMPT) == 0


def test_blocks_that_differ_only_in_lookahead_share_an_entry_until_both_go():
    wired = Wired()
    wired.publish(*(stored([n], PROMPT[:4], lookahead_token_ids=[[n]]) for n in (1, 2)))
    wired.publish(removed([1]))
    assert wired.cached(PROMPT) == 4
    wired.publish(removed([2]))
    assert wired.cached(PROMPT) == 0


def test_a_block_with_an_unknown_parent_is_not_attached_to_the_root():
    wired = Wired()
    wired.publish(stored([2], PROMPT[:4], parent=1))
    assert wired.blocks() == 0
    assert wired.core.counts["orphan_blocks"] == 1


@pytest.mark.parametrize(
    ("fields", "adapter", "salt"),
    [
        ({"lora_name": "sql", "extra_keys": [["sql"]]}, "sql", None),
        ({"lora_name": "sql", "extra_keys": [["sql", "a"]]}, "sql", "a"),
        ({"extra_keys": [["sql"]]}, None, "sql"),
        ({"lora_name": "sql", "cache_salt": "a"}, "sql", "a"),
        ({"lora_id": 1}, "unnamed", None),
    ],
)
def test_adapters_and_salts_split_the_cache_and_children_inherit_them(fields, adapter, salt):
    wired = Wired(adapters=("sql",))
    wired.publish(stored([1], PROMPT[:4], **fields), stored([2], PROMPT[4:8], parent=1))
    for model in ("m", "sql"):
        for asked_salt in (None, "a", "sql"):
            same = (model, asked_salt) == (adapter or "m", salt)
            assert wired.cached(PROMPT, model=model, cache_salt=asked_salt) == (8 if same else 0)


@pytest.mark.parametrize("key", [["image-id", 2], b"embedding digest", "image-id"])
def test_a_match_ends_before_the_first_block_with_media(key):
    wired = Wired()
    wired.publish(stored([1, 2], PROMPT[:8], extra_keys=[None, [key]]))
    wired.publish(stored([3], PROMPT[8:], parent=2))
    assert wired.cached(PROMPT) == 4
    assert wired.core.counts["orphan_blocks"] == 0


def test_a_store_with_more_tokens_than_hashes_makes_no_match():
    wired = Wired()
    wired.publish(stored([1], PROMPT))
    assert wired.blocks() == 0
    assert wired.core.counts["ambiguous_events"] == 1


@pytest.mark.parametrize("offloaded_first", [True, False])
def test_a_tokenless_offload_is_a_host_block_and_never_a_device_hit(offloaded_first):
    wired = Wired()
    wired.publish(stored([1], PROMPT[:4]))
    events = [stored([1, 99], [], block_size=0, medium="CPU"), removed([1], medium="GPU")]
    wired.publish(*(events if offloaded_first else events[::-1]))
    assert (wired.cached(PROMPT), wired.blocks(), wired.blocks(Tier.HOST)) == (0, 0, 1)
    wired.publish(removed([1], medium="CPU"))
    assert wired.blocks(Tier.HOST) == 0


@pytest.mark.parametrize(
    ("fields", "tiers"),
    [
        ({"medium": "CPU_PINNED"}, [0, 1, 0]),
        ({"medium": "STORAGE"}, [0, 0, 1]),
        ({"medium": "GPU", "ownership": "backend"}, [0, 0, 1]),
        ({"medium": "STORAGE", "locality": "REMOTE"}, [0, 0, 0]),
        ({"medium": "TAPE"}, [0, 0, 0]),
    ],
)
def test_each_medium_has_its_tier(fields, tiers):
    wired = Wired()
    wired.publish(stored([1], PROMPT[:4], **fields))
    assert [wired.blocks(tier) for tier in Tier] == tiers


def test_only_the_full_attention_group_counts_whatever_its_index():
    wired = Wired()
    wired.publish(stored([1, 2, 3], PROMPT, group_idx=0, kv_cache_spec_kind="sliding_window"))
    wired.advance(1)
    assert wired.blocks() == 0
    assert not wired.heartbeat.has_events
    assert "no full-attention" in wired.heartbeat.problem
    wired.publish(stored([1, 2], PROMPT[:8], group_idx=1, kv_cache_spec_kind="full_attention"))
    wired.publish(removed([1], group_idx=0), wait=1)
    assert wired.cached(PROMPT) == 8
    assert wired.heartbeat.has_events and not wired.heartbeat.problem
    wired.publish(removed([2], group_idx=1))
    assert wired.cached(PROMPT) == 4


@pytest.mark.parametrize("partial_first", [True, False])
def test_partial_blocks_neither_match_nor_set_the_block_size(partial_first):
    wired = Wired()
    events = [stored([9], PROMPT[:3], block_size=3), stored([1], PROMPT[:4])]
    for event in events if partial_first else events[::-1]:
        wired.publish(event)
    wired.publish(removed([9]))
    assert (wired.heartbeat.block_size, wired.blocks(), wired.cached(PROMPT)) == (4, 1, 4)


@pytest.mark.parametrize("one_event_a_page", [True, False])
def test_pages_of_one_token_become_blocks_that_survive_branches_and_evictions(one_event_a_page):
    def insert(tokens, start=0):
        names = [hash(tuple(tokens[: end + 1])) for end in range(len(tokens))]
        step = 1 if one_event_a_page else len(tokens)
        wired.publish(
            *(
                stored(
                    names[at : at + step], tokens[at : at + step], (at and names[at - 1]) or None, 1
                )
                for at in range(start, len(tokens), step)
            )
        )
        return names

    wired = Wired(engine="sglang")
    first = list(range(40))
    second, third = first[:21] + list(range(100, 130)), first[:21] + list(range(200, 211))
    first_names, second_names = insert(first), insert(second, start=21)
    assert wired.heartbeat.block_size == 16
    assert (wired.cached(first), wired.cached(second), wired.blocks()) == (32, 48, 4)
    wired.publish(*(removed([name]) for name in first_names[21:] + second_names[21:]))
    insert(third, start=21)
    assert (wired.cached(first), wired.cached(third), wired.blocks()) == (16, 32, 2)


def test_ranks_keep_their_own_sequences_and_caches():
    wired = Wired(dp_size=2)
    wired.publish(stored([1], PROMPT[:4]), rank=1)
    wired.publish(stored([1], PROMPT[:4]), rank=0)
    wired.publish({"type": "AllBlocksCleared"}, rank=0)
    wired.publish(stored([2], PROMPT[4:8], parent=1), rank=1)
    assert (wired.cached(PROMPT, rank=0), wired.cached(PROMPT, rank=1)) == (0, 8)
    assert wired.core.counts["gaps"] == 0


@pytest.mark.parametrize(("engine_rank", "blocks"), [(0, 0), (3, 1)])
def test_another_ranks_events_are_dropped_and_named(engine_rank, blocks):
    wired = Wired()
    wired.core.on_reading(Reading({engine_rank: RankReading()}), wired.now)
    wired.feed(frames(0, msgspec.msgpack.encode([0.0, [stored([1], PROMPT[:4])], 3])), wait=1)
    assert wired.blocks() == blocks
    assert ("rank 3's and not rank 0's" in wired.heartbeat.problem) == (not blocks)


def trtllm_block(name, tokens, **fields):
    tokens = [{"type": "unique_token", "token_id": t, "token_extra_id": 0} for t in tokens]
    return {"block_hash": 2**64 - name, "tokens": tokens, "cache_level": 0, **fields}


def test_tensorrt_llms_polled_events():
    def poll(*events, first_id=None):
        nonlocal next_id
        next_id = next_id if first_id is None else first_id
        body = [
            {"event_id": number, "window_size": window, "data": data}
            for number, (window, data) in enumerate(events, next_id)
        ]
        next_id += len(events)
        wired.core.on_polled_events(json.dumps(body).encode(), wired.now)
        wired.feed(None)

    def move(name, old, new):
        change = {"type": "event_diff", "old_value": old, "new_value": new}
        return 4096, {"type": "updated", "block_hash": 2**64 - name, "cache_level": change}

    wired, next_id = Wired(engine="trtllm", events=None), 0
    created = 4096, {"type": "created", "num_blocks_per_cache_level": [10, 10]}
    blocks = [trtllm_block(n + 1, PROMPT[4 * n : min(4 * n + 4, 11)]) for n in range(3)]
    store = {"type": "stored", "parent_hash": None, "blocks": blocks}
    poll(created, (64, store), (4096, store))
    assert (wired.cached(PROMPT), wired.blocks()) == (8, 2)
    poll((64, {"type": "removed", "block_hashes": [2**64 - 1]}), move(2, 0, 1))
    assert (wired.cached(PROMPT), wired.blocks(Tier.HOST)) == (4, 1)
    poll(move(2, 1, 0), move(1, 0, 1), (4096, {"type": "removed", "block_hashes": [2**64 - 1]}))
    assert (wired.blocks(), wired.blocks(Tier.HOST), wired.is_complete) == (1, 0, True)

    poll(created, first_id=0)
    assert (wired.blocks(), wired.is_complete) == (0, True)
    salted = {"type": "stored", "blocks": [trtllm_block(7, PROMPT[:4], cache_salt="a")]}
    image = {"type": "stored", "blocks": [trtllm_block(8, PROMPT[:4], mm_keys=[{"hash": "x"}])]}
    poll((4096, salted), (4096, image))
    assert (wired.cached(PROMPT), wired.cached(PROMPT, cache_salt="a")) == (0, 4)
    poll((4096, image), first_id=9)
    assert not wired.is_complete


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.integers(0, 4)
    | st.floats()
    | st.binary(max_size=8)
    | st.sampled_from(["BlockStored", "BlockRemoved", "GPU", "CPU", "full_attention", ""]),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=8,
)
FIELDS = [*stored([], []), "medium", "lora_name", "lora_id", "extra_keys", "group_idx"]
FIELDS += ["kv_cache_spec_kind", "cache_salt", "ownership"]
SPOILED = st.builds(
    lambda event, changes: event | changes,
    st.sampled_from([stored([1], [1, 2, 3, 4]), stored([2], [5], 1, 1), removed([1])]),
    st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2),
)


@given(st.lists(SPOILED | SPOILED.map(lambda event: list(event.values())) | VALUES, max_size=5))
def test_no_event_can_crash_the_sidecar_or_split_it_from_its_router(events):
    wired = Wired()
    for event in events:
        wired.publish(event, wait=0.01)
    wired.advance(1)
    assert wired.fleet.target("w", 0).is_synced
    assert wired.fleet.metrics.registry.get_sample_value(
        "kvroute_resyncs_total", {"reason": "digest"}
    ) in (None, 0)
    wired.new_sidecar(wired.core.checkpoint())


@pytest.mark.parametrize(
    "payload", [b"", b"\xc1", b"\x91" * 100_000, b"\x92\x00\xdd\xff\xff\xff\xff", b"\xa2\xff\xfe"]
)
def test_bytes_that_are_no_batch_are_malformed(payload):
    with pytest.raises(MalformedError):
        decode_batch(payload, Counter())


def test_frames_that_are_no_message_are_counted_and_change_nothing():
    wired = Wired()
    wired.publish(stored([1], PROMPT[:4]))
    for junk in ([], [b"x"], [b"", b"short", b""], [b"", b"\xff" * 8, b""]):
        wired.feed(junk)
    wired.core.on_polled_events(b"[]", wired.now)
    assert wired.core.counts["malformed_engine_messages"] == 4
    assert wired.cached(PROMPT) == 4 and wired.is_complete
