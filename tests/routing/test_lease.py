import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.policies import RandomPolicy
from kvroute_router.workers import loads
from support.pool import Pool, tokens

PROMPT = tokens(1000)


def figure(pool, which):
    return pool.fleet.loads.values[which].sum()


def test_prefill_is_charged_at_once_and_released_at_the_first_token():
    pool = Pool(1)
    pool["w0"].store(PROMPT[:160])
    routed = pool.submit(PROMPT)
    assert figure(pool, loads.PREFILL_TOKENS) == 840
    pool.advance(3600)
    assert figure(pool, loads.PREFILL_TOKENS) == 840
    routed.first_token(pool.now)
    assert figure(pool, loads.PREFILL_TOKENS) == 0
    assert figure(pool, loads.ACTIVE_REQUESTS) == 1


@pytest.mark.parametrize("is_reported", [True, False])
def test_without_a_stream_prefill_ends_at_the_last_block_or_the_estimate(is_reported):
    pool = Pool(1)
    pool.submit(PROMPT, is_streaming=False)
    pool["w0"].store(PROMPT[:500])
    assert figure(pool, loads.PREFILL_TOKENS) == 1000
    if is_reported:
        pool["w0"].store(PROMPT)
    else:
        pool.advance(1)
    assert figure(pool, loads.PREFILL_TOKENS) == 0
    assert figure(pool, loads.ACTIVE_REQUESTS) == 1


def test_context_grows_and_latency_is_sampled_at_block_boundaries():
    pool = Pool(1)
    routed = pool.submit(PROMPT)
    routed.first_token(0)
    for total in range(2, 41):
        routed.output(total, (total - 1) * 0.025)
    assert figure(pool, loads.CONTEXT_TOKENS) == 1040
    assert pool.metric("inter_token_seconds_count", phase="both") == 3
    assert pool.metric("inter_token_seconds_sum", phase="both") == pytest.approx(3 * 0.025)


def test_context_weighs_less_near_the_expected_length():
    pool = Pool(1)
    pool.submit(PROMPT, expected_tokens=32).output(24, pool.now)
    assert figure(pool, loads.CONTEXT_TOKENS) == 1024 / 4


def test_a_promise_ends_when_reported_or_a_second_after_the_lease_or_at_a_failure():
    pool = Pool(1)

    def promised():
        return pool.candidates(PROMPT[:800], "reusable_tokens")["w0"]

    pool.submit(PROMPT).end(Outcome.FAILED, pool.now)
    assert promised() == 0

    pool.run(PROMPT)
    pool.advance(0.9)
    assert promised() == 800
    assert pool.candidates(PROMPT) == {"w0": 0}
    pool.advance(0.2)
    assert promised() == 0

    pool.submit(PROMPT)
    pool["w0"].store(PROMPT)
    pool["w0"].change(removed=pool["w0"].hashes(PROMPT))
    assert promised() == 0


def test_a_retried_request_is_counted_once_and_an_empty_output_is_no_sample():
    pool = Pool(2)
    routed = pool.submit(PROMPT)
    first = routed.lease
    assert routed.fail(first, True, pool.now)
    assert routed.lease.worker is not first.worker
    routed.end(Outcome.OK, pool.now)
    routed.end(Outcome.FAILED, pool.now)
    assert pool.metric("requests_total", outcome="ok", phase="both") == 1
    assert pool.metric("requests_total", outcome="failed", phase="both") == 0
    assert pool.metric("input_tokens_count", phase="both") == 1
    assert pool.metric("output_tokens_count", phase="both") == 0


def test_the_usage_of_a_request_that_ran_for_hours_is_too_old_to_count():
    pool = Pool(1)
    old = pool.submit(PROMPT)
    pool.now += 6 * 3600
    new = pool.submit(PROMPT[:100])
    new.usage(new.lease, 100, 50, 1)
    old.usage(old.lease, 1000, 0, 1)
    assert pool.core.traffic.reported_hit_rate.value == 0.5


