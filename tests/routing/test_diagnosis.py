import pytest

from kvroute_router.admin.reservations import Reservations
from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.health.diagnosis import diagnose
from support.pool import Pool, Sidecar, tokens


def reason(pool, verdict="unknown", is_bus_connected=True):
    return diagnose(pool.core, verdict, is_bus_connected, pool.now).reason


def traffic(pool, seeds, engine_tokens=lambda ours: ours, usage=None):
    for seed in seeds:
        ours = tokens(100, seed)
        routed = pool.submit(ours)
        if theirs := engine_tokens(ours):
            pool[routed.lease.worker.id].store(theirs)
        if usage:
            routed.usage(routed.lease, *usage)
        routed.end(Outcome.OK, pool.now)
        pool.advance(0.5)
    pool.advance(1.1)


def test_agreeing_traffic_is_healthy():
    pool = Pool(2)
    traffic(pool, range(10), usage=(100, 0, 5))
    assert reason(pool) == "Exact"
    assert set(pool.core.self_check.agreement().values()) == {1.0}
    assert pool.metric("self_checks_total", check="cached_tokens", result="agree") == 10


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        ("tokenizer", "TokenizerMismatch"),
        ("template", "TemplateMismatch"),
        ("unknown", "TokensDiffer"),
    ],
)
def test_wrong_tokens_show_even_when_no_reply_has_usage(verdict, expected):
    pool = Pool(2)
    traffic(pool, range(5), engine_tokens=lambda ours: [1, *ours])
    assert reason(pool, verdict) == expected
    traffic(pool, range(5, 30))
    assert reason(pool, verdict) == "Exact"


def test_events_that_a_lagging_router_has_yet_to_read_are_not_taken_for_wrong_tokens():
    pool = Pool(1)
    for seed in range(10):
        pool.run(tokens(100, seed))
        # Stale events and heartbeats go on arriving.
        pool["w0"].store(tokens(100, f"earlier {seed}"))
        pool.advance(0.5)
        pool.fleet.on_lag(0.3, pool.now)
    pool.advance(2)
    assert reason(pool) == "Exact"
    assert not pool.core.in_flight.awaited


def test_a_wrong_prompt_length_shows():
    pool = Pool(2)
    traffic(pool, range(5), usage=(101, 0, 5))
    assert reason(pool) == "TokensDiffer"


def test_hits_that_never_come_show():
    pool = Pool(1)
    traffic(pool, [0] * 10, usage=(100, 0, 5))
    assert reason(pool) == "HitsMispredicted"


def test_events_that_stop_show_and_history_takes_over():
    pool = Pool(1)
    traffic(pool, range(8), engine_tokens=lambda ours: None)
    assert reason(pool) == "EventsStopped"
    assert pool.candidates(tokens(100, 7), "reusable_tokens") == {"w0": 96}
    traffic(pool, [9])
    assert reason(pool) == "Exact"


def test_each_kind_of_guess_has_its_reason():
    pool = Pool(1)
    pool["w0"].complete = False
    pool.advance(1.1)
    assert reason(pool) == "IndexIncomplete"
    pool.add("w1", has_events=False)
    assert reason(pool) == "EventsOff"
    pool["w0"].muted = True
    pool.advance(4)
    assert reason(pool) == "SidecarSilent"
    assert reason(pool, is_bus_connected=False) == "BusDown"
    for _ in range(4):
        pool.run([], fallback_reason="template")
    assert reason(pool) == "TokenizationFailing"


def test_two_sidecars_with_one_name_show_and_a_worker_that_merely_moves_does_not(caplog):
    caplog.set_level("INFO")
    pool = Pool(1)
    pool.add("w0", url="http://moved:8000")
    assert reason(pool) == "Exact"
    pool.sidecars["twin"] = Sidecar(pool, "w0", url="http://twin:8000")
    pool.advance(20)
    assert reason(pool) == "DuplicateWorkerId"
    assert caplog.text.count("joins at") <= 3
    del pool.sidecars["twin"]
    pool.advance(4)
    assert reason(pool) == "Exact"


def test_a_reservation_lasts_while_it_is_renewed_and_no_longer():
    pool = Pool(1)
    reservations = Reservations(10)
    kept, abandoned = (reservations.add(pool.submit(tokens(64)), 0) for _ in range(2))
    assert reservations.renew(kept, 8)
    reservations.expire(11)
    assert not reservations.take(abandoned)
    assert pool.core.in_flight.open_leases == 1
    reservations.take(kept).end(Outcome.OK, 12)
    assert pool.core.in_flight.open_leases == 0


@pytest.mark.parametrize("cause", ["invalid_request", "template"])
def test_a_request_that_the_engine_refuses_too_says_nothing_of_the_tokenizer(cause):
    pool = Pool(1)
    for _ in range(10):
        pool.submit([], fallback_reason=cause).end(Outcome.CLIENT_ERROR, pool.now)
    assert reason(pool) == "Exact"
    for _ in range(10):
        pool.submit([], fallback_reason=cause).end(Outcome.OK, pool.now)
    assert reason(pool) == "TokenizationFailing"


def test_two_engines_in_one_pool_are_named():
    pool = Pool(1)
    pool.add("other", engine="sglang")
    assert reason(pool) == "MixedEngines"
