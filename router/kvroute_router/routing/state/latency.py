"""Learns how long prefill takes: one fit for the pool, and a factor for each target."""

from collections import OrderedDict
from typing import NamedTuple

from kvroute_router.workers import loads
from kvroute_router.workers.worker import Target

# A mid-range GPU, assumed until there are samples: (tokens, seconds) at two points of a line.
PRIOR_POINTS = ((0.0, 0.025), (8192.0, 0.3))
POOL_MEMORY_SAMPLES = 500
TARGET_MEMORY_SAMPLES = 100
# A target counts as average until it has about this many samples' worth of evidence.
TARGET_PRIOR_SAMPLES = 5
# A target that counts as slow may get no request to clear it. So one that has missed this many
# turns counts as average again.
STALE_TURNS = 16
# One stalled request must not condemn a worker, nor bend the line.
MAX_RATIO = 4.0
MIN_SECONDS_PER_TOKEN = 1e-8
# Attention counts for nothing until prompts differ by about this many pairs, or 14,000 tokens.
PRIOR_PAIRS = 1e8
# In no model does it double the cost of a token sooner than this deep in a prompt.
MAX_TOKENS_PER_PAIR = 1 / 8192
# Like workers differ this much by chance, and acting on that would fill their caches unevenly.
NOISE_RATIO = 1.125


class Work(NamedTuple):
    """The prefill that stands between a request and its first token, and when that began."""

    tokens: float
    pairs: float
    began_at: float


class LatencyModel:
    """`tokens` is always the prefill ahead of a request on its target, plus its own.

    `pairs` counts each of those tokens once for every earlier one that it attends to.
    Its `seconds` count from the beginning of the stretch in which it was dispatched.
    """

    def __init__(self, table: loads.LoadTable, learns_slowness: bool) -> None:
        self._table = table
        self._learns_slowness = learns_slowness
        # Fading sums for least squares: samples, tokens x, pairs p, seconds y, and products.
        self._n = self._x = self._p = self._y = 0.0
        self._xx = self._xp = self._pp = self._xy = self._py = 0.0
        self.overhead_seconds = self.seconds_per_token = self.tokens_per_pair = 0.0
        for tokens, seconds in PRIOR_POINTS:
            self._fit(tokens, 0.0, seconds)
        self._sample_count = 0
        # Seconds taken and expected, and its last sample's number. The stalest is first.
        self._seconds_by_target: OrderedDict[Target, tuple[float, float, int]] = OrderedDict()

    @property
    def usual_depth(self) -> float:
        return self._p / max(self._x, 1)

    def estimate_seconds(self, target: Target, tokens: float, pairs: float = 0.0) -> float:
        slowness = float(self._table.values[loads.SLOWNESS, target.slot])
        return self._pool_seconds(tokens, pairs) * slowness

    def has_more_left(self, target: Target, tokens: int, now: float) -> bool:
        figures = self._table.values[:, target.slot]
        # The first test is implied by the second, and far cheaper.
        is_loaded = figures[loads.PREFILL_TOKENS] > tokens
        return bool(is_loaded and loads.prefill_left(figures, now) > tokens)

    def add_work(self, target: Target, own_tokens: int, now: float) -> Work:
        """Call once a request's prefill has been charged."""
        figures = self._table.values[:, target.slot]
        tokens = float(figures[loads.PREFILL_TOKENS])
        if tokens == own_tokens:
            self.begin_stretch(target, now)
        pairs, began_at = figures[loads.PREFILL_PAIRS], figures[loads.STRETCH_BEGAN_AT]
        return Work(tokens, float(pairs), float(began_at))

    def begin_stretch(self, target: Target, now: float) -> None:
        """Call when an idle target gets a prompt, and whenever its prefill falls."""
        figures = self._table.values[:, target.slot]
        tokens = float(figures[loads.PREFILL_TOKENS])
        seconds = self.estimate_seconds(target, tokens, float(figures[loads.PREFILL_PAIRS]))
        figures[loads.STRETCH_TOKENS] = tokens
        figures[loads.STRETCH_BEGAN_AT] = now
        figures[loads.STRETCH_DUE_AT] = now + seconds
        figures[loads.STRETCH_TOKENS_PER_SECOND] = tokens / seconds if tokens else 0.0

    def observe(self, target: Target, tokens: float, seconds: float, pairs: float = 0.0) -> None:
        longest = self.estimate_seconds(target, tokens, pairs) * MAX_RATIO
        self._fit(tokens, pairs, min(seconds, longest))
        if not self._learns_slowness or target.is_removed:
            return
        expected = self._pool_seconds(tokens, pairs)
        taken = min(max(seconds, expected / MAX_RATIO), expected * MAX_RATIO)
        kept = 1 - 1 / TARGET_MEMORY_SAMPLES
        all_taken, all_expected, _ = self._seconds_by_target.pop(target, (0.0, 0.0, 0))
        all_taken, all_expected = all_taken * kept + taken, all_expected * kept + expected
        self._sample_count += 1
        self._seconds_by_target[target] = (all_taken, all_expected, self._sample_count)
        self._forget_stalest()
        prior = TARGET_PRIOR_SAMPLES * self._y / self._n
        if all_expected + prior > 0:
            slowness = (all_taken + prior) / (all_expected + prior)
            is_noise = 1 / NOISE_RATIO < slowness < NOISE_RATIO
            self._table.values[loads.SLOWNESS, target.slot] = 1.0 if is_noise else slowness

    def forget(self, target: Target) -> None:
        self._seconds_by_target.pop(target, None)

    def _forget_stalest(self) -> None:
        target, (*_, number) = next(iter(self._seconds_by_target.items()))
        if self._sample_count - number > STALE_TURNS * len(self._seconds_by_target):
            self.forget(target)
            self._table.values[loads.SLOWNESS, target.slot] = 1.0

    def _pool_seconds(self, tokens: float, pairs: float) -> float:
        work = tokens + self.tokens_per_pair * pairs
        return self.overhead_seconds + self.seconds_per_token * work

    def _fit(self, tokens: float, pairs: float, seconds: float) -> None:
        kept = 1 - 1 / POOL_MEMORY_SAMPLES
        n = self._n = self._n * kept + 1
        x = self._x = self._x * kept + tokens
        p = self._p = self._p * kept + pairs
        y = self._y = self._y * kept + seconds
        self._xx = self._xx * kept + tokens * tokens
        self._xp = self._xp * kept + tokens * pairs
        self._pp = self._pp * kept + pairs * pairs
        self._xy = self._xy * kept + tokens * seconds
        self._py = self._py * kept + pairs * seconds
        xx, xp, pp = self._xx - x * x / n, self._xp - x * p / n, self._pp - p * p / n
        xy, py = self._xy - x * y / n, self._py - p * y / n
        # The two slopes of the plane, up to a common factor.
        by_token, by_pair = xy * (pp + PRIOR_PAIRS**2) - py * xp, py * xx - xy * xp
        c = by_pair / max(by_token, by_pair / MAX_TOKENS_PER_PAIR) if by_pair > 0 else 0.0
        spread = xx + 2 * c * xp + c * c * pp
        # Prompts of one length say nothing about the slopes, so the last ones stand.
        if spread > n and xx > n:
            self.tokens_per_pair = c
            self.seconds_per_token = max((xy + c * py) / spread, MIN_SECONDS_PER_TOKEN)
        work = x + self.tokens_per_pair * p
        self.overhead_seconds = max((y - self.seconds_per_token * work) / n, 0.0)
