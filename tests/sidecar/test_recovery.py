"""Gaps, restarts and late starts between an engine and its sidecar."""

import random

import pytest

from kvroute_common.wire import Load
from kvroute_sidecar import checkpoint, mirror, sequencer
from kvroute_sidecar.engines.base import RankReading, Reading
from support.engine_model import RankModel, frames
from support.wired import Wired, removed, stored

HOT = list(range(1000, 1016))


def new_engine(seed=0, **settings):
    return RankModel(random.Random(seed), **({"capacity": 10_000} | settings))


def prompt(number):
    return [number] * 8


def warmed(**settings):
    wired = Wired(new_engine(**settings))
    wired.feed(wired.engine.run(HOT))
    assert wired.cached(HOT) == 16
    return wired


def reading(computed=0, requests=0, started_at=None):
    return Reading({0: RankReading(Load(running_requests=0), 0, computed, requests)}, 4, started_at)


def test_a_gap_is_filled_from_replay_at_once():
    wired = warmed()
    wired.engine.run(prompt(1))
    wired.feed(wired.engine.run(prompt(2)), wait=0.05)
    wired.assert_exact()
    assert wired.core.counts["gaps"] == 1


def test_a_lost_last_event_is_found_by_polling():
    wired = warmed()
    wired.engine.clear()
    wired.advance(1.1)
    assert wired.cached(HOT) == 0


def test_a_lost_last_delta_is_found_by_the_heartbeat():
    wired = warmed()
    wired.muted = True
    wired.feed(wired.engine.clear())
    wired.muted = False
    assert wired.cached(HOT) == 16
    wired.advance(1)
    assert wired.cached(HOT) == 0


def test_a_busy_engine_is_not_asked_for_replays():
    wired = warmed()
    wired.replay_starts.clear()
    for number in range(30):
        wired.feed(wired.engine.run(prompt(number)))
    assert not wired.replay_starts


def test_a_batch_that_arrives_live_after_its_replay_is_not_applied_twice():
    wired = warmed()
    late = wired.engine.run(prompt(1))
    wired.advance(1.1)
    wired.feed(late)
    wired.feed(wired.engine.evict(100))
    wired.assert_exact()
    assert wired.core.counts["engine_restarts"] == 0


def test_a_reply_that_loses_its_middle_is_asked_for_again():
    wired = warmed()
    for number in range(9):
        wired.engine.run(prompt(number))
    whole = wired.engine.replay
    wired.engine.replay = lambda start: whole(start)[:3] + whole(start)[3:][-2:]
    wired.advance(1.1)
    wired.assert_exact()


@pytest.mark.parametrize("batches_unseen", [0, 1, 2, 3, 9])
@pytest.mark.parametrize("sign", ["none", "connection", "start time"])
def test_a_restart_is_noticed_even_if_the_new_sequence_has_overtaken_the_old(batches_unseen, sign):
    wired = warmed()
    wired.feed(wired.engine.run(prompt(99)))
    wired.core.on_reading(reading(started_at=1.0), wired.now)
    wired.engine = new_engine(seed=1)
    for number in range(batches_unseen):
        wired.engine.run(prompt(number))
    if sign == "none":
        wired.advance(1.2)
    elif sign == "connection":
        wired.core.on_interruption(0, wired.now)
    else:
        wired.core.on_reading(reading(started_at=2.0), wired.now)
    wired.feed(wired.engine.run(prompt(50)))
    assert (wired.cached(HOT), wired.cached(prompt(50))) == (0, 8)
    wired.assert_exact()


def test_without_replay_a_new_start_time_empties_an_idle_engine():
    wired = Wired()
    wired.core.on_reading(reading(started_at=1.0), wired.now)
    wired.publish(stored([1], HOT[:4]))
    wired.core.on_interruption(0, wired.now)
    wired.core.on_reading(reading(started_at=2.0), wired.now)
    wired.advance(1)
    assert wired.blocks() == 0 and wired.is_complete


