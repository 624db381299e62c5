"""One request, from its arrival to its end, over every attempt. All front ends report here."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from kvroute_router.base.faults import Cause, Fault
from kvroute_router.base.metrics import Outcome, Phase
from kvroute_router.base.refusals import Refusal
from kvroute_router.base.timers import Timer
from kvroute_router.routing.chooser import Choice, Plan
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.queue import QueueEntry
from kvroute_router.routing.request import RouteRequest

if TYPE_CHECKING:
    from kvroute_router.routing.core import RoutingCore

# Events may trail a request's last token by a batch window and a trip over the bus.
REPORT_GRACE_SECONDS = 1.0
# Where the engine's events will say when prefill ends, the estimate is only a backstop.
ESTIMATE_MARGIN = 2.0
# A first token counts as progress only if it took some work. A hung engine may still send those
# that take none, and one that is that quick can well be asked for a trial.
WORKED_SECONDS = 1.0

OnDecision = Callable[["RoutedRequest"], None]


class RoutedRequest:
    """It waits (`entry`), runs (`lease`, after `prefill` in a hand-off), or has a `refusal`.

    A front end reports `sent`, `accepted`, `first_token`, `output` and `usage`, or `fail`, and
    always `end`. Reports about an attempt that is over are ignored.
    """

    def __init__(self, core: "RoutingCore", request: RouteRequest, on_decision: OnDecision) -> None:
        self.core = core
        self.request = request
        self.entry: QueueEntry[RoutedRequest] | None = None
        self.lease: Lease | None = None
        self.prefill: Lease | None = None
        self.refusal: Refusal | None = None
        self.attempts = 0
        # Those of them that only looked for a stored response.
        self.misses = 0
        # A stream that is continued on another worker has one first token.
        self.first_token_at: float | None = None
        self._on_decision = on_decision
        self._output_tokens = self._sampled_tokens = 0
        self._sampled_at = 0.0
        self._backstop: Timer | None = None

    def begin(self, plan: Plan, now: float) -> None:
        """For the core: starts an attempt."""
        self.attempts += 1
        self.core.trials.running.add(self)
        self._output_tokens = self._sampled_tokens = 0
        self.lease = lease = self._take(plan.main, "decode" if plan.prefill else "both", now)
        self.prefill = self._take(plan.prefill, "prefill", now) if plan.prefill else None
        if not self.request.is_streaming and self.prefill is None:
            margin = ESTIMATE_MARGIN if lease.pending and lease.expects_report else 1.0
            estimate = self.core.latency.estimate_seconds(
                lease.target, lease.work.tokens, lease.work.pairs
            )
            due_at = lease.work.began_at + margin * estimate
            self._backstop = self.core.timers.at(due_at, partial(self._release_prefill, lease))
        self._on_decision(self)

    def refuse(self, refusal: Refusal) -> None:
        """For the core: ends the request."""
        self.lease, self.prefill, self.refusal = None, None, refusal
        self.core.metrics.count_refusal(refusal.status, refusal.code)
        self._on_decision(self)

    def sent(self, lease: Lease, now: float) -> None:
        """The request has been written to the engine."""
        if not lease.is_ended:
            self.core.metrics.phases[lease.phase].dispatch.observe(now - lease.started_at)

    def accepted(self, lease: Lease, now: float) -> None:
        """The engine has answered with a 2xx status."""
        if lease.is_ended or lease.is_accepted:
            return
        lease.is_accepted = True
        core, request, target = self.core, self.request, lease.target
        if request.session_id is not None and lease is self.lease:
            core.sessions.bind(request.session_id, lease.worker.id, target.rank, now)
            core.in_flight.has_news = True
        if lease is self.lease and not request.by_load:
            core.token_check.on_accepted(request, now)
        if request.matching is not None and request.matching.way == "chain":
            self._remember_chain(lease, now)
        elif lease.hashes and target.routing != "exact" and not target.is_removed:
            core.fleet.remember(target, lease.hashes, now)

    def first_token(self, now: float) -> None:
        """Generated content has arrived; a chunk with only a role is none. Streams only."""
        lease = self.lease
        if lease is None or lease.is_ended or self._sampled_tokens:
            return
        self.accepted(lease, now)
        self._sampled_tokens, self._sampled_at = 1, now
        self._output_tokens = max(self._output_tokens, 1)
        self._on_served(lease, now)
        if now - lease.started_at > WORKED_SECONDS:
            lease.target.progress_at = now
        self._on_prefilled(lease, now)

    def output(self, total_tokens: int, now: float) -> None:
        """The output so far. Worth reporting only from the lease's `next_block_at` on."""
        lease = self.lease
        if lease is None or lease.is_ended:
            return
        self._output_tokens = total_tokens
        if total_tokens < lease.next_block_at:
            return
        if 0 < self._sampled_tokens < total_tokens:
            gap = (now - self._sampled_at) / (total_tokens - self._sampled_tokens)
            self.core.metrics.phases[lease.phase].inter_token.observe(gap)
            self._sampled_tokens, self._sampled_at = total_tokens, now
        lease.target.progress_at = now
        lease.grow(total_tokens)

    def usage(
        self, lease: Lease, prompt: int | None, cached: int | None, output: int | None
    ) -> None:
        """The engine's own token counts, at most once a lease. None for any that it left out."""
        if lease.is_ended:
            return
        if output is not None and lease is self.lease:
            self._output_tokens = output
        if self.request.meter is not None and lease is self.lease:
            self.request.meter.note(prompt, cached, output)
        prompts, core = self.request.prompts, self.core
        if not prompt or len(prompts) != 1 or self.request.by_load:
            return
        if prompts[0].exact:
            core.token_check.record(self.request, "prompt_length", prompt == lease.prompt_tokens)
        # The decode side counts transferred blocks as cached.
        if cached is None or lease.phase == "decode":
            return
        core.traffic.reported_hit_rate.add(cached, prompt, lease.started_at)
        if lease.expects_report and prompts[0].exact and self._trusts_tokens:
            core.self_check.record("cached_tokens", _was_predicted(lease, cached))

    def stored_response(self, lease: Lease, response_id: str, now: float) -> None:
        """The engine keeps this response, so requests that name it must come back to it."""
        self.core.responses.bind(response_id, lease.worker.id, lease.target.rank, now)
        self.core.in_flight.has_news = True

    def end_prefill(self, outcome: Outcome, now: float) -> None:
        """The prefill side of a hand-off is over. Otherwise it ends with the attempt."""
        if self.prefill is not None:
            self._release(self.prefill, outcome, now)

    def fail(
        self, culprit: Lease | None, may_retry: bool, now: float, fault: Fault = Fault.CRASHED
    ) -> bool:
        """Ends the attempt, which failed on the culprit's worker. True if another one follows."""
        if self.lease is None or self.lease.is_ended:
            return False
        core, request = self.core, self.request
        if culprit is None or culprit.is_ended:
            core.metrics.count_error(Cause.UNCLEAR)
        else:
            request.failed_workers.add(culprit.worker.id)
            self.misses += request.is_miss(fault)
            may_retry &= core.judge.on_failure(culprit, fault, now)
        may_retry = may_retry and core.chooser.has_candidate(request, now)
        outcome = Outcome.CLIENT_ERROR if fault.is_refusal else Outcome.FAILED
        self.end_prefill(outcome if culprit is self.prefill else Outcome.CANCELLED, now)
        self._release(self.lease, Outcome.RETRIED if may_retry else outcome, now)
        if may_retry:
            core.place(self, now)
        if may_retry and self.refusal is None:
            return True
        core.judge.close(request, now)
        return False

    def end(self, outcome: Outcome, now: float) -> None:
        """Once: leaves the queue or frees the leases, and counts the request."""
        if self.entry is not None:
            self.core.waiting.unqueue(self, False, now)
            self.core.metrics.phases["both"].outcomes[outcome].inc()
        elif self.lease is not None:
            self.end_prefill(Outcome.CANCELLED, now)
            self._release(self.lease, outcome, now)
        if self.request.last_fault is not None:
            self.core.judge.close(self.request, now)
        if self.request.meter is not None:
            # A whole reply shows no sign of the work done before its client left.
            has_run = self.first_token_at is not None or (
                self.lease is not None and outcome in (Outcome.OK, Outcome.CANCELLED)
            )
            self.request.meter.close(self.request.prompt_tokens if has_run else 0, now)

    def _take(self, choice: Choice, phase: Phase, now: float) -> Lease:
        core = self.core
        lease = Lease(core.in_flight, core.latency, choice, phase, now, self._on_reported)
        core.judge.on_start(lease)
        core.cache_use.begin(lease, lease.target, lease.hashes, now, True, phase != "decode")
        core.chooser.tell_policy(core.policy.on_lease_start, lease, now)
        return lease

    def _release(self, lease: Lease, outcome: Outcome, now: float) -> None:
        if lease.is_ended:
            return
        core = self.core
        if outcome is Outcome.OK:
            self.accepted(lease, now)
            if not self.request.is_lookup:
                lease.target.progress_at = now
            if lease is self.prefill or not self._sampled_tokens:
                self._on_served(lease, now)
            if lease is self.prefill:
                self._on_prefilled(lease, now)
        had_prefill = lease.release(now)
        core.judge.on_release(lease, outcome is Outcome.OK)
        if lease is self.lease:
            core.trials.running.discard(self)
        core.cache_use.end(lease, now)
        core.chooser.tell_policy(core.policy.on_lease_end, lease, outcome, now)
        if self._backstop is not None:
            self._backstop.cancel()
        may_be_reported = outcome is Outcome.OK or (
            outcome is Outcome.CANCELLED and lease.is_accepted
        )
        if lease.pending is not None and may_be_reported:
            core.timers.at(now + REPORT_GRACE_SECONDS, partial(self._give_up, lease, outcome, now))
        else:
            lease.withdraw_blocks()
        if had_prefill:
            core.waiting.release(now)
        if outcome is Outcome.OK and lease is self.lease and not self.request.is_streaming:
            core.traffic.reply_seconds.add(now - self.request.arrived_at, 1, now)
        self._count(lease, outcome)

    def _on_served(self, lease: Lease, now: float) -> None:
        self.core.judge.on_served(lease, now)
        if self.request.previous_response_id is not None and lease is self.lease:
            self.stored_response(lease, self.request.previous_response_id, now)

    def _count(self, lease: Lease, outcome: Outcome) -> None:
        metrics = self.core.metrics.phases[lease.phase]
        metrics.outcomes[outcome].inc()
        if outcome is Outcome.RETRIED or not lease.is_accepted:
            return
        if self.request.prompts and lease.prompt_tokens:
            metrics.input_tokens.observe(lease.prompt_tokens)
            metrics.predicted_hit_rate.observe(lease.reusable_tokens / lease.prompt_tokens)
        if self._output_tokens and lease is self.lease:
            metrics.output_tokens.observe(self._output_tokens)

    def _on_reported(self, lease: Lease, now: float) -> None:
        """The engine's events have named the prompt's last block."""
        lease.withdraw_blocks()
        lease.target.unconfirmed_prompts = 0
        if not lease.has_stand_ins:
            self.core.token_check.record(self.request, "blocks_reported", True)
        if not self.request.is_streaming and lease.phase == "both" and not lease.is_ended:
            self._on_prefilled(lease, now)

    def _give_up(self, lease: Lease, outcome: Outcome, ended_at: float, now: float) -> None:
        """Stops waiting for the events of a request that has ended."""
        if lease.pending is None:
            return
        target = lease.target
        was_due = outcome is Outcome.OK and lease.phase != "decode" and lease.expects_report
        was_due = was_due and target.reports_blocks and target.disturbed_at <= lease.started_at
        # A router that is behind may have yet to read them.
        was_due = was_due and self.core.fleet.lagged_at <= ended_at
        # Events that a fault holds up are missing only once a later heartbeat has come without.
        if was_due and not target.is_removed and (target.synced_at or now) <= ended_at:
            self.core.timers.at(now + 0.25, partial(self._give_up, lease, outcome, ended_at))
            return
        lease.withdraw_blocks()
        if was_due:
            target.unconfirmed_prompts += self._trusts_tokens
            # Silence is a different fault from events about other blocks.
            target.is_eventless = target.stored_at < lease.started_at
            if not target.is_eventless:
                # Its tokens are wrong, but the next turn's will be wrong in the same way.
                if self.request.matching is not None and self.request.matching.way != "chain":
                    self._remember_chain(lease, now)
                self.core.token_check.record(self.request, "blocks_reported", False)

    @property
    def _trusts_tokens(self) -> bool:
        matching = self.request.matching
        return matching is None or (matching.way != "chain" and matching.is_current)

    def _remember_chain(self, lease: Lease, now: float) -> None:
        self.core.chains.add(lease.target, lease.hashes, now)
        self.core.in_flight.has_news = True

    def _on_prefilled(self, lease: Lease, now: float) -> None:
        if lease.prefilled_at is not None:
            return
        lease.prefilled_at = now
        core, waited = self.core, now - self.request.arrived_at
        ttft = core.metrics.phases[lease.phase].ttft
        if lease.phase != "decode":
            core.latency.observe(
                lease.target, lease.work.tokens, now - lease.work.began_at, lease.work.pairs
            )
        elif self.prefill is not None and self.prefill.prefilled_at is not None:
            core.metrics.kv_transfer.observe(now - self.prefill.prefilled_at)
        if lease.phase == "prefill":
            ttft.observe(waited)
        elif self.first_token_at is None:
            self.first_token_at = now
            core.traffic.on_first_token(waited, now)
            if self._sampled_tokens:
                ttft.observe(waited)
        self._release_prefill(lease, now)

    def _release_prefill(self, lease: Lease, now: float) -> None:
        if lease.release_prefill(now):
            self.core.waiting.release(now)


def _was_predicted(lease: Lease, cached_tokens: int) -> bool:
    """At least what was reported, at most what was also pending. The last token never hits."""
    whole_blocks = (lease.prompt_tokens - 1) // lease.block_size * lease.block_size
    least = min(lease.cached_tokens, whole_blocks)
    # Engines count what they load from a lower tier in full, and we at a discount.
    if len(lease.target.copy.holders) > 1:
        return least <= cached_tokens
    return least <= cached_tokens < lease.reusable_tokens + lease.block_size