def test_a_request_that_reaches_no_engine_is_a_failure():
    pool = Pool(0)
    assert pool.submit(PROMPT).refusal.status == 503
    assert pool.metric("requests_total", outcome="failed", phase="both") == 1
    assert pool.metric("requests_total", outcome="ok", phase="both") == 0


STEPS = st.sampled_from(
    ["submit", "first", "output", "stored", "wait", "withdraw", "fail", "handed", *Outcome]
)


@given(st.lists(st.tuples(STEPS, st.integers(0, 7)), max_size=60), st.booleans())
def test_any_order_of_calls_leaves_nothing_charged(steps, is_split):
    pool = Pool(2, saturation_tokens=500, local_prefill_tokens=0)
    if is_split:
        pool.add("p", role="prefill")
        pool.add("d", role="decode")
    results = []

    def withdraw_all():
        for routed in results:
            if routed.entry:
                routed.end(Outcome.CANCELLED, pool.now)

    for step, number in steps:
        routed = results[number % len(results)] if results else None
        if step == "submit":
            fields = {"is_streaming": number % 2, "may_split": True, "expected_tokens": number}
            results.append(pool.submit(tokens(400 + 100 * number, number % 3), **fields))
        elif step == "wait":
            pool.advance(0.1 * number)
        elif step == "stored":
            pool["w0"].store(tokens(1200, number % 3))
        elif step == "withdraw":
            withdraw_all()
        elif routed and step == "first":
            routed.first_token(pool.now)
        elif routed and step == "output":
            routed.output(20 * number, pool.now)
        elif routed and step == "handed":
            routed.end_prefill(Outcome.OK, pool.now)
        elif routed and step == "fail":
            routed.fail((routed.lease, routed.prefill, None)[number % 3], number < 6, pool.now)
        elif routed:
            routed.end(step, pool.now)
    withdraw_all()
    for routed in results:
        routed.end(Outcome.OK, pool.now)
    pool.advance(1.1)
    charges = [loads.ACTIVE_REQUESTS, loads.PREFILL_TOKENS, loads.CONTEXT_TOKENS, loads.HELD_TOKENS]
    assert not pool.fleet.loads.values[charges].any()
    assert pool.core.in_flight.open_leases == 0
    assert not pool.core.in_flight.pending


def test_one_stalled_request_hardly_moves_the_estimate_and_a_slow_pool_does():
    pool = Pool(2)
    latency, (stalled, other) = pool.core.latency, pool.fleet.targets()
    for length in range(200, 4000, 8):
        latency.observe(stalled, length, 0.02 + length / 30_000)
    latency.observe(stalled, 4000, 60)
    assert latency.estimate_seconds(other, 8000) == pytest.approx(0.29, rel=0.1)
    pool = Pool(1)
    (target,) = pool.fleet.targets()
    for length in [*range(200, 4000, 40)] * 3:
        pool.core.latency.observe(target, length, length / 100)
    assert pool.core.latency.estimate_seconds(target, 2000) == pytest.approx(20, rel=0.2)


def test_a_policy_hears_when_and_how_each_lease_ends():
    heard = []

    class Listening(RandomPolicy):
        def on_lease_end(self, lease, outcome, now):
            heard.append((lease.request.tenant, outcome, now - lease.started_at))

    pool = Pool(1, Listening())
    pool.submit(PROMPT, tenant="t").end(Outcome.CANCELLED, pool.now + 2)
    assert heard == [("t", Outcome.CANCELLED, 2)]


@pytest.mark.parametrize(("later_seconds", "is_slow"), [(0.03, False), (0.09, True)])
def test_a_worker_shunned_as_slow_is_measured_again(later_seconds, is_slow):
    pool = Pool(2)
    latency, (steady, doubted) = pool.core.latency, pool.fleet.targets()
    for _ in range(100):
        latency.observe(steady, 100, 0.03)
    latency.observe(doubted, 100, 0.09)
    assert pool.described("w1")["slowness"] > 1.2
    for _ in range(40):
        latency.observe(steady, 100, 0.03)
    assert pool.described("w1")["slowness"] == 1
    latency.observe(doubted, 100, later_seconds)
    assert (pool.described("w1")["slowness"] > 1.2) == is_slow
