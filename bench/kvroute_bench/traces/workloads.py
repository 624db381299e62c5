"""Generated workloads. Arrivals are Poisson, and the same seed gives the same trace."""

import heapq
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, count, islice
from typing import NamedTuple

from kvroute_bench.traces.trace import CHUNK_TOKENS, Request, Trace

OUTPUT_TOKENS = 200
# The first request comes this early, so that one worker holds its prefix when the rush begins.
HEAD_START_S = 1.0
DAY_S = 2 * 3600.0
CODING_SYSTEM_TOKENS = 12_288
CODING_CONTEXT_TOKENS = 200_000


class _Source:
    """The randomness and the fresh chunk ids of one trace."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._ids = count()

    def chunks(self, tokens: int) -> tuple[int, ...]:
        return tuple(islice(self._ids, tokens // CHUNK_TOKENS))

    def arrivals(self, per_second: float) -> Iterator[float]:
        yield 0.0
        yield from accumulate(
            (self.random.expovariate(per_second) for _ in count()), initial=HEAD_START_S
        )


def _request(arrival_s: float, chunks: tuple[int, ...]) -> Request:
    return Request(arrival_s, len(chunks) * CHUNK_TOKENS, OUTPUT_TOKENS, chunks)


def _shared_prefixes(
    source: _Source, *, prefixes: int, skew: float, own_tokens: int, per_second: float
) -> Iterator[Request]:
    choices = [source.chunks(8192) for _ in range(prefixes)] or [()]
    weights = list(accumulate(rank**-skew for rank in range(1, len(choices) + 1)))
    for arrival_s in source.arrivals(per_second):
        [prefix] = source.random.choices(choices, cum_weights=weights)
        yield _request(arrival_s, prefix + source.chunks(own_tokens))


def _conversations(
    source: _Source, starts_s: Iterator[float], *, opening_tokens: int, turns: int, pause_s: float
) -> Iterator[Request]:
    """Each turn repeats the conversation so far, which begins with one of four system prompts."""
    system_prompts = [source.chunks(1024) for _ in range(4)]
    due: list[Request] = []
    for start_s in starts_s:
        while due and due[0].arrival_s <= start_s:
            yield heapq.heappop(due)
        opening = source.chunks(round(opening_tokens * source.random.uniform(0.5, 1.5)))
        chunks, arrival_s = source.random.choice(system_prompts) + opening, start_s
        for _ in range(source.random.randint(1, 2 * turns - 1)):
            heapq.heappush(due, _request(arrival_s, chunks))
            chunks += source.chunks(CHUNK_TOKENS)
            arrival_s += pause_s * source.random.uniform(0.5, 1.5)
    yield from sorted(due)


def _chat(source: _Source) -> Iterator[Request]:
    return _conversations(source, source.arrivals(5), opening_tokens=6144, turns=5, pause_s=8)


def _agents(source: _Source) -> Iterator[Request]:
    return _conversations(source, source.arrivals(0.5), opening_tokens=32768, turns=8, pause_s=20)


def _day(source: _Source) -> Iterator[Request]:
    """Chat that swells from a tenth of its peak and ebbs again, a day squeezed into DAY_S."""

    def starts_s() -> Iterator[float]:
        for start_s in source.arrivals(1.25):
            if start_s > DAY_S:
                return
            share_of_peak = 0.55 - 0.45 * math.cos(2 * math.pi * start_s / DAY_S)
            if start_s == 0 or source.random.random() < share_of_peak:
                yield start_s

    return _conversations(source, starts_s(), opening_tokens=32768, turns=4, pause_s=30)


def _long(source: _Source) -> Iterator[Request]:
    for arrival_s in source.arrivals(4):
        yield _request(arrival_s, source.chunks(source.random.randint(16384, 49152)))


def _coding(source: _Source) -> Iterator[Request]:
    system_prompt = source.chunks(CODING_SYSTEM_TOKENS)
    due: list[Request] = []
    for session, start_s in enumerate(source.arrivals(0.01)):
        while due and due[0].arrival_s <= start_s:
            yield heapq.heappop(due)
        for turn in _coding_session(source, system_prompt, start_s):
            heapq.heappush(due, turn._replace(session=session))


def _coding_session(
    source: _Source, system_prompt: tuple[int, ...], arrival_s: float
) -> Iterator[Request]:
    """The medians and spreads follow 306 recorded Claude Code sessions."""
    chance = source.random.random

    def around(median: float, spread: float) -> float:
        return source.random.lognormvariate(math.log(median), spread)

    # Four in ten resume an earlier conversation.
    own_tokens = around(75_000, 0.45) if chance() < 0.42 else around(7000, 0.4)
    tokens = min(CODING_SYSTEM_TOKENS + round(own_tokens), CODING_CONTEXT_TOKENS)
    whole_chunks, delay_s = system_prompt, 0.0
    for _ in range(math.ceil(around(46, 0.95))):
        whole_chunks += source.chunks(tokens - len(whole_chunks) * CHUNK_TOKENS)
        chunks = whole_chunks + (source.chunks(CHUNK_TOKENS) if tokens % CHUNK_TOKENS else ())
        output_tokens = min(round(50 + around(170, 1.3)), 16_000)
        ends_turn = chance() < 0.13
        yield Request(arrival_s, tokens, output_tokens, chunks, delay_s=delay_s)
        # A person answers the end of a turn, and a tool any other reply.
        delay_s = min(around(107, 1.7) if ends_turn else 3 + around(5.5, 1.9), 300.0)
        # On a schedule, a reply is taken to need a second and 10 ms a token.
        arrival_s += 1 + output_tokens / 100 + delay_s
        tokens += round(100 + around(600, 1.38))
        if tokens > min(around(190_000, 0.1), CODING_CONTEXT_TOKENS):
            # The agent replaces its history with a summary.
            tokens = CODING_SYSTEM_TOKENS + round(around(45_000, 0.3))
            whole_chunks = system_prompt
        elif chance() < 0.011:
            # Something early in the prompt was edited.
            whole_chunks = system_prompt


class Workload(NamedTuple):
    summary: str
    requests: Callable[[_Source], Iterator[Request]]
    # None runs until the workload ends by itself.
    default_count: int | None = 6000


WORKLOADS = {
    "hot": Workload(
        "one 8,192-token prefix + 512 tokens, 40 a second",
        partial(_shared_prefixes, prefixes=1, skew=0, own_tokens=512, per_second=40),
    ),
    "zipf": Workload(
        "300 such prefixes, a few of them popular, + 1,024 tokens, 30 a second",
        partial(_shared_prefixes, prefixes=300, skew=1, own_tokens=1024, per_second=30),
    ),
    "groups": Workload(
        "300 such prefixes, equally popular, + 1,024 tokens, 25 a second",
        partial(_shared_prefixes, prefixes=300, skew=0, own_tokens=1024, per_second=25),
    ),
    "none": Workload(
        "2,048 unshared tokens, 40 a second",
        partial(_shared_prefixes, prefixes=0, skew=0, own_tokens=2048, per_second=40),
    ),
    "chat": Workload("conversations of about 5 turns and 8,000 tokens, 25 a second", _chat),
    "agents": Workload("sessions of about 8 turns and 36,000 tokens, 4 a second", _agents, 3000),
    "coding": Workload(
        "coding agents' sessions of about 50 turns and 90,000 tokens, for --users", _coding, 20_000
    ),
    "long": Workload("16,384 to 49,152 unshared tokens, 4 a second", _long, 1000),
    "day": Workload("long conversations over a day's rise and fall, in two hours", _day, None),
}


def generate(name: str, request_count: int | None = None, seed: int = 0) -> Trace:
    workload = WORKLOADS[name]
    requests = workload.requests(_Source(seed))
    return Trace(list(islice(requests, request_count or workload.default_count)))
