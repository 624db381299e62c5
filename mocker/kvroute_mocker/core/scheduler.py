"""One DP rank's continuous batching: first come, first served, with chunked prefill.

A request is admitted when its whole prompt fits. When decoding runs out of blocks, the newest
running request is preempted and later recomputed. Reloads from the host take turns on one link,
while passes go on.
"""

import math
from collections import OrderedDict
from typing import NamedTuple

from kvroute_common.wire import Load
from kvroute_mocker.core.cache import PagedCache
from kvroute_mocker.core.config import EngineConfig
from kvroute_mocker.core.decoding import DecodeBatch
from kvroute_mocker.core.events import KvEvent, Stage
from kvroute_mocker.core.host import HostCache
from kvroute_mocker.core.request import Handoff, Request
from kvroute_mocker.core.timing import attention_pairs


class Batch(NamedTuple):
    """A rank's work in one pass. The same decode work could repeat `repeatable` times."""

    prefilling: list[Request]
    prefill_tokens: int
    prefill_pairs: float
    # Announced when the pass has computed them.
    stores: list[KvEvent]
    decode_requests: int
    context_tokens: int
    queued_requests: int
    repeatable: int


def _is_transferred(request: Request) -> bool:
    """Whether its prompt's KV comes from another worker."""
    return request.handoff is Handoff.RECEIVE and not request.preempted


