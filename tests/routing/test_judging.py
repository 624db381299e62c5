"""Who is found at fault, and what follows, in virtual time."""

import pytest

from kvroute_common import wire
from kvroute_router.base.faults import Fault, Kind
from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.status import pool_status
from support.pool import Pool, tokens
from support.proxied import InOrder

PROMPT = tokens(64)


def send(pool, faults, prompt=PROMPT, attempts=3, **fields):
    """`faults` is by worker. Returns the workers tried, then "ok", "failed" or a refusal's code."""
    routed, tried = pool.submit(prompt, **fields), []
    while not routed.refusal:
        tried.append(routed.lease.worker.id)
        pool.now += 0.001
        if (fault := faults.get(tried[-1])) is None:
            routed.first_token(pool.now)
            routed.end(Outcome.OK, pool.now)
            return [*tried, "ok"]
        if not routed.fail(routed.lease, len(tried) < attempts, pool.now, fault):
            return [*tried, "failed"]
    return [routed.refusal.code]


def everywhere(pool, fault):
    return dict.fromkeys(pool.fleet.workers, fault)


def hold_trials(pool, faults):
    for trial in pool.core.trials.due(pool.now):
        fault = faults.get(trial.target.worker.id)
        witness_fault = fault and trial.witness and faults.get(trial.witness.worker.id)
        pool.core.trials.on_result(trial, fault, witness_fault, pool.now)


def wait(pool, seconds, faults):
    for _ in range(round(seconds / 0.5)):
        pool.advance(0.5)
        hold_trials(pool, faults)


def ejected(pool):
    return {name for name, worker in pool.fleet.workers.items() if worker.state != "ready"}


def errors(pool):
    return {cause: n for cause, n in pool_status(pool.core, pool.now).errors.items() if n}


def die(pool, *names):
    for name in names:
        pool[name].traits["state"] = "unhealthy"
        pool[name].beat()


def test_a_worker_that_fails_what_another_serves_is_ejected_until_it_passes_a_trial():
    pool, faults = Pool(2), {"w0": Fault.UNSUPPORTED}
    pool["w0"].store(PROMPT)
    assert send(pool, faults) == ["w0", "w1", "ok"]
    wait(pool, 20, faults)
    assert (ejected(pool), pool.described("w0")["ejected_for"]) == ({"w0"}, "unsupported")
    assert errors(pool) == {"sick_worker": 1}
    assert pool.metric("errors_total", cause="sick_worker") == pool.metric("ejections_total") == 1
    wait(pool, 7, {})
    assert send(pool, {}) == ["w0", "ok"]


def test_the_verdict_does_not_wait_for_a_long_reply_to_end():
    pool = Pool(2)
    routed = pool.submit(PROMPT, is_streaming=False)
    sick = routed.lease.worker.id
    assert routed.fail(routed.lease, True, pool.now, Fault.INVALID)
    wait(pool, 2, {sick: Fault.INVALID})
    assert ejected(pool) == {sick}


@pytest.mark.parametrize("fault", [Fault.UNREACHABLE, Fault.ERROR, Fault.GARBLED])
def test_most_of_a_pool_is_never_ejected_and_its_healthy_rest_serves(fault):
    pool, faults = Pool(8, "round-robin"), {f"w{n}": fault for n in range(6)}
    for _ in range(10):
        results = [send(pool, faults)[-1] for _ in range(8)]
        wait(pool, 0.5, faults)
    assert len(ejected(pool)) == 4
    assert results == ["ok"] * 8


@pytest.mark.parametrize("fault", [Fault.ERROR, Fault.INVALID, Fault.FULL, Fault.UNREACHABLE])
def test_an_outage_of_every_worker_leaves_them_all_in_routing_once_it_ends(fault):
    pool = Pool(4)
    for number in range(200):
        send(pool, everywhere(pool, fault), fingerprint=number + 1)
    wait(pool, 2, everywhere(pool, fault))
    assert ejected(pool) == set()


