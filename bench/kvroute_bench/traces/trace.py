"""A trace in memory, and the ways to shorten, shrink and pace it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kvroute_common.errors import UserError

CHUNK_TOKENS = 512


class Logged(NamedTuple):
    """A request as a client really sent it."""

    path: str
    body: dict[str, Any]


class Request(NamedTuple):
    """Has `chunks`, one small id for each run of `Trace.chunk_tokens` tokens, or else `logged`.

    Prompts share a prefix as far as their chunk ids agree. A logged request's `prompt_tokens` is 0,
    because only a tokenizer can tell.
    """

    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    chunks: tuple[int, ...] = ()
    logged: Logged | None = None
    line: int = 0
    # Turns of one conversation share a number, and each comes `delay_s` after the last one's reply.
    session: int | None = None
    delay_s: float | None = None
    # How long its reply took, where that was recorded.
    duration_s: float | None = None


@dataclass(frozen=True)
class Trace:
    """At least one request, in order of arrival. The first arrives at time 0."""

    requests: list[Request]
    chunk_tokens: int = CHUNK_TOKENS
    # Every prompt starts with the same this many tokens, whatever its chunks say.
    shared_tokens: int = 0

    @property
    def duration_s(self) -> float:
        return self.requests[-1].arrival_s

    def first(self, count: int | None) -> "Trace":
        return replace(self, requests=self.requests[:count])

    def sped_up(self, speed: float) -> "Trace":
        requests = [
            each._replace(
                arrival_s=each.arrival_s / speed,
                delay_s=each.delay_s and each.delay_s / speed,
                duration_s=each.duration_s and each.duration_s / speed,
            )
            for each in self.requests
        ]
        return replace(self, requests=requests)

    def at_rate(self, per_second: float) -> "Trace":
        """Keeps the shape of the arrivals. Requests that all came at once are spaced evenly."""
        if self.duration_s:
            return self.sped_up(per_second * self.duration_s / (len(self.requests) - 1))
        spaced = [each._replace(arrival_s=i / per_second) for i, each in enumerate(self.requests)]
        return replace(self, requests=spaced)

    def scaled_down(self, factor: int) -> "Trace":
        """Shorter prompts and outputs with the same sharing, for caches that much smaller."""
        if factor == 1:
            return self
        if self.requests[0].logged:
            raise UserError("a log of real requests cannot be scaled down")
        if self.chunk_tokens % factor:
            raise UserError(
                f"cannot scale down by {factor}: it must divide the trace's blocks of "
                f"{self.chunk_tokens} tokens"
            )
        requests = [
            each._replace(
                prompt_tokens=max(1, each.prompt_tokens // factor),
                output_tokens=max(1, round(each.output_tokens / factor)),
            )
            for each in self.requests
        ]
        return Trace(requests, self.chunk_tokens // factor, self.shared_tokens // factor)
