"""An engine's DP ranks, stepping together, and the order in which their effects become visible.

- A pass announces its evictions at its start, and its stores, outputs and load at its completion.
- A command returns at once. When no pass is running, its effects are announced before it returns.
  In mid-pass they wait for the completion, whose own events go first and whose load stands.
  Only a cancel that empties its rank shows in the load at once.
- Nothing that the listener raises leaves a pass unfinished.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ParamSpec

from kvroute_common.wire import Load
from kvroute_mocker.core.config import EngineConfig
from kvroute_mocker.core.events import KvEvent, PassMetrics, Stage
from kvroute_mocker.core.request import Request
from kvroute_mocker.core.scheduler import Batch, Scheduler

log = logging.getLogger(__name__)
P = ParamSpec("P")


class Listener:
    """Override what you need. A callback may give the engine commands, but not advance it."""

    def kv_events(self, rank: int, events: Sequence[KvEvent], now: float) -> None:
        pass

    def output(self, request: Request, now: float) -> None:
        """At a request's first token, each block it fills, and its end. Raising cancels it."""

    def stage(self, request: Request, stage: Stage, now: float) -> None:
        pass

    def load(self, rank: int, load: Load, now: float) -> None:
        pass

    def pass_done(self, rank: int, metrics: PassMetrics, now: float) -> None:
        pass


@dataclass(slots=True)
class _Step:
    """One pass, or several identical decode passes."""

    batches: list[tuple[int, Batch]]
    started_at: float
    passes: int
    ends_at: float = math.inf