def test_a_full_worker_stays_ready_and_gets_its_prompts_once_it_has_room():
    pool, faults = Pool(4, InOrder()), {"w0": Fault.FULL}
    tried = []
    for _ in range(48):
        tried += send(pool, faults)
        pool.advance(0.25)
        hold_trials(pool, faults)
    assert (tried.count("ok"), ejected(pool)) == (48, set())
    assert errors(pool) == {"full_worker": tried.count("w0")}
    assert tried.count("w0") < 16
    pool.advance(1.1)
    assert send(pool, {}) == ["w0", "ok"]


def test_a_full_worker_that_generates_is_never_ejected():
    pool, faults = Pool(2), {"w0": Fault.FULL}
    pool["w0"].store(PROMPT)
    for second in range(40):
        pool["w0"].store(tokens(16, second + 1))
        send(pool, faults)
        wait(pool, 1, faults)
    assert ejected(pool) == set()


def test_a_request_that_fails_everywhere_runs_a_few_times_and_ejects_nobody():
    pool = Pool(3, "round-robin")
    assert [send(pool, {})[-1] for _ in range(3)] == ["ok"] * 3
    tried = []
    for _ in range(30):
        tried += send(pool, everywhere(pool, Fault.ERROR), fingerprint=7)
        wait(pool, 1, {})
    assert sum(name.startswith("w") for name in tried) <= 7
    assert tried.count("request_keeps_failing") >= 23
    assert (ejected(pool), set(errors(pool))) == (set(), {"bad_request"})
    assert send(pool, {}, fingerprint=8)[-1] == "ok"
    pool.advance(61)
    assert [send(pool, {}, fingerprint=7)[-1] for _ in range(2)] == ["ok"] * 2


def test_a_request_that_kills_engines_is_refused_by_every_router():
    pool, other = Pool(8), Pool(8)
    other.core.replicas.router_id = "other"
    *killed, result = send(pool, everywhere(pool, Fault.CRASHED), fingerprint=7)
    assert (len(killed), result) == (2, "failed")
    assert send(pool, {}, fingerprint=7) == ["request_keeps_failing"]
    die(pool, *killed)
    pool.advance(120)
    other.core.on_replica_message(pool.core.replicas.share(pool.now), other.now)
    for each in (pool, other):
        assert send(each, {}, fingerprint=7) == ["request_kills_engines"]
        assert send(each, {}, fingerprint=8)[-1] == "ok"


def test_a_request_that_kills_engines_in_mid_stream_is_stopped_though_only_its_client_repeats_it():
    pool = Pool(4)
    for _ in range(2):
        routed = pool.submit(PROMPT, fingerprint=7)
        routed.first_token(pool.now)
        routed.fail(routed.lease, False, pool.now, Fault.CRASHED)
        die(pool, routed.lease.worker.id)
        pool.advance(1)
    assert send(pool, {}, fingerprint=7) == ["request_kills_engines"]


def test_broken_connections_without_a_death_hold_a_request_only_briefly():
    pool = Pool(4)
    send(pool, everywhere(pool, Fault.CRASHED), fingerprint=7)
    pool.advance(5.1)
    assert send(pool, {}, fingerprint=7)[-1] == "ok"


def test_requests_that_were_there_at_a_crash_are_parted():
    pool = Pool(4)
    for name in pool.sidecars:
        pool[name].store(PROMPT if name == "w0" else PROMPT[:48] if name == "w1" else [])
    requests = [pool.submit(PROMPT, fingerprint=n + 1, session_id="s") for n in range(3)]
    for routed in requests:
        routed.fail(routed.lease, True, pool.now, Fault.CRASHED)
    assert len({routed.lease.worker.id for routed in requests}) == 3


