"""One attempt's hold on one target: the load that it adds, and the blocks that it will store."""

from collections.abc import Callable
from functools import partial

from kvroute_common.wire import HASH_BYTES
from kvroute_router.base.metrics import Phase
from kvroute_router.base.prompt import ChainedPrompt
from kvroute_router.routing.chooser import Choice
from kvroute_router.routing.state.in_flight import InFlight
from kvroute_router.routing.state.latency import LatencyModel
from kvroute_router.routing.state.pending_blocks import PendingBlocks


class Lease:
    """Others may read it. Only its `RoutedRequest` changes it."""

    def __init__(
        self,
        in_flight: InFlight,
        latency: LatencyModel,
        choice: Choice,
        phase: Phase,
        now: float,
        on_reported: Callable[["Lease", float], None],
    ) -> None:
        self.request = choice.candidates.request
        self.target = target = choice.target
        self.worker = target.worker
        self.phase = phase
        self.hashes = choice.hashes
        self.block_size = self.worker.block_size
        self.prompt_tokens = prompt_tokens = self.request.prompt_tokens
        self.cached_tokens = choice.cached_tokens
        self.reusable_tokens = choice.reusable_tokens
        prompts = self.request.prompts
        self.has_stand_ins = bool(prompts) and type(prompts[0]) is ChainedPrompt
        is_placed = self.request.follows_rank or self.pinned_rank is None
        self.expects_report = target.reports_blocks and is_placed and not self.has_stand_ins
        self.started_at = now
        self.prefilled_at: float | None = None
        self.is_accepted = self.is_ended = False
        # Until the output is this long, its charge stays the same.
        self.next_block_at = self.block_size - prompt_tokens % self.block_size
        self._in_flight = in_flight
        self._latency = latency

        # An engine always computes at least the last token.
        uncached = max(1, prompt_tokens - self.reusable_tokens)
        self._prefill_tokens = 0 if phase == "decode" else uncached
        skipped = int(choice.candidates.skipped_tokens[choice.position])
        # A batch's prompts do not attend to each other.
        pairs = max(0, prompt_tokens**2 - skipped**2) // (2 * len(self.request.prompts) or 2)
        self._pairs = pairs if self._prefill_tokens else 0
        self._context_tokens = prompt_tokens
        in_flight.charge(target, 1, self._prefill_tokens, prompt_tokens, self._pairs)
        self.work = latency.add_work(target, self._prefill_tokens, now)

        self.pending: PendingBlocks | None = None
        first, end = self.cached_tokens // self.block_size, len(self.hashes) // HASH_BYTES
        if first < end:
            self.pending = PendingBlocks(target, first, end, self.hashes[first * HASH_BYTES :])
            in_flight.expect(self.pending, partial(on_reported, self))

    @property
    def pinned_rank(self) -> int | None:
        """The rank to name in the request; None where the engine has only one."""
        return self.target.rank if len(self.worker.info.ranks) > 1 else None

    def grow(self, output_tokens: int) -> None:
        context = self.prompt_tokens + output_tokens
        self.next_block_at = output_tokens + self.block_size - context % self.block_size
        if expected := self.request.expected_tokens:
            context = int(context * max(0.0, 1 - output_tokens / expected))
        self._in_flight.charge(self.target, 0, 0, context - self._context_tokens)
        self._context_tokens = context

    def release_prefill(self, now: float) -> bool:
        """Returns whether any was still charged."""
        tokens, self._prefill_tokens = self._prefill_tokens, 0
        if tokens:
            self._in_flight.charge(self.target, 0, -tokens, 0, -self._pairs)
            self._latency.begin_stretch(self.target, now)
        return bool(tokens)

    def release(self, now: float) -> bool:
        """All of its load, but not its pending blocks. Returns whether that included prefill."""
        had_prefill = self.release_prefill(now)
        self.is_ended = True
        self._in_flight.charge(self.target, -1, 0, -self._context_tokens)
        return had_prefill

    def withdraw_blocks(self) -> None:
        if self.pending is not None:
            self._in_flight.withdraw(self.pending)
            self.pending = None
