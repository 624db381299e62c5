from collections import Counter

import numpy as np
import pytest

from kvroute_common import wire
from kvroute_common.errors import UserError
from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.policies import POLICIES, LeastLoadedPolicy, Policy, load_policy
from support.pool import Pool, tokens

PROMPT = tokens(2048)


@pytest.mark.parametrize("policy", ["kv", "overlap", "blocks"])
def test_cache_aware_policies_find_the_holder(policy):
    pool = Pool(8, policy)
    pool["w5"].store(PROMPT)
    assert pool.run(PROMPT + tokens(100, 1)) == "w5"


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_spreads_unrelated_prompts_over_a_quiet_pool(policy):
    pool = Pool(4, policy)
    chosen = Counter(pool.run(tokens(64, seed)) for seed in range(400))
    assert len(chosen) == 4
    assert min(chosen.values()) > 60


def test_round_robin_takes_turns_and_a_preview_takes_none():
    pool = Pool(3, "round-robin")
    turns = []
    for _ in range(9):
        pool.candidates(PROMPT)
        turns.append(pool.run(PROMPT))
    assert sorted(turns[:3]) == ["w0", "w1", "w2"]
    assert turns == turns[:3] * 3


def test_previews_do_not_change_later_choices():
    plain, previewed = Pool(4), Pool(4)
    for seed in range(30):
        previewed.candidates(tokens(300, seed % 5))
        assert plain.run(tokens(300, seed % 5)) == previewed.run(tokens(300, seed % 5))


def test_load_that_bypasses_the_routers_is_seen_and_our_own_is_not_counted_twice():
    pool = Pool(2, "least-loaded")
    pool["w0"].load = wire.Load(running_requests=5, waiting_requests=2)
    pool.advance(1.1)
    running = [pool.submit(tokens(64, seed)) for seed in range(6)]
    assert {each.lease.worker.id for each in running} == {"w1"}
    pool["w1"].load = wire.Load(running_requests=6)
    pool.advance(1.1)
    assert pool.candidates(PROMPT, "active_requests") == {"w0": 7, "w1": 6}


def test_what_was_sent_counts_as_waiting_only_until_a_report_comes_or_should_have():
    pool = Pool(2, "overlap")
    pool["w0"].muted = True
    pool.advance(4)
    for seed in range(10):
        pool.run(tokens(64, seed))
    assert pool.candidates(PROMPT, "waiting_requests") == {"w0": 5, "w1": 5}
    pool.advance(1.1)
    assert pool.candidates(PROMPT, "waiting_requests") == {"w0": 0, "w1": 0}


class Raises(Policy):
    def terms(self, candidates):
        raise ZeroDivisionError


class NotANumber(Policy):
    def terms(self, candidates):
        return {"bad": np.full(len(candidates), np.nan)}


@pytest.mark.parametrize("policy", [Raises(), NotANumber()])
def test_a_failing_policy_falls_back_on_load_and_says_so(policy):
    pool = Pool(2, policy)
    assert {pool.submit(PROMPT).lease.worker.id for _ in range(2)} == {"w0", "w1"}
    assert pool.metric("fallbacks_total", reason="scoring_failed") == 2


class FailsToKeepCount(LeastLoadedPolicy):
    def on_start(self, target, hashes):
        raise KeyError

    on_end = on_start


def test_a_policy_whose_hooks_fail_costs_no_request_and_leaks_nothing(caplog):
    pool = Pool(2, FailsToKeepCount())
    for _ in range(2):
        pool.run(PROMPT)
    pool.advance(1.1)
    assert pool.metric("requests_total", outcome="ok", phase="both") == 2
    assert not pool.core.in_flight.open_leases and not pool.core.in_flight.pending
    assert caplog.text.count("the policy failed") == 1


