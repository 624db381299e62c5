"""What holds for any mix of commands at any times."""

import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvroute_common.wire import Tier
from kvroute_mocker.core import Handoff, Request, Timing
from kvroute_mocker.core.host import CopyingHostCache, MovingHostCache
from support.scheduling import BLOCK, Recorder

CAPACITY = 14

submits = st.tuples(
    st.just("submit"),
    st.integers(1, 24),
    st.integers(1, 28),
    st.integers(0, 5),
    st.sampled_from([Handoff.NONE, Handoff.NONE, Handoff.SEND, Handoff.RECEIVE]),
)
commands = st.one_of(
    submits, submits, submits, st.tuples(st.sampled_from(["cancel", "reset"]), st.integers(0, 30))
)
scripts = st.lists(st.tuples(st.sampled_from([0, 0.003, 0.02, 0.11]), commands), min_size=8)


def branching_chain(name):
    """Chains share their first blocks with their neighbours, as prompts do."""
    return [
        number * 100 + (0 if number < 1 else name // 3 if number < 3 else name)
        for number in range(CAPACITY)
    ]


def play(rig, script, check=lambda rig: None):
    engine, requests, cancelled = rig.engine, [], set()
    for gap, (kind, *arguments) in script:
        due = rig.now + gap
        while engine.wake_at < due:
            rig.step()
            check(rig)
        rig.now = due
        if kind == "submit":
            prompt, output, name, handoff = arguments
            rank = len(requests) % len(engine.ranks)
            requests.append(Request(prompt, output, branching_chain(name), rank, handoff))
            rig.submit(requests[-1])
        elif kind == "reset":
            engine.reset_cache(rig.now)
        elif requests:
            cancelled.add(victim := requests[arguments[0] % len(requests)])
            engine.cancel(victim, rig.now)
        check(rig)
    while engine.wake_at != math.inf:
        rig.step()
        check(rig)
    return requests, cancelled


def check_blocks_add_up(rig):
    for scheduler in rig.engine.ranks:
        cache, requests = scheduler.cache, scheduler.requests
        users = Counter(block for request in requests for block in request.blocks)
        in_use = len(users) + sum(request.unhashed_blocks for request in requests)
        assert cache.empty_blocks >= 0
        assert cache.empty_blocks + len(cache.idle) + in_use == CAPACITY
        assert all(block.users == count for block, count in users.items())
        assert {b for copies in cache.copies.values() for b in copies} == {*cache.idle, *users}
        assert all(r.allocated_blocks * BLOCK >= r.length - 1 for r in scheduler.running)


@settings(max_examples=150)
@given(scripts, st.booleans(), st.integers(1, 2), st.sampled_from([0, 3, 9, 30]), st.booleans())
def test_blocks_add_up_requests_end_and_events_replay_to_the_cache(
    script, merge_copies, dp_size, host_blocks, moves
):
    rig = Recorder(
        CAPACITY,
        merge_copies=merge_copies,
        dp_size=dp_size,
        host_cache_tokens=host_blocks * BLOCK,
        host_cache=MovingHostCache if moves and merge_copies else CopyingHostCache,
        timing=Timing(reload_token_ms=2),
        max_prefill_tokens=10,
        max_num_seqs=4,
        hold_seconds=0.2,
    )
    requests, cancelled = play(rig, script, check_blocks_add_up)
    for request in set(requests) - cancelled:
        assert {1, request.output_tokens} <= rig.output_times(request).keys()
    for rank, scheduler in enumerate(rig.engine.ranks):
        held = {block_hash: len(copies) for block_hash, copies in scheduler.cache.copies.items()}
        assert rig.announced_copies(rank) == held
        assert not merge_copies or set(held.values()) <= {1}
        assert rig.announced_copies(rank, Tier.HOST) == dict.fromkeys(
            scheduler.cache.host.blocks, 1
        )
        assert len(scheduler.cache.host.blocks) <= host_blocks
        load = rig.engine.loads[rank]
        assert load.used_blocks == load.active_prefill_tokens == load.active_decode_blocks == 0


@settings(max_examples=100)
@given(scripts)
def test_skipping_quiet_passes_changes_no_request(script):
    skipping = Recorder(CAPACITY, hold_seconds=0.2)
    stepping = Recorder(CAPACITY, hold_seconds=0.2, max_step_seconds=0)
    for fast, slow in zip(play(skipping, script)[0], play(stepping, script)[0], strict=True):
        assert skipping.output_times(fast) == pytest.approx(stepping.output_times(slow))
        assert fast.cached_tokens == slow.cached_tokens
    assert all(metrics.passes == 1 for metrics in stepping.values("pass"))
