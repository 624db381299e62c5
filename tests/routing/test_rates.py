"""A key's limits, over routers that hear of each other late or not at all."""

import math
import random

import pytest

from kvroute_router.base.errors import ApiError
from kvroute_router.requests.keys import Rates
from kvroute_router.requests.rates import RateLimits


def tell(routers, now):
    for router in routers:
        for payload in list(router.news(now)):
            for other in routers:
                other.on_news(payload, now)


def replicas(count, now=0.0):
    routers = [RateLimits(f"r{number}") for number in range(count)]
    tell(routers, now)
    return routers


def retry_after(router, rates, tokens, now):
    with pytest.raises(ApiError, match="a minute") as refusal:
        router.check(rates, tokens, now)
    return int(refusal.value.headers["retry-after"])


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("rates", [Rates("k", 100, None), Rates("k", None, 100_000)], ids=str)
@pytest.mark.parametrize("shape", ["bursts", "slow bursts", "steady", "one router"])
def test_every_minute_uses_about_the_limit(count, rates, shape):
    """Each request turns out to use 1,000 tokens, two seconds after it began."""
    rng, routers, waiting, running, admitted = random.Random(1), replicas(count), [], [], []
    for step in range(1, 2400):
        now = step * 0.05
        arrivals = rng.random() < 0.5 if shape == "steady" else 400 * (step % 400 == 1)
        targets = routers[:1] if shape == "one router" else routers
        asking, waiting = waiting + rng.choices(targets, k=arrivals), []
        for router in asking:
            try:
                deposit = router.admit(rates, 700, 300, now)
            except ApiError:
                continue
            if deposit is None:
                waiting.append(router)
            else:
                admitted.append(now)
                running.append((now + 2, router, deposit))
        while running and running[0][0] <= now:
            _, router, deposit = running.pop(0)
            router.settle(deposit, 700, 300, now)
        if shape != "slow bursts" or step % 10 == 0:
            tell(routers, now)
    assert max(sum(at <= other < at + 58 for other in admitted) for at in admitted) <= 110
    assert len(admitted) >= 190


def test_retry_after_is_when_there_is_room_again():
    (router,), rates = replicas(1), Rates("k", 2, 1000)
    router.admit(rates, 100, 0, 10.0)
    router.admit(rates, 800, 0, 30.0)
    assert retry_after(router, rates, 100, 40.0) == 30
    assert retry_after(router, rates, 500, 40.0) == 50
    assert router.admit(rates, 100, 0, 70.0)


def test_a_prompt_over_the_whole_limit_gets_a_minute_of_its_own():
    (router,), rates = replicas(1), Rates("k", None, 1000)
    assert router.admit(rates, 5000, 1, 0.0)
    assert retry_after(router, rates, 1, 1.0) == 59


def test_what_a_request_did_not_use_is_given_back_and_what_it_overran_is_charged():
    routers, rates = replicas(2), Rates("k", None, 1000)
    routers[0].settle(routers[0].admit(rates, 900, math.inf, 0.0), 0, 0, 1.0)
    tell(routers, 1.0)
    routers[1].settle(routers[1].admit(rates, 900, 1, 1.0), 900, 2000, 100.0)
    tell(routers, 100.0)
    assert retry_after(routers[0], rates, 1, 100.0) == 60


def test_a_new_router_learns_the_last_minute_and_junk_changes_nothing():
    (old,), rates = replicas(1), Rates("k", 1, None)
    old.admit(rates, 0, 0, 0.0)
    tell([old], 0.0)
    new = RateLimits("new")
    new.on_news(b"\xc1 junk", 1.0)
    tell([new, old], 1.0)
    assert retry_after(new, rates, 0, 1.0) == 59