def test_a_policy_can_come_from_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from kvroute_router.routing.policies import Policy\n"
        "class Coldest(Policy):\n"
        "    def terms(self, candidates):\n"
        "        return {'cached': candidates.cached_tokens}\n"
    )
    info = tmp_path / "mine-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kvroute.policies]\ncoldest = mine:Coldest\n")
    monkeypatch.syspath_prepend(tmp_path)
    pool = Pool(2, "coldest")
    pool["w0"].store(PROMPT)
    assert pool.run(PROMPT) == "w1"
    with pytest.raises(UserError, match=r"no policy 'nope'.*coldest"):
        load_policy("nope")


def test_a_session_binds_on_success_and_expires():
    pool = Pool(8, "round-robin", session_seconds=5)
    failed = pool.submit(tokens(64), session_id="s")
    failed.end(Outcome.FAILED, pool.now)
    home = pool.run(tokens(64), session_id="s")
    assert home != failed.lease.worker.id
    assert {pool.run(tokens(64, seed), session_id="s") for seed in range(10)} == {home}
    pool.advance(5.5)
    assert len(pool.core.sessions) == 0
    assert pool.run(tokens(64), session_id="s") != home


def test_a_session_leaves_a_worker_that_is_gone_or_overloaded():
    pool = Pool(3)
    home = pool.run(tokens(64), session_id="s")
    pool.sidecars.pop(home).send(wire.Goodbye(home))
    second = pool.run(tokens(64), session_id="s")
    assert second != home
    running = [pool.submit(tokens(8, seed), session_id="s") for seed in range(30)]
    assert {each.lease.worker.id for each in running[:10]} == {second}
    assert running[-1].lease.worker.id != second


def test_a_stored_response_is_followed_however_busy_its_worker_is():
    pool = Pool(3)
    routed = pool.submit(tokens(64))
    routed.stored_response(routed.lease, "resp_1", pool.now)
    followers = [pool.submit(tokens(8, seed), previous_response_id="resp_1") for seed in range(40)]
    assert {follower.lease.worker for follower in followers} == {routed.lease.worker}


@pytest.mark.parametrize(("engine", "skips"), [("vllm", True), ("trtllm", True), ("sglang", False)])
def test_prefill_is_skipped_or_done_without_only_where_the_engine_allows(engine, skips):
    pool = Pool(0)
    pool.add("d", role="decode", engine=engine)
    prefiller = pool.add("p", role="prefill", engine=engine)
    long = pool.submit(PROMPT, may_split=True)
    assert (long.lease.worker.id, long.prefill.worker.id) == ("d", "p")
    assert (pool.submit(tokens(64, 1), may_split=True).prefill is None) == skips
    prefiller.send(wire.Goodbye("p"))
    alone = pool.submit(tokens(2048, 2), may_split=True)
    assert alone.lease.worker.id == "d" if skips else alone.refusal.status == 503


@pytest.mark.parametrize("joiners", [["prefill"], ["prefill", "decode"]])
def test_a_prefill_pool_on_its_way_in_leaves_whole_workers_their_cache(joiners):
    pool = Pool(1)
    pool["w0"].store(PROMPT)
    for seed in range(2):
        pool.submit(tokens(32, seed)).first_token(pool.now)
    pool.add("w1")
    for role in joiners:
        pool.add(role, role=role)
    routed = pool.submit(PROMPT, may_split=True)
    assert (routed.lease.worker.id, routed.prefill) == ("w0", None)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_draining_worker_still_gets_requests_for_its_stored_responses(workers):
    pool = Pool(workers)
    stored = pool.submit(tokens(64))
    stored.stored_response(stored.lease, "resp_1", pool.now)
    holder = stored.lease.worker
    pool[holder.id].traits["state"] = "draining"
    pool[holder.id].beat()
    assert pool.submit(tokens(8), previous_response_id="resp_1").lease.worker is holder
    other = pool.submit(tokens(8), previous_response_id="resp_2")
    # It is the last to be asked for one whose holder is unknown.
    assert (other.lease.worker is holder) == (workers == 1)
