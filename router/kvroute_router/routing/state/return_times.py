"""Learns from the traffic how soon an idle block is used again, by how long it has been idle.

Returns at each age are set against all the time that blocks have spent at that age, so blocks that
never return, or have not returned yet, count as they should.
"""

import math

import numpy as np

from kvroute_router.workers.loads import Floats

# Ages in seconds, from a quarter of a second to nine hours.
EDGES = np.concatenate([[0.0], np.geomspace(2**-2, 2**15, 35)])
WIDTHS = np.diff(EDGES)
HALF_LIFE_SECONDS = 600.0
# Each age begins as if this many marks had passed it without returning.
PRIOR_MARKS = 16
# A conversation that pauses for longer is no longer active.
ACTIVE_SECONDS = 600.0
# A rate is measured over at least a doubling of age, or a few returns would make it jump.
_LONG_ENOUGH = np.triu(np.ones((len(WIDTHS), len(WIDTHS))), 1)


def _by_age(ages: Floats) -> Floats:
    counts = np.bincount(EDGES.searchsorted(ages, "right"), minlength=len(EDGES) + 1)
    return counts[1:-1].astype(np.float64)


def _chance_from_each_age(stays_idle: Floats) -> Floats:
    chances: Floats = 1 - stays_idle[::-1].cumprod()[::-1]
    return chances


def _from_each_age(values: Floats) -> Floats:
    """Row i, column j: the sum of values i to j."""
    sums: Floats = np.triu(np.broadcast_to(values, _LONG_ENOUGH.shape)).cumsum(axis=1)
    return sums


class ReturnTimes:
    def __init__(self) -> None:
        self._new_returns: list[float] = []
        self._requested_marks = 0.0
        self._returns = np.zeros(len(WIDTHS))
        self._idle_seconds = np.zeros(len(WIDTHS))
        self._chances = self._rates = np.zeros(len(WIDTHS))
        # How many of the marks will be used again before their conversation counts as over.
        self.active_marks = 0.0

    @property
    def returning_share(self) -> float:
        return float(self._returns.sum()) / (self._requested_marks + PRIOR_MARKS)

    def on_request(self, marks: int, ages: list[float]) -> None:
        """`ages` are of those among its marks that were used before."""
        self._requested_marks += marks
        self._new_returns += ages

    def learn(self, ages: Floats, seconds: float) -> None:
        """Call every few `seconds`, with the age of every mark that could return."""
        kept, idle = math.exp2(-seconds / HALF_LIFE_SECONDS), _by_age(ages)
        self._returns = kept * (self._returns + _by_age(np.array(self._new_returns)))
        self._idle_seconds = kept * (self._idle_seconds + idle * seconds)
        self._new_returns = []
        self._requested_marks *= kept
        exposure = self._idle_seconds + PRIOR_MARKS * WIDTHS
        # Those that passed an age without returning are seen at the next one.
        present = exposure / WIDTHS
        passed = np.maximum(present - self._returns, PRIOR_MARKS)
        passed[:-1] = np.maximum(passed[:-1], (present + self._returns / 2)[1:])
        stays_idle = passed / (passed + self._returns)
        self._chances = _chance_from_each_age(stays_idle)
        soon = np.where(EDGES[:-1] < ACTIVE_SECONDS, stays_idle, 1.0)
        self.active_marks = float(idle @ _chance_from_each_age(soon))
        # Where returns come after a set pause, a younger block is worth keeping until then.
        rates = _from_each_age(self._returns) / np.maximum(_from_each_age(exposure), WIDTHS[0])
        self._rates = (rates * _LONG_ENOUGH).max(axis=1)

    def chance(self, ages: Floats) -> Floats:
        """That a block of each age is ever used again."""
        return np.interp(ages, EDGES[:-1], self._chances, right=0.0)

    def rate(self, ages: Floats) -> Floats:
        """The most returns that a block of each age can give for a second in the cache."""
        return np.interp(ages, EDGES[:-1], self._rates, right=0.0)
