"""From timed requests to a profile. A few disturbed timings change next to nothing."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvroute_common.errors import UserError
from kvroute_mocker.core import EngineConfig, Timing
from kvroute_mocker.core.timing import attention_pairs

_FITTED = (
    "pass_ms",
    "prefill_token_ms",
    "prefill_pair_ms",
    "decode_request_ms",
    "decode_context_token_ms",
)
_PASS_TOKENS = EngineConfig().max_prefill_tokens
# A point that is off by more than this share pulls no harder for being further off.
_OUTLIER_ERROR = 0.01
_REWEIGHTINGS = 30


class Prefill(NamedTuple):
    """A lone request, timed to its first token."""

    cached_tokens: int
    new_tokens: int
    # Kept out of the fit, to show how well it predicts.
    is_check: bool = False

    def terms(self) -> list[float]:
        """What multiplies each of _FITTED, then the server's time for a request and for a token."""
        cached, new = self.cached_tokens, self.new_tokens
        passes = math.ceil(new / _PASS_TOKENS)
        return [passes, new, attention_pairs(new, cached), 0, 0, 1, cached + new]

    @staticmethod
    def typical_ms(timings_ms: Sequence[float]) -> float:
        # A disturbance only ever delays a first token.
        return float(np.quantile(timings_ms, 0.25, method="lower"))


class Decode(NamedTuple):
    """One pass of a batch, with `context_tokens` in all."""

    requests: int
    context_tokens: int

    def terms(self) -> list[float]:
        return [1, 0, 0, self.requests, self.context_tokens, 0, 0]

    @staticmethod
    def typical_ms(timings_ms: Sequence[float]) -> float:
        return float(np.median(timings_ms))


Point = Prefill | Decode


class Fit(NamedTuple):
    timing: Timing
    # Spent outside passes, on HTTP and parsing. It keeps no GPU busy, so a profile leaves it out.
    request_ms: float
    prompt_token_ms: float

    def engine_ms(self, point: Point) -> float:
        costs = [getattr(self.timing, name) for name in _FITTED]
        return float(np.dot(point.terms()[: len(costs)], costs))

    def total_ms(self, point: Point) -> float:
        outside_ms = np.dot(point.terms()[len(_FITTED) :], (self.request_ms, self.prompt_token_ms))
        return self.engine_ms(point) + float(outside_ms)


def fit(measured_ms: Mapping[Point, float], source: str) -> Fit:
    """Minimises the sum of relative errors, with no cost below zero."""
    points = [each for each in measured_ms if not (isinstance(each, Prefill) and each.is_check)]
    rows = np.array([np.divide(point.terms(), measured_ms[point]) for point in points])
    weights = np.ones(len(rows))
    for _ in range(_REWEIGHTINGS):
        costs = _least_squares_not_negative(rows * weights[:, None], weights)
        weights = np.maximum(abs(rows @ costs - 1), _OUTLIER_ERROR) ** -0.5
    *engine, request_ms, prompt_token_ms = (float(f"{cost:.4g}") for cost in costs)
    fitted = dict(zip(_FITTED, engine, strict=True))
    # An engine whose pass costs nothing but its requests still needs time to move on.
    fitted["pass_ms"] = max(fitted["pass_ms"], 0.001)
    if not fitted["prefill_token_ms"] and not fitted["prefill_pair_ms"]:
        raise UserError("longer prompts took no longer: is this one idle engine?")
    return Fit(Timing(source=source, **fitted), request_ms, prompt_token_ms)


def _least_squares_not_negative(
    rows: NDArray[np.float64], wanted: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Drops the most negative term until none is left."""
    scales = rows.max(axis=0)
    is_used = scales > 0
    while True:
        costs = np.zeros(len(scales))
        costs[is_used] = np.linalg.lstsq(rows[:, is_used] / scales[is_used], wanted)[0]
        if costs.min() >= 0:
            costs[is_used] /= scales[is_used]
            return costs
        is_used[costs.argmin()] = False
