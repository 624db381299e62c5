"""Eight engines behind real routing cores. One falls sick, and some clients send bad requests."""

import random
from collections import Counter

from kvroute_router.base.faults import Fault, Kind
from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.blame import trials
from simulation.clock import Clock
from support.pool import Pool, tokens

WORKERS = 8
SICK = "w0"
REQUESTS_PER_SECOND = 12
SICK_AT, OUT_BY, CURED_AT, BACK_BY = 10.0, 40.0, 130.0, 150.0
TICK_SECONDS = 0.25
MAX_ATTEMPTS = 3
CHAT, TOOLS = Kind(trials.CHAT, "m"), Kind("/v1/messages", "m", ("tools",))


def failing(fault, after=0.005, share=1.0, is_late=False, kind=None):
    """`is_late`: after the first token. With `kind`, it serves everything else, trials too."""
    return {"fault": fault, "after": after, "share": share, "is_late": is_late, "kind": kind}


NEVER = float("inf")
SICKNESSES = {
    "refuses connections": failing(Fault.UNREACHABLE),
    "drops packets": failing(Fault.UNREACHABLE, after=3.0),
    "drops connections": failing(Fault.CRASHED),
    "answers 400": failing(Fault.INVALID),
    "answers 401": failing(Fault.DENIED),
    "answers 404": failing(Fault.UNSUPPORTED),
    "refuses the router's key": failing(Fault.LOCKED),
    "answers 500": failing(Fault.ERROR),
    "answers 500 slowly": failing(Fault.ERROR, after=4.0),
    "answers 500 to half": failing(Fault.ERROR, share=0.5),
    "answers garbage": failing(Fault.GARBLED),
    "is full for ever": failing(Fault.FULL),
    "hangs": failing(Fault.STALLED, after=NEVER),
    "hangs on half": failing(Fault.STALLED, after=NEVER, share=0.5),
    "hangs after one token": failing(Fault.STALLED, after=NEVER, is_late=True),
    "breaks every stream": failing(Fault.CRASHED, after=0.3, is_late=True),
    "breaks half its streams": failing(Fault.ERROR, after=0.3, share=0.5, is_late=True),
    "lacks a route": failing(Fault.UNSUPPORTED, kind=TOOLS),
    "trips over tools": failing(Fault.ERROR, kind=TOOLS),
}


class Ward:
    """`failed` and `served` count good requests. `reached` has when they went to the sick one."""

    def __init__(self, seed, sickness, until=CURED_AT):
        self.rng = rng = random.Random(seed)
        self.sickness, self.until = SICKNESSES[sickness], until
        self.clock = Clock()
        self.began_at = self.clock.now
        self.pools = [Pool(WORKERS, seed=seed + n) for n in range(rng.randint(1, 2))]
        self.streamed_share = rng.choice([1.0, 0.8, 0.3])
        self.conversations = [tokens(64, seed * 1000 + n) for n in range(40)]
        self.served = self.failed = 0
        self.longest_seconds = 0.0
        self.reached, self.open = [], {}
        self.wronged = Counter()

    def simulate(self):
        clock, time = self.clock, self.began_at
        while (
            time := time + self.rng.expovariate(REQUESTS_PER_SECOND)
        ) < self.began_at + self.until:
            clock.at(time, self._arrive)
        self._tick(0)
        clock.run_until(self.began_at + self.until + 60)
        assert not self.open, "a request never ended"
        for pool in self.pools:
            assert not pool.core.in_flight.open_leases and not pool.core.trials.running
        return self

    def _tick(self, number):
        now = self.clock.now
        for pool in self.pools:
            pool.now = now
            for sidecar in pool.sidecars.values() if number % 8 == 0 else ():
                sidecar.beat()
            pool.core.tick(now)
            for trial in pool.core.trials.due(now):
                self._hold(pool, trial)
            for name, worker in pool.fleet.workers.items():
                if name != SICK and (worker.state != "ready" or worker.standing.barred):
                    self.wronged[name] += 1
        for lease, (routed, flaw, quiet_since) in list(self.open.items()):
            self.longest_seconds = max(self.longest_seconds, now - routed.request.arrived_at)
            if lease.target.stalled_at > quiet_since:
                self._fail(routed, lease, flaw, Fault.STALLED)
        if self.open or now < self.began_at + self.until:
            self.clock.after(TICK_SECONDS, self._tick, number + 1)

    def _symptom(self, name, kind):
        sickness, is_time = self.sickness, SICK_AT <= self.clock.now - self.began_at < CURED_AT
        is_hit = name == SICK and is_time and sickness["kind"] in (None, kind)
        return sickness if is_hit and self.rng.random() < sickness["share"] else None

    def _hold(self, pool, trial):
        faults, seconds = [None, None], 0.0
        for side, target in enumerate((trial.target, trial.witness)):
            symptom = target and self._symptom(target.worker.id, Kind(trial.path, "m"))
            seconds += min(symptom["after"], trials.TIMEOUT_SECONDS) if symptom else 0.1
            if not symptom:
                break
            faults[side] = symptom["fault"]
        self.clock.after(
            seconds, lambda: pool.core.trials.on_result(trial, *faults, self.clock.now)
        )

    def _arrive(self):
        rng, pool = self.rng, self.rng.choice(self.pools)
        flaw = rng.choices([None, Fault.INVALID, Fault.DENIED, Fault.ERROR], [91, 4, 2, 3])[0]
        pool.now = self.clock.now
        request = pool.request(
            rng.choice(self.conversations) + tokens(16, rng.random()),
            is_streaming=rng.random() < self.streamed_share,
            kind=rng.choice([CHAT, TOOLS]),
            fingerprint=rng.randint(1, 5) if flaw else rng.getrandbits(63),
        )
        pool.core.submit(request, pool.now, lambda r: self.clock.after(0, self._run, r, flaw))

    def _run(self, routed, flaw):
        if routed.refusal:
            self.failed += not flaw
            return
        lease, request, after = routed.lease, routed.request, self.clock.after
        self.open[lease] = (routed, flaw, self.clock.now)
        if lease.worker.id == SICK and not flaw and self.sickness["kind"] in (None, request.kind):
            self.reached.append(self.clock.now - self.began_at)
        symptom = self._symptom(lease.worker.id, request.kind)
        if flaw and (not symptom or symptom["is_late"]):
            symptom = failing(flaw)
        if request.is_streaming and (not symptom or symptom["is_late"]):
            after(0.05, lambda: routed.first_token(self.clock.now))
        if not symptom:
            after(self.rng.uniform(0.5, 4), self._finish, routed, lease, flaw)
        elif symptom["after"] != NEVER:
            after(symptom["after"], self._fail, routed, lease, flaw, symptom["fault"])

    def _finish(self, routed, lease, flaw):
        if self.open.pop(lease, None):
            routed.end(Outcome.OK, self.clock.now)
            self.served += 1

    def _fail(self, routed, lease, flaw, fault):
        if self.open.pop(lease, None):
            may_retry = routed.attempts < MAX_ATTEMPTS and not (
                routed.request.is_streaming and routed.first_token_at
            )
            if not routed.fail(lease, may_retry, self.clock.now, fault):
                self.failed += not flaw
