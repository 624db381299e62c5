"""Compares what the router predicted with what engines did."""

from collections import deque
from typing import Literal, get_args

from kvroute_router.base.metrics import Metrics

# tokenized: the prompt could be tokenized at all.
# prompt_length, cached_tokens: our figure equals the one in the engine's usage.
# blocks_reported: the engine's events named the blocks that we hashed. It needs no usage, so it
# also covers streams that ask for none.
Check = Literal["tokenized", "prompt_length", "cached_tokens", "blocks_reported"]

WINDOW_SAMPLES = 20
MIN_DISAGREEMENTS = 4
# A check fails below the first share and recovers at the second. Evictions and concurrent
# requests make some hit predictions wrong on a healthy pool, so that check is lenient.
THRESHOLDS: dict[Check, tuple[float, float]] = {
    "tokenized": (0.8, 0.95),
    "prompt_length": (0.8, 0.95),
    "cached_tokens": (0.4, 0.7),
    "blocks_reported": (0.5, 0.8),
}


class SelfCheck:
    def __init__(self, metrics: Metrics) -> None:
        self.failing: set[Check] = set()
        self._samples: dict[Check, deque[bool]] = {
            check: deque(maxlen=WINDOW_SAMPLES) for check in get_args(Check)
        }
        self._counters = {
            (check, agrees): metrics.self_checks.labels(check, "agree" if agrees else "disagree")
            for check in self._samples
            for agrees in (True, False)
        }

    def record(self, check: Check, agrees: bool) -> None:
        self._counters[check, agrees].inc()
        samples = self._samples[check]
        samples.append(agrees)
        fails_below, recovers_at = THRESHOLDS[check]
        if not agrees:
            disagreements = samples.count(False)
            if (
                disagreements >= MIN_DISAGREEMENTS
                and 1 - disagreements / len(samples) < fails_below
            ):
                self.failing.add(check)
        elif check in self.failing and sum(samples) / len(samples) >= recovers_at:
            self.failing.remove(check)

    def forget(self, *checks: Check) -> None:
        """For when what they found has been dealt with."""
        for check in checks:
            self._samples[check].clear()
            self.failing.discard(check)

    def agreement(self) -> dict[Check, float]:
        """The recent share of agreeing samples, for each check that has any."""
        return {check: sum(seen) / len(seen) for check, seen in self._samples.items() if seen}
