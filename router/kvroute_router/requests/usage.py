"""Tokens by tenant and model, by the engines' own counts, and their charge to a key's limits."""

import asyncio
import secrets
import time
from typing import Any

import msgspec

from kvroute_router.base import bodies
from kvroute_router.prompts.request import CHAT, COMPLETIONS
from kvroute_router.requests import replies, sse
from kvroute_router.requests.keys import Rates
from kvroute_router.requests.rates import Deposit, RateLimits

KINDS = ("prompt", "cached", "output")
# Without keys a client names its own tenant. Pairs of tenant and model beyond these are summed.
MAX_SERIES = 5000
OTHERS = "(others)"
# Inside a string its quotes would be escaped, so only an event with usage has this.
USAGE_MARK = b'"total_tokens"'

_ASK_AGAIN_SECONDS = 0.025
_MAX_COUNT = 1 << 40
# Older TensorRT-LLM would put usage in every event unless told not to.
_ASK = {"include_usage": True, "continuous_usage_stats": False}
_ASKING_FIELD = b'"stream_options":' + msgspec.json.encode(_ASK)


class Usage:
    """One for a router, whatever its pools."""

    def __init__(self) -> None:
        self.limits = RateLimits(secrets.token_hex(8))
        # For each tenant and model, a sum for each of KINDS.
        self.totals: dict[tuple[str, str], list[int]] = {}
        # Set when other routers should hear from `limits`.
        self.changed = asyncio.Event()

    def add(self, tenant: str, model: str, prompt: int, cached: int, output: int) -> None:
        key = (tenant, model)
        if key not in self.totals and len(self.totals) >= MAX_SERIES:
            key = (OTHERS, OTHERS)
        sums = self.totals.get(key) or self.totals.setdefault(key, [0, 0, 0])
        sums[0] += prompt
        sums[1] += cached
        sums[2] += output


class Meter:
    """One request's use. `model` is None for a request that runs no tokens."""

    def __init__(
        self,
        usage: Usage,
        tenant: str,
        model: str | None,
        rates: Rates | None,
        most_output: float,
    ) -> None:
        self._usage, self._tenant, self._model, self._rates = usage, tenant, model, rates
        self._most_output = most_output
        self.has_limits = rates is not None
        self._deposit: Deposit | None = None
        self._prompt = self._cached = self._output = 0

    async def admit(self, prompt_tokens: int) -> None:
        """Takes its share of its key's limits. Raises ApiError."""
        while self._rates and self._deposit is None:
            self._deposit = self._usage.limits.admit(
                self._rates, prompt_tokens, self._most_output, time.monotonic()
            )
            if self._deposit is None:
                await asyncio.sleep(_ASK_AGAIN_SECONDS)
            else:
                self._usage.changed.set()

    def skip_admission(self, now: float) -> None:
        """For a request that its key's limits have already let in. Its tokens still count."""
        if self._rates:
            self._deposit = Deposit(self._rates.account, int(now), 0)

    def note(self, prompt: int | None, cached: int | None, output: int | None) -> None:
        """One attempt's counts. A continued stream's prompt includes its earlier output."""
        if prompt:
            self._prompt = _sane(prompt - self._output)
            self._cached = min(_sane(cached or 0), self._prompt)
        self._output += _sane(output or 0)

    def close(self, estimated_prompt_tokens: int, now: float) -> None:
        """Only the first call counts. The estimate stands in if no engine gave a count."""
        model, self._model = self._model, None
        prompt, output = self._prompt or estimated_prompt_tokens, self._output
        if model is None:
            prompt = output = 0
        elif prompt or output:
            self._usage.add(self._tenant, model, prompt, self._cached, output)
        if (deposit := self._deposit) is not None:
            self._deposit = self._rates = None
            self._usage.limits.settle(deposit, prompt, output, now)
            self._usage.changed.set()


def _sane(count: int) -> int:
    return count if 0 <= count < _MAX_COUNT else 0


def asking_for_usage(path: str, body: dict[str, Any], raw: bytes) -> bytes | None:
    """The body that makes a stream end with its usage, or None if `raw` will do."""
    if body.get("stream") is not True or path not in (CHAT, COMPLETIONS):
        return None
    if "stream_options" not in body:
        return bodies.append(raw, _ASKING_FIELD)
    options = body["stream_options"]
    if options is None or (isinstance(options, dict) and not options.get("include_usage")):
        return bodies.edit(raw, {"stream_options": {**(options or {}), **_ASK}})
    return None


def without_usage(events: bytes) -> bytes:
    """For a client that did not ask: the event has no choices, and many would fail on that."""
    mark = events.rfind(USAGE_MARK)
    if mark < 0:
        return events
    start, end = sse.event_around(events, mark)
    event = replies.read(next(sse.payloads(events[start:end]), b""))
    is_only_usage = event.usage is not None and not event.choices and not event.is_error
    return events[:start] + events[end:] if is_only_usage else events
