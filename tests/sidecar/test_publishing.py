"""When deltas, loads, heartbeats, snapshots and goodbyes go out."""

import pytest

from kvroute_common import wire
from kvroute_common.wire import Delta, Heartbeat, Load, SnapshotPage, SnapshotRequest, Tier
from kvroute_sidecar import snapshots
from kvroute_sidecar.batcher import ENVELOPE_BYTES, MAX_BLOCKS
from kvroute_sidecar.debouncer import MAX_WAIT_SECONDS, SETTLE_SECONDS, Debouncer
from kvroute_sidecar.engines.base import Description, RankReading, Reading
from support.wired import WINDOW_SECONDS, Wired, removed, stored


def block(number, **fields):
    return stored([number], [number] * 4, **fields)


def shapes(wired):
    return [(d.seq, len(d.removed) // 8, len(d.stored) // 8) for d in wired.of_type(Delta)]


@pytest.mark.parametrize("window", [WINDOW_SECONDS, 0.2])
def test_the_first_event_goes_at_once_and_later_ones_merge_for_a_window(window):
    wired = Wired(batch_window_seconds=window)
    # Learning the block size brings a heartbeat forward, which would flush.
    report(wired)
    wired.publish(block(1), wait=0)
    assert shapes(wired) == [(1, 0, 1)]
    for event in (block(2), removed([1]), block(3)):
        wired.publish(event, wait=window / 4)
    assert len(shapes(wired)) == 1
    wired.advance(window / 2)
    assert shapes(wired) == [(1, 0, 1), (2, 1, 2)]


def test_changes_that_cancel_out_send_nothing_and_use_no_sequence_number():
    wired = Wired()
    wired.publish(block(1))
    wired.publish(block(2), removed([2]), removed([1]), block(1))
    wired.publish(block(3))
    assert shapes(wired) == [(1, 0, 1), (2, 0, 1)]


def test_a_change_of_tier_or_a_full_message_does_not_wait_for_the_window():
    wired = Wired()
    wired.publish(block(1), wait=0)
    wired.publish(block(2), block(3, medium="CPU"), wait=0)
    assert [delta.tier for delta in wired.of_type(Delta)] == [Tier.DEVICE] * 2 + [Tier.HOST]
    count = MAX_BLOCKS + 5
    wired.publish(stored(list(range(10, 10 + count)), range(4 * count)), wait=0)
    assert shapes(wired)[3:] == [(4, 0, MAX_BLOCKS), (5, 0, 5)]


def test_a_heartbeat_flushes_first_so_its_digest_describes_what_was_sent():
    wired = Wired()
    wired.publish(block(1), wait=0.5)
    wired.publish(block(2), wait=0)
    wired.core.on_roll_call(wired.now)
    wired.publish(block(3), wait=0)
    delta, heartbeat = wired.sent[-2:]
    assert (delta.seq, heartbeat.ranks[0].seq, heartbeat.ranks[0].digests[0].blocks) == (3, 3, 3)


def test_a_storm_of_roll_calls_brings_a_few_heartbeats():
    wired = Wired()
    for _ in range(1000):
        wired.core.on_roll_call(wired.now)
        wired.advance(0.001)
    assert 9 <= len(wired.of_type(Heartbeat)) <= 11


def test_the_latest_load_wins_and_an_unchanged_one_is_dropped():
    debouncer = Debouncer()
    debouncer.update(Load(running_requests=1), 0)
    debouncer.update(Load(running_requests=2), 0.0005)
    assert debouncer.poll(SETTLE_SECONDS) is None
    assert debouncer.poll(0.0005 + SETTLE_SECONDS) == Load(running_requests=2)
    for running in (2, 3, 2):
        debouncer.update(Load(running_requests=running), 1)
    assert debouncer.poll(9) is None
    with pytest.raises(ValueError, match="at least one metric"):
        debouncer.update(Load(), 9)


def test_constant_change_cannot_starve_the_load():
    debouncer, sent = Debouncer(), 0
    for step in range(2000):
        debouncer.update(Load(running_requests=step), step * 0.0005)
        sent += debouncer.poll(step * 0.0005) is not None
    assert sent >= 0.9 / MAX_WAIT_SECONDS


def report(wired, *loads):
    ranks = {number: RankReading(load, 400) for number, load in enumerate(loads)}
    wired.core.on_reading(Reading(ranks, block_size=4), wired.now)
    wired.advance(0.25)


def test_load_is_sent_in_blocks_and_becomes_unknown_when_readings_stop():
    wired = Wired()
    report(wired, Load(running_requests=2, kv_usage=0.25))
    expected = Load(running_requests=2, kv_usage=0.25, used_blocks=25, active_decode_blocks=25)
    assert [message.load for message in wired.of_type(wire.LoadReport)] == [expected]
    wired.advance(7)
    assert wired.heartbeat.ranks[0].load == Load()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dp_size": 1}, "--dp-size is 1, but the engine has 2 ranks"),
        ({"replay": "tcp://127.0.0.1:5558"}, "must be 2 apart"),
        ({}, ""),
    ],
)
def test_ranks_are_learned_from_the_engine_and_a_misfit_is_named(settings, cause):
    wired = Wired(**settings)
    wired.core.on_description(Description(models=("m",), dp_size=2))
    wired.advance(1)
    assert len(wired.heartbeat.ranks) == settings.get("dp_size", 2)
    assert cause in wired.heartbeat.problem and bool(cause) == bool(wired.heartbeat.problem)