def test_a_bystander_at_both_crashes_is_not_taken_for_the_killer():
    pool = Pool(1)
    both = [pool.submit(PROMPT, fingerprint=n) for n in (7, 8)]
    for name in ("w0", "w1"):
        pool.add(f"w{int(name[1]) + 1}")
        pool.advance(0.1)
        for routed in both:
            routed.fail(routed.lease, True, pool.now, Fault.CRASHED)
        die(pool, name)
    pool.advance(6)
    assert send(pool, {}, fingerprint=8) == ["w2", "ok"]


def hung_pool(prompt=PROMPT, **fields):
    pool = Pool(2)
    routed = pool.submit(prompt, **fields)
    return pool, routed, {routed.lease.worker.id: Fault.STALLED}


def test_a_worker_that_shows_nothing_and_fails_a_trial_has_hung():
    pool, routed, faults = hung_pool()
    wait(pool, 7, faults)
    assert ejected(pool) == set()
    wait(pool, 3, faults)
    assert ejected(pool) == set(faults)
    assert routed.lease.target.stalled_at > routed.lease.started_at


@pytest.mark.parametrize("sign", ["events", "cache use", "output", "a trial", "peers as slow"])
def test_a_slow_worker_has_not_hung(sign):
    pool, routed, faults = hung_pool()
    sidecar = pool[routed.lease.worker.id]
    faults = {"a trial": {}, "peers as slow": everywhere(pool, Fault.STALLED)}.get(sign, faults)
    for step in range(1, 10):
        if sign == "events":
            sidecar.store(tokens(16, step))
        elif sign == "cache use":
            sidecar.load = wire.Load(kv_usage=step / 100)
        elif sign == "output":
            routed.output(16 * step, pool.now)
        wait(pool, 5, faults)
    assert pool.metric("ejections_total") == 0


def test_a_long_prefill_gets_its_time():
    pool, _, faults = hung_pool(tokens(200_000))
    wait(pool, 40, faults)
    assert ejected(pool) == set()


def test_without_a_key_for_trials_a_hung_worker_is_found_by_its_peers_progress():
    pool, _, hung = hung_pool()
    for second in range(20):
        pool.run(tokens(64, second + 1))
        wait(pool, 1, everywhere(pool, Fault.DENIED))
        if ejected(pool):
            break
    assert ejected(pool) == set(hung)


def test_a_request_goes_only_where_the_context_is_long_enough():
    pool = Pool(0)
    pool.add("short", max_model_len=4096).store(PROMPT)
    pool.add("long", max_model_len=32768)
    assert send(pool, {}, needed_context=4096) == ["short", "ok"]
    assert send(pool, {}, needed_context=4097) == ["long", "ok"]
    assert send(pool, {"long": Fault.ERROR}, needed_context=4097) == ["long", "failed"]
    assert send(pool, {"long": Fault.INVALID}, needed_context=99_999) == ["long", "failed"]


def test_a_worker_that_lacks_a_feature_keeps_its_other_requests():
    pool, tools = Pool(2, InOrder()), Kind("/v1/chat/completions", "m", ("tools",))
    tried = []
    for _ in range(10):
        tried += send(pool, {"w0": Fault.INVALID}, kind=tools)
        assert send(pool, {}) == ["w0", "ok"]
        wait(pool, 0.5, {})
    assert (tried.count("w0"), tried.count("ok")) == (3, 10)
    assert pool.described("w0")["cannot_serve"] == ["/v1/chat/completions, m, tools"]
    pool.advance(10)
    assert send(pool, {}, kind=tools) == ["w0", "ok"]


def test_events_that_a_bus_outage_holds_up_raise_no_alarm():
    pool = Pool(1)
    pool["w0"].muted = True
    for seed in range(5):
        pool.run(tokens(64, seed))
        pool["w0"].store(tokens(64, seed))
    pool.advance(2)
    pool["w0"].muted = False
    pool.advance(4)
    assert pool.fleet.target("w0", 0).unconfirmed_prompts == 0
