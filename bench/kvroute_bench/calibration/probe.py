"""Times an engine in rounds, each with every kind of point, so that a busy spell spoils few."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from kvroute_bench.calibration.fit import Decode, Point, Prefill
from kvroute_bench.live.bodies import TOKEN_IDS
from kvroute_bench.live.endpoint import Endpoint
from kvroute_bench.live.stream import RequestFailed, StreamReader
from kvroute_common.errors import UserError

SHORTEST_TOKENS = 64
LONGEST_TOKENS = 131_072
MIN_ROUNDS, MAX_ROUNDS = 3, 9
_MIN_SIZES = 4
# An answer is long enough to take about _DECODE_SECONDS, within these bounds.
_FEWEST_OUTPUT_TOKENS, _MOST_OUTPUT_TOKENS = 16, 96
_DECODE_SECONDS = 0.5
_BATCHES = (4, 16)
# The longest prompt may take about this share of the whole time.
_LONGEST_SHARE = 1 / 20


class _Reply(NamedTuple):
    sent_at: float
    first_token_at: float
    ended_at: float
    cached_tokens: int | None

    @property
    def ttft_s(self) -> float:
        return self.first_token_at - self.sent_at


class Probe:
    def __init__(self, endpoint: Endpoint, seconds: float, on_reply: Callable[[], None]) -> None:
        self.rounds = 0
        self._endpoint = endpoint
        self._seconds = seconds
        self._on_reply = on_reply
        self._timings_ms: dict[Point, list[float]] = defaultdict(list)
        self._sizes: list[int] = []
        self._output_tokens = _FEWEST_OUTPUT_TOKENS

    async def measure(self) -> dict[Point, float]:
        """Raises RequestFailed. It runs MIN_ROUNDS, however long they take."""
        ends_at = time.perf_counter() + self._seconds
        # An engine's first request compiles kernels and fills pools.
        first = await self._ask(_fresh(SHORTEST_TOKENS), _FEWEST_OUTPUT_TOKENS)
        pass_s = (first.ended_at - first.first_token_at) / _FEWEST_OUTPUT_TOKENS
        tokens = min(round(_DECODE_SECONDS / pass_s), _MOST_OUTPUT_TOKENS)
        self._output_tokens = max(tokens, _FEWEST_OUTPUT_TOKENS)
        round_s = 0.0
        while self.rounds < MIN_ROUNDS or (
            self.rounds < MAX_ROUNDS and time.perf_counter() + round_s < ends_at
        ):
            started_at = time.perf_counter()
            await self._round()
            round_s = time.perf_counter() - started_at
            self.rounds += 1
        return {point: point.typical_ms(times) for point, times in self._timings_ms.items()}

    async def _round(self) -> None:
        longest = await (self._climb() if self._sizes else self._find_sizes())
        # Longest first, because a small cache loses that prompt's tail to the next.
        for context in (len(longest) * 3 // 4, len(longest) // 2, len(longest) // 4):
            await self._on_top_of(longest[: context - context % SHORTEST_TOKENS])
        await self._decode([_fresh(SHORTEST_TOKENS)])
        for requests in _BATCHES:
            await self._decode([_fresh(SHORTEST_TOKENS) for _ in range(requests)])
        for size in (len(longest) // 20, len(longest) // 6, len(longest) * 3 // 8):
            await self._prefill(_fresh(size), 0, is_check=True)

    async def _climb(self) -> list[int]:
        for size in self._sizes:
            await self._prefill(prompt := _fresh(size), 0)
        return prompt

    async def _find_sizes(self) -> list[int]:
        """Doubles the prompt until it is refused or slow. Returns the last one."""
        longest: list[int] = []
        for size in _doublings(self._endpoint.model.max_model_len):
            try:
                reply = await self._prefill(prompt := _fresh(size), 0)
            except RequestFailed as error:
                if error.retry_after_s is None and len(self._sizes) >= _MIN_SIZES:
                    break
                raise
            self._sizes.append(size)
            longest = prompt
            if len(self._sizes) >= _MIN_SIZES and 2 * reply.ttft_s > self._seconds * _LONGEST_SHARE:
                break
        if len(self._sizes) < _MIN_SIZES:
            raise UserError("the model's context is too short to measure")
        return longest

    async def _on_top_of(self, context: list[int]) -> None:
        # This also puts the context back in the cache, should it have left.
        await self._decode([context])
        for new_tokens in (self._sizes[-1] // 64, self._sizes[-1] // 8):
            await self._prefill(context + _fresh(max(new_tokens, SHORTEST_TOKENS)), len(context))

    async def _prefill(self, prompt: list[int], repeated: int, is_check: bool = False) -> _Reply:
        reply = await self._ask(prompt, 1)
        cached = reply.cached_tokens
        if cached is None:
            cached = repeated if repeated and self._seems_cached(reply, len(prompt)) else 0
        self._timings_ms[Prefill(cached, len(prompt) - cached, is_check)].append(
            1000 * reply.ttft_s
        )
        return reply

    def _seems_cached(self, reply: _Reply, tokens: int) -> bool:
        """For an engine that does not say: whether it beat a new prompt that is no longer."""
        size = max((size for size in self._sizes if size <= tokens), default=SHORTEST_TOKENS)
        return 1000 * reply.ttft_s < min(self._timings_ms[Prefill(0, size)])

    async def _decode(self, prompts: list[list[int]]) -> None:
        tokens = self._output_tokens
        replies = await asyncio.gather(*(self._ask(prompt, tokens) for prompt in prompts))
        last = max(replies, key=lambda reply: reply.first_token_at)
        span_s = last.ended_at - last.first_token_at
        # Otherwise the engine's batch is smaller than this one, or the stream came in one piece.
        if min(reply.ended_at for reply in replies) - last.first_token_at <= 0.8 * span_s:
            return
        pass_s = span_s / (tokens - 1)
        context_tokens = sum(len(prompt) + tokens // 2 for prompt in prompts)
        self._timings_ms[Decode(len(prompts), context_tokens)].append(1000 * pass_s)

    async def _ask(self, prompt: list[int], output_tokens: int) -> _Reply:
        body = {
            "model": self._endpoint.model.id,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        encoded, reader = msgspec.json.encode(body), StreamReader(lambda gap_s: None)
        sent_at = time.perf_counter()
        await self._endpoint.stream("/v1/completions", encoded, reader)
        ended_at = time.perf_counter()
        self._on_reply()
        return _Reply(sent_at, reader.first_token_at(), ended_at, reader.cached_tokens)


def _fresh(tokens: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=tokens)


def _doublings(max_model_len: int | None) -> Iterator[int]:
    longest = min(max_model_len or LONGEST_TOKENS, LONGEST_TOKENS) - SHORTEST_TOKENS
    size = SHORTEST_TOKENS
    while size < longest:
        yield size
        size *= 2
    yield longest
