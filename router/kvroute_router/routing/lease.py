"""One attempt's accounting on one target, from the choice to the end."""

from kvroute_common.wire import HASH_BYTES
from kvroute_router.base.metrics import Outcome, Phase
from kvroute_router.routing.chooser import Choice
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.state.in_flight import Ledger
from kvroute_router.routing.state.pending_blocks import PendingBlocks
from kvroute_router.workers import loads

# Events may trail a request's last token by a batch window and a trip over the bus.
PROMISE_GRACE_SECONDS = 1.0
# Where the engine's events will say when prefill ends, the estimate is only a backstop.
ESTIMATE_MARGIN = 2.0


class Lease:
    """Whoever holds it calls `end`, however the request ends. Every call after that is ignored.

    The usual order is `sent`, `accepted`, `first_token`, `output` and `usage`, then `end`.
    """

    def __init__(
        self, ledger: Ledger, request: RouteRequest, choice: Choice, phase: Phase, now: float
    ) -> None:
        self.request = request
        self.target = target = choice.target
        self.worker = target.worker
        self.phase = phase
        self.cached_tokens = choice.cached_tokens
        self.reusable_tokens = choice.reusable_tokens
        self.is_ended = False
        # For the decode side of a hand-off, the lease on the prefill side.
        self.prefill_side: Lease | None = None
        self.prefilled_at: float | None = None
        self._ledger = ledger
        self._metrics = ledger.metrics.phases[phase]
        self._started_at = now
        self._block_size = self.worker.block_size
        self._hashes = choice.hashes
        self._prompt_tokens = prompt_tokens = request.prompt_tokens
        self._output_tokens = 0
        self._sampled_tokens, self._sampled_at = 0, now
        self._is_accepted = False
        self._expects_report = target.reports_blocks
        # Until the output is this long, `output` only notes the count.
        self.next_block_at = self._block_size - prompt_tokens % self._block_size

        # An engine always computes at least the last token.
        uncached = max(1, prompt_tokens - self.reusable_tokens)
        self._prefill_tokens = 0 if phase == "decode" else uncached
        self._context_tokens = prompt_tokens
        ledger.charge(target, 1, self._prefill_tokens, prompt_tokens)
        figures = ledger.fleet.loads.values[:, target.slot]
        self._work_tokens = float(figures[loads.PREFILL_TOKENS])
        if self._work_tokens == self._prefill_tokens:
            ledger.speed.begin_stretch(target, now)
        self._work_began_at = float(figures[loads.STRETCH_BEGAN_AT])
        self._promise = self._make_promise()
        if not request.is_streaming and phase == "both":
            margin = ESTIMATE_MARGIN if self._promise and self._expects_report else 1.0
            estimate = ledger.speed.estimate_seconds(target, self._work_tokens)
            ledger.at(self._work_began_at + margin * estimate, self._release_prefill)
        ledger.tell_policy(ledger.policy.on_start, target, self._hashes)

    @property
    def pinned_rank(self) -> int | None:
        """The rank to name in the request; None where the engine has only one."""
        return self.target.rank if len(self.worker.info.ranks) > 1 else None

    def sent(self, now: float) -> None:
        """The request has been written to the engine."""
        if not self.is_ended:
            self._metrics.dispatch.observe(now - self._started_at)

    def accepted(self, now: float) -> None:
        """The engine has answered with a 2xx status."""
        if self.is_ended or self._is_accepted:
            return
        self._is_accepted = True
        ledger, target = self._ledger, self.target
        if self.request.session_id is not None and self.phase != "prefill":
            ledger.sessions.bind(self.request.session_id, self.worker.id, target.rank, now)
            ledger.has_news = True
        if self._hashes and target.routing != "exact" and not target.is_removed:
            ledger.fleet.remember(target, self._hashes, now)

    def first_token(self, now: float) -> None:
        """Generated content has arrived; a chunk with only a role is none. Streams only."""
        if self.is_ended or self._sampled_tokens:
            return
        self._sampled_tokens, self._sampled_at = 1, now
        self._output_tokens = max(self._output_tokens, 1)
        self._on_prefilled(now)

    def output(self, total_tokens: int, now: float) -> None:
        """The output so far. Worth calling only from `next_block_at` on, and before `end`."""
        if self.is_ended:
            return
        self._output_tokens = total_tokens
        if total_tokens < self.next_block_at:
            return
        if 0 < self._sampled_tokens < total_tokens:
            gap = (now - self._sampled_at) / (total_tokens - self._sampled_tokens)
            self._metrics.inter_token.observe(gap)
            self._sampled_tokens, self._sampled_at = total_tokens, now
        context = self._prompt_tokens + total_tokens
        self.next_block_at = total_tokens + self._block_size - context % self._block_size
        if expected := self.request.expected_tokens:
            context = int(context * max(0.0, 1 - total_tokens / expected))
        self._ledger.charge(self.target, 0, 0, context - self._context_tokens)
        self._context_tokens = context

    def usage(
        self, prompt_tokens: int | None, cached_tokens: int | None, output_tokens: int | None
    ) -> None:
        """The engine's own figures, at most once. None for any that it left out."""
        if self.is_ended:
            return
        if output_tokens is not None:
            self._output_tokens = output_tokens
        prompts, ledger = self.request.prompts, self._ledger
        if not prompt_tokens or len(prompts) != 1 or self.request.by_load:
            return
        if prompts[0].exact:
            ledger.self_check.record("prompt_length", prompt_tokens == self._prompt_tokens)
        # The decode side counts transferred blocks as cached.
        if cached_tokens is None or self.phase == "decode":
            return
        ledger.traffic.reported_hit_rate.add(cached_tokens, prompt_tokens, self._started_at)
        if self._expects_report and prompts[0].exact:
            ledger.self_check.record("cached_tokens", self._predicted(cached_tokens))

    def stored_response(self, response_id: str, now: float) -> None:
        """The engine keeps this response, so requests that name it must come back here."""
        self._ledger.responses.bind(response_id, self.worker.id, self.target.rank, now)
        self._ledger.has_news = True

    def end(self, outcome: Outcome, now: float, worker_failed: bool = False) -> None:
        """`worker_failed` holds the failure against the worker, and may eject it."""
        if self.is_ended:
            return
        if outcome is Outcome.OK:
            self.accepted(now)
            self.worker.ejection.on_success()
        elif worker_failed:
            self.request.failed_workers.add(self.worker.id)
            self._ledger.fleet.on_request_failed(self.worker, now)
        self._record(outcome, now)
        self.is_ended = True
        ledger, prefill_tokens = self._ledger, self._prefill_tokens
        self._prefill_tokens = 0
        ledger.charge(self.target, -1, -prefill_tokens, -self._context_tokens)
        ledger.tell_policy(ledger.policy.on_end, self.target, self._hashes)
        if self._promise is not None:
            if outcome is Outcome.OK:
                ledger.at(now + PROMISE_GRACE_SECONDS, self._on_never_reported)
            elif outcome is Outcome.CANCELLED and self._is_accepted:
                ledger.at(now + PROMISE_GRACE_SECONDS, self._withdraw_promise)
            else:
                self._withdraw_promise(now)
        if prefill_tokens:
            ledger.speed.begin_stretch(self.target, now)
            ledger.on_prefill_released(now)

    def _make_promise(self) -> PendingBlocks | None:
        first, end = self.cached_tokens // self._block_size, len(self._hashes) // HASH_BYTES
        if first >= end:
            return None
        promise = PendingBlocks(self.target, first, end, self._hashes[first * HASH_BYTES :])
        self._ledger.promise(promise, self._on_reported)
        return promise

    def _predicted(self, cached_tokens: int) -> bool:
        """At least what was reported, at most what was also promised. The last token never hits."""
        whole_blocks = (self._prompt_tokens - 1) // self._block_size * self._block_size
        least = min(self.cached_tokens, whole_blocks)
        # Engines count what they load from a lower tier in full, and we at a discount.
        if len(self.target.copy.holders) > 1:
            return least <= cached_tokens
        return least <= cached_tokens < self.reusable_tokens + self._block_size

    def _on_reported(self, now: float) -> None:
        self._withdraw_promise(now)
        self.target.unconfirmed_prompts = 0
        self._ledger.self_check.record("blocks_reported", True)
        if not self.request.is_streaming and self.phase == "both" and not self.is_ended:
            self._on_prefilled(now)

    def _on_never_reported(self, now: float) -> None:
        if self._promise is None:
            return
        self._withdraw_promise(now)
        target = self.target
        if self._expects_report and target.reports_blocks and self.phase != "decode":
            target.unconfirmed_prompts += 1
            # Silence is a different fault from events about other blocks.
            target.is_eventless = target.stored_at < self._started_at
            if not target.is_eventless:
                self._ledger.self_check.record("blocks_reported", False)

    def _withdraw_promise(self, now: float) -> None:
        if self._promise is not None:
            self._ledger.withdraw(self._promise)
            self._promise = None

    def _on_prefilled(self, now: float) -> None:
        if self.prefilled_at is not None:
            return
        self.prefilled_at = now
        ledger, request = self._ledger, self.request
        if self.phase != "decode":
            ledger.speed.observe(self.target, self._work_tokens, now - self._work_began_at)
        if self.phase == "prefill":
            self._metrics.ttft.observe(now - request.arrived_at)
        elif request.first_token_at is None:
            request.first_token_at = now
            ledger.traffic.on_first_token(now - request.arrived_at, now)
            if self._sampled_tokens:
                self._metrics.ttft.observe(now - request.arrived_at)
        if self.prefill_side and self.prefill_side.prefilled_at is not None:
            ledger.metrics.kv_transfer.observe(now - self.prefill_side.prefilled_at)
        self._release_prefill(now)

    def _release_prefill(self, now: float) -> None:
        if tokens := self._prefill_tokens:
            self._prefill_tokens = 0
            self._ledger.charge(self.target, 0, -tokens, 0)
            self._ledger.speed.begin_stretch(self.target, now)
            self._ledger.on_prefill_released(now)

    def _record(self, outcome: Outcome, now: float) -> None:
        metrics = self._metrics
        metrics.outcomes[outcome].inc()
        if outcome is Outcome.RETRIED or not self._is_accepted:
            return
        if self.phase == "prefill" and outcome is Outcome.OK:
            self._on_prefilled(now)
        if self.request.prompts and self._prompt_tokens:
            metrics.input_tokens.observe(self._prompt_tokens)
            metrics.predicted_hit_rate.observe(self.reusable_tokens / self._prompt_tokens)
        if self._output_tokens and self.phase != "prefill":
            metrics.output_tokens.observe(self._output_tokens)
