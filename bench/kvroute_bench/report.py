"""What a run measured, as a table or as JSON. `bench`, `simulate` and `demo` share it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from kvroute_bench.traces.users import Crowd

# Failures are grouped by their message; further kinds are counted as "other".
MAX_ERROR_KINDS = 10
QUICK_TTFT_MS = 1000


class Summary(msgspec.Struct, kw_only=True):
    """Latencies are those of the requests that succeeded. None means not measured."""

    requests: int
    failed: int
    errors: dict[str, int]
    duration_s: float
    # Cached prompt tokens over all prompt tokens, by the engines' own count.
    hit_rate: float | None
    ttft_mean_ms: float | None
    ttft_p50_ms: float | None
    ttft_p90_ms: float | None
    ttft_p99_ms: float | None
    ttft_max_ms: float | None = None
    itl_mean_ms: float | None
    itl_p50_ms: float | None
    itl_p99_ms: float | None
    # The most uncached prompt tokens that any worker took, over the workers' mean.
    imbalance: float | None
    requests_by_worker: dict[str, int]
    # Only from a closed loop. A quick turn had its first token within QUICK_TTFT_MS.
    users: int | msgspec.UnsetType = msgspec.UNSET
    turns_per_minute: float | msgspec.UnsetType = msgspec.UNSET
    quick_turns_per_minute: float | msgspec.UnsetType = msgspec.UNSET
    # Only from a simulation. `workers` is a count, or prefill and decode counts as in "2+6".
    workers: str | msgspec.UnsetType = msgspec.UNSET
    speed: float | msgspec.UnsetType = msgspec.UNSET
    pooled_lru_hit_rate: float | msgspec.UnsetType = msgspec.UNSET
    gpu_hours: float | msgspec.UnsetType = msgspec.UNSET
    # Only from a live run: how far the client fell behind the trace.
    send_lag_max_ms: float | msgspec.UnsetType = msgspec.UNSET


class _Latencies(Counter[float]):
    """Counts by milliseconds, to a hundredth, so that millions of tokens take little memory."""

    def add(self, seconds: float, count: int) -> None:
        if count:
            self[round(seconds * 100_000) / 100] += count

    def mean_p50_p90_p99_ms(self) -> list[float | None]:
        if not self:
            return [None] * 4
        values, counts = list(self), list(self.values())
        percentiles = np.percentile(values, [50, 90, 99], weights=counts, method="inverted_cdf")
        return [round(float(ms), 2) for ms in (np.average(values, weights=counts), *percentiles)]


class Tally:
    """Collects a run's measurements."""

    def __init__(self) -> None:
        self._ttfts = _Latencies()
        self._token_gaps = _Latencies()
        self._errors: Counter[str] = Counter()
        self._prompt_tokens = 0
        self._cached_tokens: int | None = None
        self._requests_by_worker: Counter[str] = Counter()
        self._uncached_by_worker: Counter[str] = Counter()

    def end_warm_up(self) -> None:
        """Forgets everything so far but failures."""
        self._ttfts.clear()
        self._token_gaps.clear()
        self._prompt_tokens, self._cached_tokens = 0, None
        for by_worker in (self._requests_by_worker, self._uncached_by_worker):
            by_worker.subtract(by_worker.copy())

    def expect_worker(self, worker: str) -> None:
        """Counts the worker in the balance even if it gets no request."""
        self._requests_by_worker[worker] += 0
        self._uncached_by_worker[worker] += 0

    def token_gap(self, seconds: float, count: int = 1) -> None:
        self._token_gaps.add(seconds, count)

    def served(
        self, ttft_s: float, prompt_tokens: int, cached_tokens: int | None, worker: str | None
    ) -> None:
        self._ttfts.add(ttft_s, 1)
        self._prompt_tokens += prompt_tokens
        if cached_tokens is not None:
            self._cached_tokens = (self._cached_tokens or 0) + cached_tokens
        if worker is not None:
            self._requests_by_worker[worker] += 1
            self._uncached_by_worker[worker] += prompt_tokens - (cached_tokens or 0)

    def failed(self, reason: str) -> None:
        is_listed = reason in self._errors or len(self._errors) < MAX_ERROR_KINDS
        self._errors[reason if is_listed else "other"] += 1

    def crowd_summary(self, crowd: Crowd, unfinished_ttfts_s: Iterable[float]) -> Summary:
        """Turns that the end cut short count in TTFT with their wait, so none can hide there."""
        minutes = (crowd.seconds - crowd.warm_up_s) / 60
        turns = self._ttfts.total()
        quick = sum(count for ms, count in self._ttfts.items() if ms <= QUICK_TTFT_MS)
        for ttft_s in unfinished_ttfts_s:
            self._ttfts.add(ttft_s, 1)
        summary = self.summary(crowd.seconds)
        summary.requests = turns + summary.failed
        summary.users = crowd.users
        summary.turns_per_minute = round(turns / minutes, 2)
        summary.quick_turns_per_minute = round(quick / minutes, 2)
        return summary

    def summary(self, duration_s: float) -> Summary:
        ttft_mean, ttft_p50, ttft_p90, ttft_p99 = self._ttfts.mean_p50_p90_p99_ms()
        itl_mean, itl_p50, _, itl_p99 = self._token_gaps.mean_p50_p90_p99_ms()
        work = self._uncached_by_worker
        return Summary(
            requests=self._ttfts.total() + self._errors.total(),
            failed=self._errors.total(),
            errors=dict(self._errors.most_common()),
            duration_s=round(duration_s, 2),
            hit_rate=_ratio(self._cached_tokens, self._prompt_tokens),
            ttft_mean_ms=ttft_mean,
            ttft_p50_ms=ttft_p50,
            ttft_p90_ms=ttft_p90,
            ttft_p99_ms=ttft_p99,
            ttft_max_ms=max(self._ttfts, default=None),
            itl_mean_ms=itl_mean,
            itl_p50_ms=itl_p50,
            itl_p99_ms=itl_p99,
            imbalance=_ratio(max(work.values(), default=0) * len(work), work.total()),
            requests_by_worker=dict(self._requests_by_worker),
        )