class Engine:
    """Call `advance(wake_at)` at `wake_at`, which every call may change. Time never goes back."""

    def __init__(self, config: EngineConfig, listener: Listener) -> None:
        self.config = config
        self.ranks = [Scheduler(config, rank) for rank in range(config.dp_size)]
        # As last announced.
        self.loads = [scheduler.load() for scheduler in self.ranks]
        self.wake_at = math.inf
        self._listener = listener
        self._step: _Step | None = None
        self._advancing = False

    def submit(self, request: Request, now: float) -> None:
        """Raises ValueError for a request that could never run."""
        if not 0 <= request.rank < len(self.ranks):
            raise ValueError(f"rank {request.rank} is out of range [0, {len(self.ranks)})")
        if request.prompt_tokens < 1 or request.output_tokens < 1:
            raise ValueError("a request needs a prompt token and an output token")
        tokens = request.prompt_tokens + request.output_tokens
        if tokens > self.config.capacity_blocks * self.config.block_size:
            raise ValueError(f"{tokens} tokens cannot fit a cache of {self.config.cache_tokens}")
        self._catch_up(now)
        self.ranks[request.rank].submit(request, now)
        self._commanded(request.rank, now)

    def cancel(self, request: Request, now: float) -> bool:
        """Ends a request or releases its held blocks. False if there was nothing left of it."""
        self._catch_up(now)
        scheduler = self.ranks[request.rank]
        if not scheduler.cancel(request):
            return False
        if self._step and scheduler.is_empty:
            self._announce_load(request.rank, now)
        self._commanded(request.rank, now)
        return True

    def source_ready(self, request: Request, now: float) -> None:
        """The prefill side has the KV for which `request` waits, so the transfer can start."""
        self._catch_up(now)
        self.ranks[request.rank].source_ready(request, now)
        self._commanded(request.rank, now)

    def renew_hold(self, request: Request, now: float) -> None:
        """Restarts the timeout of `request`'s held blocks."""
        self._catch_up(now)
        self.ranks[request.rank].renew_hold(request, now)

    def reset_cache(self, now: float, keeps_host: bool = False) -> bool:
        """Empties every rank's cache, or none if any block is in use."""
        self._catch_up(now)
        if any(scheduler.cache.used_blocks for scheduler in self.ranks):
            return False
        for rank, scheduler in enumerate(self.ranks):
            scheduler.cache.clear(keeps_host)
            self._commanded(rank, now)
        return True

    def close(self, now: float) -> None:
        """Cancels everything, and ends the pass in progress without waiting for it."""
        self._catch_up(now)
        for scheduler in self.ranks:
            for request in scheduler.requests:
                self.cancel(request, now)
        if self._step:
            self._complete(self._step, now)
        self.wake_at = math.inf

    def advance(self, now: float) -> None:
        """Does all that is due by `now`, each thing at its own time. Infinity runs to the end."""
        self._advancing = True
        try:
            while self.wake_at <= now and self.wake_at != math.inf:
                due = self.wake_at
                if self._step:
                    self._complete(self._step, due)
                self._start(due)
        finally:
            self._advancing = False

    def _catch_up(self, now: float) -> None:
        if self.wake_at < now and not self._advancing:
            self.advance(math.nextafter(now, -math.inf))

    def _commanded(self, rank: int, now: float) -> None:
        if self._step is None:
            self.wake_at = now
            self._announce_changes(rank, now)
            self._announce_load(rank, now)
        elif self._step.passes > 1 and now < self._step.ends_at:
            self._cut(self._step, now)

    def _start(self, now: float) -> None:
        batches = []
        passes, deadline = 2**62, now + self.config.max_step_seconds
        for rank, scheduler in enumerate(self.ranks):
            if batch := scheduler.plan(now):
                batches.append((rank, batch))
                passes = min(passes, batch.repeatable)
            deadline = min(deadline, scheduler.next_deadline())
        if batches:
            self._step = step = _Step(batches, now, passes)
            self.wake_at = step.ends_at = self._end_of(step, passes)
            if passes > 1 and deadline < step.ends_at:
                self._cut(step, deadline)
        else:
            self.wake_at = min(scheduler.next_deadline() for scheduler in self.ranks)
        for rank in range(len(self.ranks)):
            self._announce_changes(rank, now)
            if not batches:
                self._announce_load(rank, now)

    def _end_of(self, step: _Step, passes: int) -> float:
        timing = self.config.timing
        slowest_ms = 0.0
        for _, batch in step.batches:
            prefill_ms = timing.prefill_ms(batch.prefill_tokens, batch.prefill_pairs)
            decode_ms = timing.decode_ms(batch.decode_requests, batch.context_tokens, passes)
            slowest_ms = max(slowest_ms, prefill_ms + decode_ms)
        return step.started_at + (passes * timing.pass_ms + slowest_ms) / 1000 / self.config.speedup

    def _cut(self, step: _Step, time: float) -> None:
        """Ends the step with the pass that is running at `time`."""
        counts = range(step.passes)
        step.passes = bisect_left(counts, time, lo=1, key=lambda n: self._end_of(step, n))
        self.wake_at = step.ends_at = self._end_of(step, step.passes)

    def _complete(self, step: _Step, now: float) -> None:
        try:
            # Every rank completes before any callback can give it a command.
            progress = [
                self.ranks[rank].complete(batch, step.passes, now) for rank, batch in step.batches
            ]
            for (rank, batch), progressed in zip(step.batches, progress, strict=True):
                if batch.stores:
                    self._announce_events(rank, batch.stores, now)
                for request in progressed:
                    self._deliver(request, now)
                metrics = PassMetrics(
                    step.passes,
                    batch.prefill_tokens,
                    batch.decode_requests * step.passes,
                    batch.decode_requests + len(batch.prefilling),
                    batch.queued_requests,
                    now - step.started_at,
                )
                self._tell(self._listener.pass_done, rank, metrics, now)
        finally:
            self._step = None
        for rank in range(len(self.ranks)):
            self._announce_changes(rank, now)
            self._announce_load(rank, now)

    def _deliver(self, request: Request, now: float) -> None:
        if not request.finished and request not in self.ranks[request.rank].running:
            return
        try:
            self._listener.output(request, now)
        except Exception as error:
            log.warning("cancelled a request whose output cannot be delivered: %r", error)
            self.ranks[request.rank].cancel(request)

    def _announce_changes(self, rank: int, now: float) -> None:
        scheduler = self.ranks[rank]
        if scheduler.cache.events:
            self._announce_events(rank, scheduler.cache.take_events(), now)
        if scheduler.stages:
            stages, scheduler.stages = scheduler.stages, []
            for request, stage in stages:
                self._tell(self._listener.stage, request, stage, now)

    def _announce_events(self, rank: int, events: list[KvEvent], now: float) -> None:
        own = [event for event in events if event.rank == rank]
        if len(own) < len(events):
            log.warning(
                "rank %d dropped %d KV events of another rank", rank, len(events) - len(own)
            )
        if own:
            self._tell(self._listener.kv_events, rank, own, now)

    def _announce_load(self, rank: int, now: float) -> None:
        load = self.ranks[rank].load()
        if load != self.loads[rank]:
            self.loads[rank] = load
            self._tell(self._listener.load, rank, load, now)

    def _tell(self, callback: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            callback(*args, **kwargs)
        except Exception:
            log.warning("the engine's listener failed", exc_info=True)