@pytest.mark.parametrize("old_prompt", [HOT, []])
def test_without_replay_a_new_start_time_keeps_what_the_new_process_has_sent(old_prompt):
    wired, engine = Wired(), new_engine(seed=1)
    wired.core.on_reading(reading(started_at=1.0), wired.now)
    wired.feed(new_engine().run(old_prompt))
    wired.feed(engine.run(prompt(1)))
    wired.core.on_reading(reading(started_at=2.0), wired.now)
    wired.advance(1)
    wired.assert_exact(engine)


def test_after_an_unfillable_gap_nothing_is_claimed_until_a_child_proves_its_ancestors():
    wired = warmed(buffer_steps=2)
    wired.feed(wired.engine.run(prompt(7)))
    for number in range(4):
        wired.engine.run(prompt(number))
    wired.advance(1.2)
    assert not wired.is_complete
    assert (wired.cached(HOT), wired.cached(prompt(7)), wired.cached(prompt(3))) == (0, 0, 8)
    wired.feed(wired.engine.run(HOT + prompt(5)))
    assert (wired.cached(HOT + prompt(5)), wired.cached(prompt(7))) == (24, 0)
    wired.feed(wired.engine.clear())
    wired.assert_exact()


def test_an_undecodable_batch_is_a_gap():
    wired = Wired()
    wired.publish(stored([1], HOT[:4]))
    wired.feed(frames(1, b"\xc1"), wait=1)
    assert wired.blocks() == 0 and not wired.is_complete
    assert "cannot be decoded" in wired.heartbeat.problem
    wired.publish(stored([2], HOT[4:8], parent=1), skip=1, wait=1)
    assert wired.cached(HOT) == 8 and not wired.heartbeat.problem


@pytest.mark.parametrize("seq", [0, 1, 2**40])
def test_a_stray_message_does_no_lasting_harm(seq):
    wired = warmed()
    wired.feed(frames(seq, b"not from this engine"))
    wired.advance(1.2)
    wired.feed(wired.engine.run(prompt(1)))
    wired.assert_exact()


def test_routing_goes_on_while_replay_is_dead_and_is_exact_again_when_it_answers():
    wired = warmed()
    engine, wired.engine = wired.engine, None
    engine.run(prompt(1))
    wired.feed(engine.run(prompt(2)), wait=3)
    assert not wired.is_complete
    wired.feed(engine.run(prompt(3)), wait=12)
    assert [wired.cached(prompt(number)) for number in (1, 2, 3)] == [0, 8, 8]
    assert "replay socket tcp://127.0.0.1:5657 does not answer" in wired.heartbeat.problem
    wired.engine = engine
    wired.advance(3)
    wired.assert_exact()
    assert "replay" not in wired.heartbeat.problem


def test_batches_that_wait_for_replay_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(sequencer, "MAX_HELD_BATCHES", 5)
    wired = warmed()
    engine, wired.engine = wired.engine, None
    engine.run(prompt(99))
    for number in range(20):
        wired.feed(engine.run(prompt(number)), wait=0)
    wired.advance(3)
    assert wired.blocks() == 5 * 2


@pytest.mark.parametrize(("buffer_steps", "complete"), [(100, True), (2, False)])
def test_a_late_sidecar_is_complete_only_if_replay_reaches_the_beginning(buffer_steps, complete):
    engine = new_engine(buffer_steps=buffer_steps)
    for number in range(5):
        engine.run(prompt(number))
    wired = Wired(engine)
    wired.advance(1)
    assert wired.is_complete == complete
    assert (wired.cached(prompt(0)), wired.cached(prompt(4))) == (8 * complete, 8)


def test_without_replay_an_idle_engines_counters_show_that_the_sidecar_came_late():
    wired = Wired()
    wired.core.on_reading(reading(computed=500, requests=3), wired.now)
    wired.advance(3.5)
    assert not wired.is_complete


