"""One sick worker in eight costs at most 1% of requests, and is out of routing within 30 s."""

import pytest

from kvroute_router.routing.blame import trials
from kvroute_router.routing.blame.judge import Judge
from simulation.sickness import BACK_BY, CURED_AT, OUT_BY, SICKNESSES, Ward


def check(ward):
    assert ward.failed <= 0.01 * (ward.failed + ward.served), "too many requests failed"
    # One that serves some requests is offered the others again now and then.
    is_partial = ward.sickness["share"] < 1 or ward.sickness["kind"]
    late = sum(OUT_BY < at < CURED_AT for at in ward.reached)
    assert late <= (0.01 * ward.served if is_partial else 0), "it is still in routing"
    # One that hangs at random is found only once a trial hangs too.
    assert ward.longest_seconds < (60 if is_partial else 30), "a request was left hanging"
    assert not ward.wronged, "a healthy worker was blamed"


@pytest.mark.parametrize(("seed", "sickness"), list(enumerate(SICKNESSES)))
def test_a_sick_worker_hurts_nobody_else(seed, sickness):
    check(Ward(seed, sickness, until=70).simulate())


@pytest.mark.soak
@pytest.mark.parametrize("sickness", SICKNESSES)
def test_a_sick_worker_hurts_nobody_else_under_many_seeds(sickness):
    for seed in range(3):
        check(Ward(seed, sickness).simulate())


@pytest.mark.parametrize("sickness", ["hangs", "answers 404"])
def test_a_cured_worker_comes_back(sickness):
    ward = Ward(0, sickness, until=BACK_BY).simulate()
    assert any(CURED_AT < at < CURED_AT + 20 for at in ward.reached)


@pytest.mark.parametrize(
    ("sickness", "damage"),
    [
        ("hangs", (trials, "QUIET_SECONDS", 40.0)),
        ("answers 400", (Judge, "_is_refusal_in_doubt", lambda *arguments: False)),
    ],
)
def test_broken_blame_is_noticed(sickness, damage, monkeypatch):
    monkeypatch.setattr(*damage)
    if sickness == "answers 400":
        monkeypatch.setattr(trials.Trials, "suspect", lambda *arguments: None)
    with pytest.raises(AssertionError):
        check(Ward(0, sickness, until=80).simulate())
