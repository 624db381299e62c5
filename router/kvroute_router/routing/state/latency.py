"""Learns how long prefill takes: one line for the pool, and a factor for each target."""

from typing import NamedTuple

from kvroute_router.workers import loads
from kvroute_router.workers.worker import Target

# A mid-range GPU, assumed until there are samples: (tokens, seconds) at two points of a line.
PRIOR_POINTS = ((0.0, 0.025), (8192.0, 0.3))
POOL_MEMORY_SAMPLES = 500
TARGET_MEMORY_SAMPLES = 100
# A target counts as average until it has about this many samples' worth of evidence.
TARGET_PRIOR_SAMPLES = 5
# One stalled request must not condemn a worker, nor bend the line.
MAX_RATIO = 4.0
MIN_SECONDS_PER_TOKEN = 1e-8
# Like workers differ this much by chance, and acting on that would fill their caches unevenly.
NOISE_RATIO = 1.125


class Work(NamedTuple):
    """The prefill that stands between a request and its first token, and when that began."""

    tokens: float
    began_at: float


class LatencyModel:
    """`tokens` is always the prefill ahead of a request on its target, plus its own.

    Its `seconds` count from the beginning of the stretch in which it was dispatched.
    """

    def __init__(self, table: loads.LoadTable, learns_slowness: bool) -> None:
        self._table = table
        self._learns_slowness = learns_slowness
        # Fading sums for least squares: samples, x, y, x², xy.
        self._n = self._x = self._y = self._xx = self._xy = 0.0
        self.overhead_seconds = self.seconds_per_token = 0.0
        for tokens, seconds in PRIOR_POINTS:
            self._fit(tokens, seconds)
        self._seconds_by_target: dict[Target, tuple[float, float]] = {}

    def estimate_seconds(self, target: Target, tokens: float) -> float:
        return self._pool_seconds(tokens) * float(self._table.values[loads.SLOWNESS, target.slot])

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
        return Work(tokens, float(figures[loads.STRETCH_BEGAN_AT]))

    def begin_stretch(self, target: Target, now: float) -> None:
        """Call when an idle target gets a prompt, and whenever its prefill falls."""
        figures = self._table.values[:, target.slot]
        tokens = float(figures[loads.PREFILL_TOKENS])
        seconds = self.estimate_seconds(target, tokens)
        figures[loads.STRETCH_TOKENS] = tokens
        figures[loads.STRETCH_BEGAN_AT] = now
        figures[loads.STRETCH_DUE_AT] = now + seconds
        figures[loads.STRETCH_TOKENS_PER_SECOND] = tokens / seconds if tokens else 0.0

    def observe(self, target: Target, tokens: float, seconds: float) -> None:
        self._fit(tokens, min(seconds, self.estimate_seconds(target, tokens) * MAX_RATIO))
        if not self._learns_slowness or target.is_removed:
            return
        expected = self._pool_seconds(tokens)
        taken = min(max(seconds, expected / MAX_RATIO), expected * MAX_RATIO)
        kept = 1 - 1 / TARGET_MEMORY_SAMPLES
        all_taken, all_expected = self._seconds_by_target.get(target, (0.0, 0.0))
        all_taken, all_expected = all_taken * kept + taken, all_expected * kept + expected
        self._seconds_by_target[target] = (all_taken, all_expected)
        prior = TARGET_PRIOR_SAMPLES * self._y / self._n
        if all_expected + prior > 0:
            slowness = (all_taken + prior) / (all_expected + prior)
            is_noise = 1 / NOISE_RATIO < slowness < NOISE_RATIO
            self._table.values[loads.SLOWNESS, target.slot] = 1.0 if is_noise else slowness

    def forget(self, target: Target) -> None:
        self._seconds_by_target.pop(target, None)

    def _pool_seconds(self, tokens: float) -> float:
        return self.overhead_seconds + self.seconds_per_token * tokens

    def _fit(self, tokens: float, seconds: float) -> None:
        kept = 1 - 1 / POOL_MEMORY_SAMPLES
        n = self._n = self._n * kept + 1
        x = self._x = self._x * kept + tokens
        y = self._y = self._y * kept + seconds
        self._xx = self._xx * kept + tokens * tokens
        self._xy = self._xy * kept + tokens * seconds
        spread = self._xx - x * x / n
        # Prompts of one length say nothing about the slope, so the last one stands.
        if spread > n:
            self.seconds_per_token = max((self._xy - x * y / n) / spread, MIN_SECONDS_PER_TOKEN)
        self.overhead_seconds = max((y - self.seconds_per_token * x) / n, 0.0)
