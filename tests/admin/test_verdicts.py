"""The dashboard's answers for states that are slow to bring about before a browser."""

from kvroute_common.status import PoolStatus, RoutingHealth
from kvroute_router.admin.verdicts import Seen, caching, overall, serving


def seen(states=("ready",), mean_queued=0.0, wake_seconds=0.0, lost=(), **status):
    status = PoolStatus(router="r", ready=True, **status)
    return Seen(status, "kv", states, lost, 0.0, mean_queued, wake_seconds)


def test_a_long_wait_is_a_problem_and_a_burst_is_not():
    busy = {"queued_requests": 30, "requests_per_second": 10.0}
    assert serving(seen(mean_queued=19, **busy)).level == "good"
    assert "Add workers" in serving(seen(mean_queued=21, **busy)).advice[0]
    assert serving(seen(mean_queued=21)).level == "good"


def test_only_a_pool_that_can_wake_and_has_lost_no_worker_is_asleep():
    assert serving(seen((), wake_seconds=600)).label == "Asleep"
    assert serving(seen((), wake_seconds=600, queued_requests=1)).label == "Waking"
    for broken in (
        seen((), wake_seconds=5),
        seen((), wake_seconds=600, lost=["w"]),
        seen(("unhealthy",), wake_seconds=600),
    ):
        assert serving(broken).level == caching(broken).level == "bad"


def test_a_cache_that_is_too_small_says_what_to_add():
    room = RoutingHealth(False, "Outgrown", "Grow from 4 to 6 workers.")
    tight, well = caching(seen(cache_room=room)), caching(seen(actual_hit_rate=0.9))
    assert overall({"a": well, "b": tight, "c": tight}, "Working for") == (
        "warn",
        "Conversations lack cache room: 2 of 3 models",
        ("b, c: Grow from 4 to 6 workers.",),
    )
    assert overall({"a": well, "b": well}, "Working for").label == "Working for all 2 models"
