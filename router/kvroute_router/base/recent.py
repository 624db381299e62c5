"""Sums and ratios that fade, so that they describe the recent past in constant memory."""

import math

HALF_LIFE_SECONDS = 15.0


class RecentSum:
    __slots__ = ("_half_life_seconds", "_total", "_updated_at")

    def __init__(self, half_life_seconds: float = HALF_LIFE_SECONDS) -> None:
        self._half_life_seconds = half_life_seconds
        self._total = 0.0
        self._updated_at = -math.inf

    def add(self, amount: float, now: float) -> None:
        self._total = self.value(now) + amount
        self._updated_at = now

    def value(self, now: float) -> float:
        return self._total * math.exp2((self._updated_at - now) / self._half_life_seconds)

    def per_second(self, now: float) -> float:
        return self.value(now) * math.log(2) / self._half_life_seconds


class RecentRatio:
    """Keeps its last value while nothing is added."""

    __slots__ = ("_part", "_updated_at", "_whole")

    def __init__(self) -> None:
        self._part = self._whole = 0.0
        self._updated_at = -math.inf

    def add(self, part: float, whole: float, at: float) -> None:
        """Samples may come out of order."""
        latest = max(at, self._updated_at)
        kept = math.exp2((self._updated_at - latest) / HALF_LIFE_SECONDS)
        weight = math.exp2((at - latest) / HALF_LIFE_SECONDS)
        self._part = self._part * kept + part * weight
        self._whole = self._whole * kept + whole * weight
        self._updated_at = latest

    @property
    def value(self) -> float | None:
        return self._part / self._whole if self._whole else None