class Scheduler:
    def __init__(self, config: EngineConfig, rank: int) -> None:
        host_cache = config.host_cache if config.host_capacity_blocks else HostCache
        host = host_cache(config.host_capacity_blocks, rank)
        self.cache = PagedCache(config.capacity_blocks, rank, config.merge_copies, host)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        # In order of admission.
        self.running: dict[Request, None] = {}
        # When each transfer or reload ends, and when each hold expires.
        self.receiving: dict[Request, float] = {}
        self.held: dict[Request, float] = {}
        self.stages: list[tuple[Request, Stage]] = []
        self._config = config
        self._decoding = DecodeBatch(config.block_size)
        # Running, with prefill left: cut short by a pass's budget, or just reloaded. Oldest first.
        self._unfinished: dict[Request, None] = {}
        self._link_free_at = -math.inf
        self._outgrown: list[Request] = []
        self._waiting_tokens = 0
        self._preemptions = 0
        self._hit_tokens = self._query_tokens = 0
        self._totals_at_last_rate = (0, 0)
        self._hit_rate: float | None = None

    @property
    def requests(self) -> list[Request]:
        return [*self.waiting, *self.running, *self.receiving, *self.held]

    @property
    def is_empty(self) -> bool:
        return not (self.waiting or self.running or self.receiving)

    @property
    def held_blocks(self) -> int:
        return sum(request.allocated_blocks for request in self.held)

    def load(self) -> Load:
        left_tokens = 0
        for request in (*self._unfinished, *self.receiving):
            if not _is_transferred(request):
                left_tokens += request.length - request.prefilled_tokens
        used_blocks = self.cache.used_blocks
        return Load(
            running_requests=len(self.running),
            waiting_requests=len(self.waiting) + len(self.receiving),
            used_blocks=used_blocks,
            active_decode_blocks=self._blocks_for(self._decoding.context_tokens),
            active_prefill_tokens=self._waiting_tokens + left_tokens,
            kv_usage=used_blocks / self.cache.capacity_blocks,
            preemptions=self._preemptions,
            prefix_hit_tokens=self._hit_tokens,
            prefix_query_tokens=self._query_tokens,
            prefix_hit_rate=self._hit_rate,
        )

    def next_deadline(self) -> float:
        if not self.receiving and not self.held:
            return math.inf
        return min((*self.receiving.values(), next(iter(self.held.values()), math.inf)))

    def submit(self, request: Request, now: float) -> None:
        self._enqueue(request)
        if request.handoff is Handoff.RECEIVE and len(self.waiting) == 1:
            self._admit(request, now)

    def source_ready(self, request: Request, now: float) -> None:
        request.source_is_ready = True
        if self.receiving.get(request) == math.inf:
            self.receiving[request] = self._transfer_end(request, now)

    def renew_hold(self, request: Request, now: float) -> None:
        if self.held.pop(request, None) is not None:
            self.held[request] = now + self._config.hold_seconds

    def cancel(self, request: Request) -> bool:
        if request in self.waiting:
            self._dequeue(request)
        elif request in self.running:
            self._stop(request)
        elif self.held.pop(request, None) is not None:
            self.stages.append((request, Stage.RELEASED))
        elif self.receiving.pop(request, None) is None:
            return False
        self.cache.release(request)
        return True

    def plan(self, now: float) -> Batch | None:
        """Decides the next pass and takes its blocks. None if there is nothing to compute."""
        if self.held or self.receiving:
            self._meet_deadlines(now)
        preempted = self._grow() if self._outgrown else False
        prefilling, prefill_tokens, prefill_pairs, stores = self._choose_prefill(
            now, admit=not preempted or not self.running
        )
        decoding = self._decoding
        if not prefilling and not decoding.size:
            return None
        return Batch(
            prefilling,
            prefill_tokens,
            prefill_pairs,
            stores,
            decoding.size,
            decoding.context_tokens,
            len(self.waiting),
            1 if prefilling or preempted else decoding.passes_until_wake(),
        )

    def complete(self, batch: Batch, passes: int, now: float) -> list[Request]:
        """Ends the pass. Returns the requests with a first token, a new block or their last."""
        block_size = self._config.block_size
        progressed = self._decoding.run(passes) if batch.decode_requests else []
        for request in progressed:
            self.cache.store(request, (request.length - 1) // block_size, batch.stores)
        for request in batch.prefilling:
            if request in self.running and request not in self._unfinished:
                self.cache.host.on_prefilled(request, request.length // block_size, batch.stores)
                request.generated_offset += 1
                progressed.append(request)
        for request in progressed:
            if request.generated == request.output_tokens:
                self._finish(request, now)
                continue
            if request.clock:
                self._decoding.schedule_wake(request)
            else:
                self._decoding.add(request)
            if request.length > request.allocated_blocks * block_size:
                self._outgrown.append(request)
        self._read_hit_rate()
        return progressed

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._config.block_size)

    def _enqueue(self, request: Request) -> None:
        self.waiting[request] = None
        self._waiting_tokens += request.length

    def _dequeue(self, request: Request) -> None:
        del self.waiting[request]
        self._waiting_tokens -= request.length

    def _stop(self, request: Request) -> None:
        del self.running[request]
        self._decoding.discard(request)
        self._unfinished.pop(request, None)

    def _finish(self, request: Request, now: float) -> None:
        self._stop(request)
        request.finished = True
        if request.handoff is Handoff.SEND:
            self.held[request] = now + self._config.hold_seconds
            self.stages.append((request, Stage.HELD))
        else:
            self.cache.release(request)

    def _grow(self) -> bool:
        """Gives a block to each request that has filled its last. True if any was preempted."""
        preemptions = self._preemptions
        for request in self._outgrown:
            while request in self.running and not self.cache.available_blocks:
                self._preempt(next(reversed(self.running)))
            if request in self.running:
                self.cache.allocate(request, 1)
        self._outgrown.clear()
        return self._preemptions > preemptions

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        self.cache.release(request)
        self._enqueue(request)
        self.waiting.move_to_end(request, last=False)
        request.preempted = True
        self._preemptions += 1

    def _choose_prefill(
        self, now: float, admit: bool
    ) -> tuple[list[Request], int, float, list[KvEvent]]:
        prefilling, pairs = [], 0.0
        stores: list[KvEvent] = []
        budget = self._config.max_prefill_tokens
        while budget:
            request = next(iter(self._unfinished), None)
            if request is None:
                request = next(iter(self.waiting), None) if admit else None
                if request is None or not self._admit(request, now):
                    break
                if request in self.receiving:
                    continue
            tokens = min(budget, request.length - request.prefilled_tokens)
            budget -= tokens
            pairs += attention_pairs(tokens, request.prefilled_tokens)
            request.prefilled_tokens += tokens
            # As in vLLM, a sibling later in this very batch can reuse these blocks.
            self.cache.store(request, request.prefilled_tokens // self._config.block_size, stores)
            if request.prefilled_tokens == request.length:
                del self._unfinished[request]
            prefilling.append(request)
        return prefilling, self._config.max_prefill_tokens - budget, pairs, stores

    def _admit(self, request: Request, now: float) -> bool:
        if len(self.running) + len(self.receiving) >= self._config.max_num_seqs:
            return False
        # The last token is always computed, since the next one is sampled from it.
        reusable_blocks = (request.length - 1) // self._config.block_size
        if not self.cache.admit(request, self._blocks_for(request.length), reusable_blocks):
            return False
        self._dequeue(request)
        reload_tokens = (
            0 if _is_transferred(request) else request.host_blocks * self._config.block_size
        )
        request.prefilled_tokens = len(request.blocks) * self._config.block_size + reload_tokens
        if not request.preempted:
            request.cached_tokens = request.prefilled_tokens
            self._hit_tokens += request.cached_tokens
            self._query_tokens += request.prompt_tokens
        if _is_transferred(request):
            self.receiving[request] = self._transfer_end(request, now)
            self.stages.append((request, Stage.RESERVED))
        elif reload_tokens:
            reload_s = self._config.timing.reload_token_ms * reload_tokens / 1000
            self._link_free_at = max(now, self._link_free_at) + reload_s / self._config.speedup
            self.receiving[request] = self._link_free_at
        else:
            self.running[request] = self._unfinished[request] = None
        return True

    def _transfer_end(self, request: Request, now: float) -> float:
        if not request.source_is_ready:
            return math.inf
        transfer_ms = self._config.timing.transfer_ms(request.prompt_tokens - request.cached_tokens)
        return now + transfer_ms / 1000 / self._config.speedup

    def _meet_deadlines(self, now: float) -> None:
        while self.held and self.held[oldest := next(iter(self.held))] <= now:
            del self.held[oldest]
            self.cache.release(oldest)
            self.stages.append((oldest, Stage.EXPIRED))
        for request in [request for request, end in self.receiving.items() if end <= now]:
            del self.receiving[request]
            self.running[request] = None
            if _is_transferred(request):
                self._decoding.add(request)
                self.stages.append((request, Stage.RECEIVED))
                tokens = request.prompt_tokens - 1
            else:
                self._unfinished[request] = None
                tokens = request.prefilled_tokens
            self.cache.store(request, tokens // self._config.block_size, self.cache.events)

    def _read_hit_rate(self) -> None:
        """The rate among the latest admissions. A pass that admits nothing leaves it standing."""
        hit_tokens, query_tokens = self._totals_at_last_rate
        if self._query_tokens > query_tokens:
            self._hit_rate = (self._hit_tokens - hit_tokens) / (self._query_tokens - query_tokens)
            self._totals_at_last_rate = (self._hit_tokens, self._query_tokens)
