"""Runs the engine against the event loop's clock, and wakes the requests that wait on it."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvroute_common.wire import Load
from kvroute_mocker.core import (
    Engine,
    EngineConfig,
    KvEvent,
    Listener,
    PassMetrics,
    Request,
    Stage,
)
from kvroute_mocker.errors import ApiError
from kvroute_mocker.generation import Choice, Generation

MAX_SAMPLES = 100_000
MAX_REQUESTS = 65_536


class Sample(NamedTuple):
    """One sequence, as the engine measured it. Time is on the wall clock, after the speed-up."""

    prompt_tokens: int
    cached_tokens: int
    ttft_seconds: float


class RankTotals:
    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.passes = 0
        self.last_pass = PassMetrics(0, 0, 0, 0, 0, 0.0)
        self.finish_reasons: Counter[str] = Counter()


class Observer:
    """What an engine reports to the outside. By default it goes nowhere."""

    def on_events(self, rank: int, events: Sequence[KvEvent]) -> None:
        pass

    def on_load(self, rank: int, load: Load) -> None:
        pass

    def on_first_token(self, rank: int, seconds: float) -> None:
        pass


class Driver(Listener):
    def __init__(self, config: EngineConfig, observer: Observer | None = None) -> None:
        self._observer = observer or Observer()
        self.engine = Engine(config, self)
        self.generations: set[Generation] = set()
        # Those with a first token, which every pass wakes, and those that still wait for one.
        self.streams: set[Generation] = set()
        self._waiting_streams: set[Generation] = set()
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.totals = [RankTotals() for _ in range(config.dp_size)]
        self._latest = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._next_rank = 0

    def least_loaded_rank(self) -> int:
        ranks = self.engine.ranks
        self._next_rank = (self._next_rank + 1) % len(ranks)
        in_turn: list[int] = [*range(self._next_rank, len(ranks)), *range(self._next_rank)]
        busy = [len(scheduler.waiting) + len(scheduler.running) for scheduler in ranks]
        fewest = min(busy)
        return next(rank for rank in in_turn if busy[rank] == fewest)

    def submit(self, generation: Generation, stream: bool) -> None:
        if len(self.generations) >= MAX_REQUESTS:
            raise ApiError(503, f"The engine already has {MAX_REQUESTS} requests.")
        generation.submitted_at = now = self._now()
        self.generations.add(generation)
        if stream:
            self._waiting_streams.add(generation)
        for choice in generation.choices:
            self.engine.submit(choice.request, now)
        self._set_timer()

    def end(self, generation: Generation, error: ApiError | None = None) -> None:
        """Frees all that is left of it. Whoever still waits on it gets `error`."""
        generation.error = generation.error or error or ApiError(500, "The request was aborted.")
        self.generations.discard(generation)
        self.streams.discard(generation)
        self._waiting_streams.discard(generation)
        self._command(self.engine.cancel, generation)
        generation.notify()

    def source_ready(self, generation: Generation) -> None:
        self._command(self.engine.source_ready, generation)

    def renew_hold(self, generation: Generation) -> None:
        self._command(self.engine.renew_hold, generation)

    def reset_cache(self, keeps_host: bool = False) -> bool:
        succeeded = self.engine.reset_cache(self._now(), keeps_host)
        self._set_timer()
        return succeeded

    def close(self) -> None:
        for generation in list(self.generations):
            self.end(generation)
        self.engine.close(self._now())
        self._set_timer()

    def kv_events(self, rank: int, events: Sequence[KvEvent], now: float) -> None:
        self._observer.on_events(rank, events)

    def output(self, request: Request, now: float) -> None:
        choice: Choice = request.context
        totals = self.totals[request.rank]
        if request.generated == 1:
            ttft_seconds = now - choice.generation.submitted_at
            self.samples.append(Sample(request.prompt_tokens, request.cached_tokens, ttft_seconds))
            totals.prompt_tokens += request.prompt_tokens
            self._observer.on_first_token(request.rank, ttft_seconds)
            if choice.generation in self._waiting_streams:
                self._waiting_streams.remove(choice.generation)
                self.streams.add(choice.generation)
                choice.generation.notify()
        if request.finished:
            totals.generated_tokens += request.output_tokens
            totals.finish_reasons[choice.answer.finish_reason] += 1
            choice.generation.notify()

    def stage(self, request: Request, stage: Stage, now: float) -> None:
        choice: Choice = request.context
        if stage is Stage.EXPIRED:
            self.end(choice.generation, ApiError(500, "The held KV blocks expired."))
        elif stage is Stage.RECEIVED:
            choice.received = True
            choice.generation.notify()

    def load(self, rank: int, load: Load, now: float) -> None:
        self._observer.on_load(rank, load)

    def pass_done(self, rank: int, metrics: PassMetrics, now: float) -> None:
        self.totals[rank].passes += metrics.passes
        self.totals[rank].last_pass = metrics
        for generation in self.streams:
            generation.notify()

    def _command(self, command: Callable[[Request, float], object], generation: Generation) -> None:
        now = self._now()
        for choice in generation.choices:
            command(choice.request, now)
        self._set_timer()

    def _now(self) -> float:
        self._latest = max(self._latest, time.monotonic())
        return self._latest

    def _set_timer(self) -> None:
        if self.engine.wake_at == self._timer_at:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_at = self.engine.wake_at
        if self._timer_at != math.inf:
            delay_seconds = max(0.0, self._timer_at - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(delay_seconds, self._wake)

    def _wake(self) -> None:
        # The loop rounds to milliseconds, so a timer can be a little early.
        self._latest = max(self._latest, self._timer_at)
        self._timer, self._timer_at = None, math.inf
        self.engine.advance(self._now())
        self._set_timer()