def test_a_checkpoint_carries_the_hot_prefix_past_the_replay_buffer():
    wired = warmed(buffer_steps=4)
    for number in range(10):
        wired.feed(wired.engine.run(prompt(number)))
    saved = wired.core.checkpoint()
    wired.engine.run(HOT + prompt(1))
    wired.new_sidecar(saved)
    wired.advance(0.2)
    wired.assert_exact()
    assert wired.cached(HOT + prompt(1)) == 24


def test_a_checkpoint_of_an_earlier_engine_process_is_never_announced():
    wired = warmed()
    saved, wired.engine = wired.core.checkpoint(), new_engine(seed=1)
    wired.engine.run(prompt(1))
    wired.new_sidecar(saved)
    assert wired.cached(HOT) == 0
    wired.advance(0.2)
    wired.assert_exact()


@pytest.mark.parametrize("missed", [0, 1])
def test_without_replay_a_checkpoint_is_believed_only_if_no_batch_was_missed(missed):
    wired = Wired()
    wired.publish(stored([1], HOT[:4]), stored([9], prompt(9)[:4]))
    wired.new_sidecar(wired.core.checkpoint())
    assert wired.blocks() == 0 and not wired.is_complete
    wired.publish(stored([2], HOT[4:8], parent=1), skip=missed)
    assert (wired.cached(HOT), wired.cached(prompt(9))) == (8, 0 if missed else 4)
    assert wired.is_complete == (not missed)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "not a checkpoint"),
        (lambda data: b"{}" * 100, "not a checkpoint"),
        (lambda data: data[:-3], "torn"),
        (lambda data: data[:-1] + b"?", "torn"),
        (
            lambda data: data.replace(checkpoint.MAGIC + b"\x01", checkpoint.MAGIC + b"\x02"),
            "format",
        ),
        (lambda data: Wired(engine="sglang").core.checkpoint(), "another worker"),
    ],
)
def test_a_torn_or_foreign_checkpoint_is_refused(spoil, cause):
    wired = warmed()
    with pytest.raises(checkpoint.UnusableCheckpointError, match=cause):
        wired.new_sidecar(spoil(wired.core.checkpoint()))


def test_churn_with_parents_evicted_first_leaves_nothing_behind():
    wired = Wired()
    for first in range(0, 50_000, 500):
        hashes = list(range(first, first + 500))
        wired.publish(stored(hashes, range(first, first + 2000)), wait=0.02)
        wired.publish(removed(hashes), wait=0.02)
    assert wired.blocks() == 0
    assert len(wired.core.checkpoint()) < 500
    known = sum(wired.core.ranks[0].cache.mirror.find(each) is not None for each in range(50_000))
    assert known < 3 * mirror.RETIRED_PER_GENERATION


@pytest.mark.parametrize(("tokens_a_request", "silent"), [(100, True), (3, False)])
def test_prompts_with_no_events_are_a_problem_unless_too_short_for_a_block(
    tokens_a_request, silent
):
    wired = Wired()
    wired.publish(stored([1], HOT[:4]))
    for requests in range(12):
        wired.core.on_reading(reading(requests * tokens_a_request, requests), wired.now)
        wired.advance(1)
    assert ("--kv-events-config" in wired.heartbeat.problem) == silent
    assert wired.heartbeat.has_events == wired.is_complete == (not silent)


@pytest.mark.parametrize("lag_seconds", [0.3, 5])
def test_counters_that_trail_their_events_are_no_problem(lag_seconds):
    wired = Wired()
    wired.publish(stored([1], HOT[:4]), wait=0)
    wired.core.on_reading(reading(), wired.now)
    wired.advance(lag_seconds)
    for _ in range(15):
        wired.core.on_reading(reading(computed=2000, requests=1), wired.now)
        wired.advance(1)
    assert wired.heartbeat.has_events and wired.is_complete and not wired.heartbeat.problem


def test_events_that_come_only_by_replay_are_a_problem():
    wired = Wired(new_engine())
    for number in range(5):
        wired.engine.run(prompt(number))
        wired.advance(1)
    assert "only by replay" in wired.heartbeat.problem