def test_missing_load_is_a_problem_only_when_a_healthy_engine_keeps_answering_without_it():
    wired = Wired()
    for number in range(3):
        wired.publish(block(number))
    report(wired, Load(running_requests=0))
    wired.advance(30)
    report(wired)
    wired.advance(5)
    assert not wired.heartbeat.problem
    wired.advance(12)
    assert "--disable-log-stats" in wired.heartbeat.problem
    wired.core.on_health(False, wired.now)
    wired.advance(1)
    assert not wired.heartbeat.problem


def test_an_engine_that_comes_back_with_fewer_ranks_loses_the_others():
    wired, idle = Wired(), Load(running_requests=0)
    report(wired, idle, idle)
    wired.publish(block(1), rank=1, wait=1)
    report(wired, idle)
    assert len(wired.core.ranks) == 1
    wired.muted = True
    wired.advance(1)
    report(wired, idle, idle)
    wired.muted = False
    wired.advance(1)
    assert wired.blocks(rank=1) == 0


def ask(wired, *request):
    payload = wired.core.answer_snapshot(wire.encode(SnapshotRequest(*request)), wired.now)
    assert len(payload) <= wired.core.max_payload
    return wire.decode_snapshot_reply(payload)


def test_a_snapshot_is_paged_from_one_frozen_copy_that_routers_share():
    wired = Wired()
    wired.core.max_payload = ENVELOPE_BYTES + 8 * 10
    wired.publish(stored(list(range(25)), range(100)), block(99, medium="CPU"))
    first = ask(wired, 0)
    assert ask(wired, 0) == first
    wired.publish(removed(list(range(25))))
    pages = [first, *(ask(wired, 0, first.snapshot_id, page) for page in (1, 2, 3))]
    assert [(page.tier, len(page.blocks) // 8) for page in pages] == [
        *[(Tier.DEVICE, size) for size in (10, 10, 5)],
        (Tier.HOST, 1),
    ]
    assert {(page.seq, page.page_count) for page in pages} == {(first.seq, 4)}
    assert ask(wired, 0, first.snapshot_id, 4).reason == "expired"
    wired.advance(snapshots.UNUSED_SECONDS + 1)
    assert ask(wired, 0, first.snapshot_id, 1).reason == "expired"


def test_many_routers_at_once_cannot_keep_a_sidecar_freezing(monkeypatch):
    monkeypatch.setattr(snapshots, "FROZEN_BLOCKS_PER_SECOND", 1000)
    wired = Wired()
    wired.publish(stored(list(range(1000, 1200)), range(800)), wait=2)
    served = 0
    for number in range(100):
        wired.publish(block(number), wait=0.01)
        served += isinstance(ask(wired, 0), SnapshotPage)
    assert 5 <= served <= 12


def test_bad_snapshot_requests_are_refused():
    wired = Wired()
    assert ask(wired, 7).reason == "unknown rank"
    for junk in (b"", b"\xc1", wire.encode({"rank": -1})):
        assert "malformed" in wire.decode_snapshot_reply(wired.core.answer_snapshot(junk, 0)).reason
    assert wired.core.counts["malformed_bus_messages"] == 3


IDLE, BUSY = Load(running_requests=0, waiting_requests=0), Load(running_requests=1)


def seconds_to_drain(wired, loads_at):
    started = wired.now
    wired.core.start_drain(30, started)
    while not wired.core.has_left:
        report(wired, *loads_at(wired.now - started))
        assert wired.core.has_left or wired.heartbeat.state == "draining"
    assert isinstance(wired.sent[-1], wire.Goodbye)
    assert not wired.fleet.workers
    return wired.now - started


@pytest.mark.parametrize(
    ("loads_at", "least", "most"),
    [
        (lambda t: [IDLE], 2, 3),
        (lambda t: [IDLE, BUSY if t < 10 else IDLE], 10, 11),
        (lambda t: [Load(running_requests=0, waiting_requests=int(t < 10))], 10, 11),
        (lambda t: [IDLE if t == 5 or t >= 10 else BUSY], 10, 11),
        (lambda t: [BUSY], 30, 31),
        (lambda t: [Load()], 30, 31),
    ],
    ids=["idle", "one busy rank", "queued", "a lull", "never idle", "unknown load"],
)
def test_a_drain_waits_for_routers_to_hear_and_for_requests_to_end(loads_at, least, most):
    assert least <= seconds_to_drain(Wired(), loads_at) <= most


def test_a_dead_engine_is_not_waited_for():
    wired = Wired()
    wired.core.on_health(False, wired.now)
    assert seconds_to_drain(wired, lambda t: []) <= 3


def test_a_prefill_worker_waits_until_its_blocks_are_fetched():
    def loads_at(seconds):
        return [Load(running_requests=0, kv_usage=0.5 * (seconds < 10))]

    assert 10 <= seconds_to_drain(Wired(role="prefill"), loads_at) <= 11


def test_without_the_bus_a_drain_gives_routers_time_to_probe():
    wired = Wired()

    def loads_at(seconds):
        wired.core.drain.on_bus_down()
        return [IDLE]

    assert 6 <= seconds_to_drain(wired, loads_at) <= 7
