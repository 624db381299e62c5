"""Images in events, and events that cannot be read."""

import json

import msgspec
import pytest

from kvroute_common import wire
from kvroute_common.hashing import media_token
from support.engine_model import frames
from support.wired import Wired, removed, stored

TEXT = list(range(100, 112))
OTHER = list(range(200, 212))
PAD = 9


@pytest.mark.parametrize("start", [0, 3, 4, 5])
@pytest.mark.parametrize(("adapter", "salt"), [(None, None), ("sql", "a")])
def test_a_match_on_vllm_goes_past_the_same_image_only(start, adapter, salt):
    tokens = [*TEXT[:start], *[PAD] * 6, *OTHER][:16]
    name = f"{adapter}:cat" if adapter else "cat"
    keys = [
        [adapter] * bool(adapter)
        + [[name, start - at]] * (at - 6 < start < at + 4)
        + [salt] * bool(salt and not at)
        for at in range(0, 16, 4)
    ]
    wired = Wired(adapters=("sql",))
    wired.publish(stored([1, 2], tokens[:8], extra_keys=keys[:2], lora_name=adapter))
    wired.publish(stored([3, 4], tokens[8:], 2, extra_keys=keys[2:], lora_name=adapter))

    def cached(first_token):
        prompt = [*tokens[:start], first_token, *tokens[start + 1 :]]
        return wired.cached(prompt, model=adapter or "m", cache_salt=salt)

    assert cached(media_token("cat")) == 16
    assert cached(media_token("dog")) == cached(PAD) == start // 4 * 4
    assert wired.heartbeat.hash_scheme == wire.MEDIA_HASHES


def test_two_images_in_one_block_both_count():
    wired = Wired()
    wired.publish(stored([1], [PAD] * 4, extra_keys=[[["cat", 0], ["dog", 2]]]))
    cat, dog = media_token("cat"), media_token("dog")
    assert (wired.cached([cat, PAD, dog, PAD]), wired.cached([cat, PAD, cat, PAD])) == (4, 0)


@pytest.mark.parametrize("pad", [2564972745855889827, -1])
@pytest.mark.parametrize("as_pairs", [False, True])
def test_an_image_on_sglang_ends_its_own_match_and_no_other(pad, as_pairs):
    wired, tokens = Wired(engine="sglang"), [*TEXT[:5], pad, pad, *TEXT[7:]]
    wired.publish(stored([1, 2, 3], OTHER))
    wired.publish(stored([4, 5, 6], [[t, pad] for t in tokens] if as_pairs else tokens))
    assert (wired.cached(OTHER), wired.cached(TEXT), wired.blocks()) == (12, 4, 6)
    assert wired.is_complete and wired.heartbeat.hash_scheme == wire.TEXT_HASHES


ODD_STORES = [
    stored([7], TEXT[:4], block_size="4"),
    stored([7], TEXT[:4], parent=1.5),
    stored([[7]], TEXT[:4]),
    stored([7], TEXT[:4], extra_keys={"a": 1}),
    stored([7], TEXT[:4], medium=["GPU"]),
    stored([7], [[], [], [], []]),
    {"type": "BlockStored"},
    {"type": 5},
    [],
    None,
    msgspec.Raw(b"\x91\xa2\xff\xfe"),
]


@pytest.mark.parametrize("odd", ODD_STORES, ids=repr)
def test_an_unreadable_event_costs_nothing_else_in_its_batch(odd):
    wired = Wired()
    wired.publish(stored([1, 2], OTHER[:8]))
    wired.publish(removed([2]), odd, stored([4], TEXT[4:8]), wait=2)
    assert [wired.cached(each) for each in (OTHER, TEXT, TEXT[4:])] == [4, 0, 4]
    assert wired.core.counts["unreadable_events"] == 1
    assert wired.is_complete and not wired.heartbeat.problem


@pytest.mark.parametrize(
    "odd", [removed([3, None]), removed([3], medium={}), removed([3], group_idx="0")], ids=repr
)
def test_what_an_unreadable_removal_names_still_goes(odd):
    wired = Wired()
    wired.publish(stored([1, 2, 3], TEXT))
    wired.publish(odd)
    assert wired.cached(TEXT) == 8


def test_frequent_unreadable_events_are_named_until_they_stop():
    wired = Wired()
    for _ in range(3):
        wired.publish(None, wait=1)
    assert "cannot be read" in wired.heartbeat.problem
    for _ in range(60):
        wired.publish(removed([1]))
    assert not wired.heartbeat.problem


def test_a_batch_that_is_not_one_is_a_gap():
    wired = Wired()
    wired.publish(stored([1], TEXT[:4]))
    wired.feed(frames(1, b"\x01"))
    assert (wired.blocks(), wired.is_complete) == (0, False)


def test_tensorrt_llms_image_digests_and_odd_events_cost_only_their_own_blocks():
    def store(first, ids):
        blocks = [
            {"block_hash": first + at, "tokens": [{"token_id": t} for t in ids[at : at + 4]]}
            for at in range(0, len(ids), 4)
        ]
        return {"type": "stored", "blocks": blocks}

    events = [
        store(100, OTHER),
        store(200, [*TEXT[:5], "ab" * 32, *TEXT[6:]]),
        store(300, [None] * 4),
        {"type": "removed", "block_hashes": [108, None]},
    ]
    wired = Wired(engine="trtllm", events=None)
    body = [{"event_id": number, "data": data} for number, data in enumerate(events)]
    wired.core.on_polled_events(json.dumps(body).encode(), wired.now)
    wired.advance(1)
    assert (wired.cached(OTHER), wired.cached(TEXT), wired.is_complete) == (8, 4, True)
