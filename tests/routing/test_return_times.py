"""What is learned of return times, against traffic whose times are known."""

import numpy as np
import pytest

from kvroute_router.routing.state.return_times import ReturnTimes


def learned(pause_seconds, returning_share):
    """Fifty marks a second are left idle for five minutes."""
    rng, times = np.random.default_rng(0), ReturnTimes()
    left_at = rng.uniform(0, 300, 15_000)
    pauses = np.where(rng.random(15_000) < returning_share, pause_seconds(rng, 15_000), np.inf)
    back_at = left_at + pauses
    for now in range(2, 301, 2):
        times.on_request(100, pauses[(now - 2 < back_at) & (back_at <= now)].tolist())
        times.learn(now - left_at[(left_at <= now) & (now < back_at)], 2)
    return times


@pytest.mark.parametrize("share", [0.0, 0.3, 0.9])
@pytest.mark.parametrize("pause", [8.1, 10.0, 11.2])
def test_a_set_pause_gives_the_share_that_returns_before_it_and_none_after(pause, share):
    times = learned(lambda rng, count: pause, share)
    assert times.chance(np.array([2.0, 20.0])) == pytest.approx([share, 0], abs=0.06)
    assert times.active_marks == pytest.approx(50 * share * pause, rel=0.35)
    assert times.returning_share == pytest.approx(share, abs=0.06)
    assert (times.rate(np.array([2.0]))[0] > 0.02) == bool(share)


def test_random_pauses_give_their_rate_at_every_age():
    times = learned(lambda rng, count: rng.exponential(20, count), 1.0)
    assert times.rate(np.array([2.0, 10.0, 30.0])) == pytest.approx(1 / 20, rel=0.15)
    assert times.rate(np.array([np.inf])) == 0
