"""The promise holds under seeded faults, and the simulation notices when recovery is broken."""

from collections import Counter

import pytest

from kvroute_router.routing.routed import RoutedRequest
from kvroute_router.workers.cache_copy import CacheCopy
from kvroute_sidecar import sequencer
from kvroute_sidecar.batcher import Batcher
from kvroute_sidecar.cache import RankCache
from simulation.world import World

SEEDS = range(200)


def test_every_index_is_right_five_seconds_after_the_last_fault():
    seen = Counter()
    for seed in SEEDS:
        try:
            seen += World(seed).simulate().seen
        except AssertionError as error:
            error.add_note(f"Reproduce with: PYTHONPATH=tests python -m simulation 1 {seed}")
            raise
    # The runs must reach the paths that they are meant to test, and mostly end exact.
    for path in ("gaps", "unfilled_gaps", "engine_restarts", "replay_timeouts", "incomplete"):
        assert seen[path] >= 20, path
    assert seen["complete"] > 5 * seen["incomplete"]
    assert seen["leases"] > 10 * len(SEEDS)


@pytest.mark.parametrize("seed", range(3))
def test_a_seed_reproduces_every_message(seed):
    first, second = World(seed).simulate(), World(seed).simulate()
    assert first.trace.digest() == second.trace.digest()
    assert first.seen == second.seen


def end_without_remembering(routed, *arguments, end=RoutedRequest.end):
    if routed.lease:
        routed.lease.is_ended = False
    end(routed, *arguments)


def doubt_but_keep_claiming(cache, cause):
    cache.complete = False


BREAKS = {
    "an idle engine is never polled": (sequencer, "POLL_SECONDS", 1e9),
    "every engine process looks the same": (sequencer, "xxh3_64_intdigest", lambda payload: 0),
    "blocks are kept after a gap": (RankCache, "doubt", doubt_but_keep_claiming),
    "an unfilled gap is not reported": (RankCache, "doubt", lambda cache, cause: cache._empty()),
    "a clear is not published": (Batcher, "clear", lambda batcher: None),
    "routers ignore heartbeats": (CacheCopy, "on_heartbeat", lambda copy, state: None),
    "a lease is freed twice": (RoutedRequest, "end", end_without_remembering),
}


@pytest.mark.parametrize("name", BREAKS)
def test_broken_recovery_is_noticed(name, monkeypatch):
    monkeypatch.setattr(*BREAKS[name])
    with pytest.raises(AssertionError, match=r"copy of|lease"):
        for seed in SEEDS:
            World(seed).simulate()