def _ratio(part: int | None, whole: int) -> float | None:
    return round(part / whole, 4) if part is not None and whole else None


def _milliseconds(value: float) -> str:
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "turns_per_minute": ("turns/min", "{:,.1f}".format),
    "quick_turns_per_minute": ("within 1 s", "{:,.1f}".format),
    "hit_rate": ("hit rate", "{:.1%}".format),
    "pooled_lru_hit_rate": ("pooled LRU", "{:.1%}".format),
    "ttft_mean_ms": ("TTFT mean", _milliseconds),
    "ttft_p50_ms": ("p50", _milliseconds),
    "ttft_p90_ms": ("p90", _milliseconds),
    "ttft_p99_ms": ("p99", _milliseconds),
    "itl_mean_ms": ("ITL mean", _milliseconds),
    "itl_p99_ms": ("p99", _milliseconds),
    "imbalance": ("imbalance", "{:.2f}".format),
    "gpu_hours": ("GPU-hours", "{:,.2f}".format),
    "failed": ("failed", "{:,}".format),
}


def format_table(summaries: Mapping[str, Summary]) -> str:
    """One row a run. Columns that no run measured are left out."""
    columns = [["", *summaries]]
    for field, (title, show) in _COLUMNS.items():
        values = [getattr(summary, field) for summary in summaries.values()]
        cells = [show(value) if isinstance(value, int | float) else "-" for value in values]
        if set(cells) != {"-"}:
            columns.append([title, *cells])
    lines = aligned(columns)
    lines.append("Times are in ms. TTFT is time to first token, and ITL inter-token latency.")
    for name, summary in summaries.items():
        lines += [f"{name}: {count:,} failed: {why}" for why, count in summary.errors.items()]
    return "\n".join(lines)


def aligned(columns: list[list[str]]) -> list[str]:
    """A table's lines, with the first column to the left and the others to the right."""
    padded = [
        [(str.rjust if position else str.ljust)(cell, max(map(len, column))) for cell in column]
        for position, column in enumerate(columns)
    ]
    return ["  ".join(row) for row in zip(*padded, strict=True)]


def format_json(results: Any) -> str:
    """`results` is a Summary, or any nest of dicts and lists of them."""
    return msgspec.json.format(msgspec.json.encode(results)).decode()
