import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.core import Assignment
from kvroute_router.workers import loads
from support.pool import Pool, tokens

PROMPT = tokens(1000)


def figure(pool, which):
    return pool.fleet.loads.values[which].sum()


def test_prefill_is_charged_at_once_and_released_at_the_first_token():
    pool = Pool(1)
    pool["w0"].store(PROMPT[:160])
    lease = pool.lease(PROMPT)
    assert figure(pool, loads.PREFILL_TOKENS) == 840
    pool.advance(3600)
    assert figure(pool, loads.PREFILL_TOKENS) == 840
    lease.first_token(pool.now)
    assert figure(pool, loads.PREFILL_TOKENS) == 0
    assert figure(pool, loads.ACTIVE_REQUESTS) == 1


@pytest.mark.parametrize("is_reported", [True, False])
def test_without_a_stream_prefill_ends_at_the_last_block_or_the_estimate(is_reported):
    pool = Pool(1)
    pool.lease(PROMPT, is_streaming=False)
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
    lease = pool.lease(PROMPT)
    lease.first_token(0)
    for total in range(2, 41):
        lease.output(total, (total - 1) * 0.025)
    assert figure(pool, loads.CONTEXT_TOKENS) == 1040
    assert pool.metric("inter_token_seconds_count", phase="both") == 3
    assert pool.metric("inter_token_seconds_sum", phase="both") == pytest.approx(3 * 0.025)


def test_context_weighs_less_near_the_expected_length():
    pool = Pool(1)
    pool.lease(PROMPT, expected_tokens=32).output(24, pool.now)
    assert figure(pool, loads.CONTEXT_TOKENS) == 1024 / 4


def test_a_promise_ends_when_reported_or_a_second_after_the_lease_or_at_a_failure():
    pool = Pool(1)

    def promised():
        return pool.candidates(PROMPT[:800], "reusable_tokens")["w0"]

    pool.lease(PROMPT).end(Outcome.FAILED, pool.now)
    assert promised() == 0

    pool.run(PROMPT)
    pool.advance(0.9)
    assert promised() == 800
    assert pool.candidates(PROMPT) == {"w0": 0}
    pool.advance(0.2)
    assert promised() == 0

    pool.lease(PROMPT)
    pool["w0"].store(PROMPT)
    pool["w0"].change(removed=pool["w0"].hashes(PROMPT))
    assert promised() == 0


def test_a_retried_request_is_counted_once_and_an_empty_output_is_no_sample():
    pool = Pool(2)
    first = pool.lease(PROMPT)
    first.end(Outcome.RETRIED, pool.now, worker_failed=True)
    second = pool.core.submit(first.request, pool.now, None).lease
    assert second.worker is not first.worker
    second.end(Outcome.OK, pool.now)
    second.end(Outcome.FAILED, pool.now)
    assert pool.metric("requests_total", outcome="ok", phase="both") == 1
    assert pool.metric("requests_total", outcome="failed", phase="both") == 0
    assert pool.metric("input_tokens_count", phase="both") == 1
    assert pool.metric("output_tokens_count", phase="both") == 0


def test_the_usage_of_a_request_that_ran_for_hours_is_too_old_to_count():
    pool = Pool(1)
    old = pool.lease(PROMPT)
    pool.now += 6 * 3600
    pool.lease(PROMPT[:100]).usage(100, 50, 1)
    old.usage(1000, 0, 1)
    assert pool.ledger.traffic.reported_hit_rate.value == 0.5


def test_a_request_that_reaches_no_engine_is_a_failure():
    pool = Pool(0)
    assert pool.submit(PROMPT).status == 503
    assert pool.metric("requests_total", outcome="failed", phase="both") == 1
    assert pool.metric("requests_total", outcome="ok", phase="both") == 0


STEPS = st.sampled_from(["submit", "first", "output", "stored", "wait", "withdraw", *Outcome])


@given(st.lists(st.tuples(STEPS, st.integers(0, 7)), max_size=60), st.booleans())
def test_any_order_of_calls_leaves_nothing_charged(steps, is_split):
    pool = Pool(2, saturation_tokens=500, local_prefill_tokens=0)
    if is_split:
        pool.add("p", role="prefill")
        pool.add("d", role="decode")
    results = []

    def leases():
        assigned = [r for r in results + pool.released if isinstance(r, Assignment)]
        return [lease for pair in assigned for lease in pair if lease]

    def withdraw_all():
        for ticket in list(pool.core.queue.in_order(pool.now)):
            pool.core.withdraw(ticket)

    for step, number in steps:
        lease = leases()[number % len(leases())] if leases() else None
        if step == "submit":
            fields = {"is_streaming": number % 2, "may_split": True, "expected_tokens": number}
            results.append(pool.submit(tokens(400 + 100 * number, number % 3), **fields))
        elif step == "wait":
            pool.advance(0.1 * number)
        elif step == "stored":
            pool["w0"].store(tokens(1200, number % 3))
        elif step == "withdraw":
            withdraw_all()
        elif lease and step == "first":
            lease.first_token(pool.now)
        elif lease and step == "output":
            lease.output(20 * number, pool.now)
        elif lease:
            lease.end(step, pool.now)
    withdraw_all()
    for lease in leases():
        lease.end(Outcome.OK, pool.now)
    pool.advance(1.1)
    charges = [loads.ACTIVE_REQUESTS, loads.PREFILL_TOKENS, loads.CONTEXT_TOKENS, loads.HELD_TOKENS]
    assert not pool.fleet.loads.values[charges].any()
    assert pool.ledger.open_leases == 0
    assert not pool.ledger.promises
