"""Decides a pool's size from the routers' reports.

Demand is a number of workers, worked out from the ready ones alone. It is never a factor on the
current count, so pods that are still loading are not asked for twice. Nor does it follow the
queue's length, which keeps growing while they load: it follows how fast the queue grows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from kvroute_common.status import PoolStatus
from kvroute_common.wire import Role
from kvroute_operator.scaling.load import Load, measure
from kvroute_operator.spec import Autoscaling

# As the routers have them. The TTFT figure needs its whole window to forget a smaller pool.
RATE_HALF_LIFE_SECONDS = 15
TTFT_WINDOW_SECONDS = 30
# The gap between these keeps a load near a whole number of workers from flapping.
UP_TOLERANCE = 1.05
DOWN_TOLERANCE = 0.9
# One estimate asks for at most this many times the work being done.
MAX_GROWTH = 8
# A standing queue or a missed TTFT target adds one step. While pods load, the estimate rests on
# few workers and is rough, so it must be a step higher before more are added.
STEP = 1.25
# A queue is clearing if it shrinks by this share of the requests being dispatched.
CLEARING_SHARE = 0.02
CAPACITY_MEMORY_SECONDS = 3600


class Point(NamedTuple):
    time: float
    value: float


class Trend(NamedTuple):
    """Averages that fade as the routers' rates do, so that they can be compared with them."""

    last: Load
    ready: float
    # In requests a second.
    held_growth: float
    queued_growth: float


@dataclass(frozen=True)
class History:
    """What one decision hands to the next. An empty one only delays scaling down."""

    serving_since: float | None = None
    trend: Trend | None = None
    demands: tuple[Point, ...] = ()
    # The highest recent need, then the highest since that one, and so on.
    peaks: tuple[Point, ...] = ()
    behind_since: Load | None = None
    # Running requests per worker when the pool last fell behind for a reason that no target
    # shows, such as the engine's batch limit. Without it the pool would shrink into that again.
    capacity: Point | None = None


class Observation(NamedTuple):
    now: float
    # The pool's current size, with pods that are still loading.
    replicas: int
    # The routers that answered, and whether that was all of them.
    routers: Sequence[PoolStatus]
    complete: bool = True
    role: Role = "both"


class Decision(NamedTuple):
    replicas: int
    # Empty when the size stays as it is.
    reason: str
    history: History


def _trend(trend: Trend | None, load: Load) -> Trend:
    if trend is None:
        return Trend(load, load.ready, 0.0, 0.0)
    kept = math.exp2((trend.last.time - load.time) / RATE_HALF_LIFE_SECONDS)
    per_second = math.log(2) / RATE_HALF_LIFE_SECONDS
    return Trend(
        load,
        kept * trend.ready + (1 - kept) * load.ready,
        kept * trend.held_growth + (load.held - trend.last.held) * per_second,
        kept * trend.queued_growth + (load.queued - trend.last.queued) * per_second,
    )


def _demand(trend: Trend) -> float:
    """The work being done. In a full pool it is scaled by requests arriving over those starting."""
    load = trend.last
    if not load.full:
        return load.work
    work = max(load.work, load.ready)
    arriving = max(0.0, load.dispatched_per_second + trend.held_growth)
    starting = load.dispatched_per_second - trend.queued_growth
    growth = MAX_GROWTH if starting <= 0 else min(MAX_GROWTH, arriving / starting)
    # Clients that wait for their answers send no more than it takes to run them all at once.
    all_at_once = 1 + load.waiting / max(1, load.running)
    return work * min(growth * trend.ready / load.ready, all_at_once)


def _stuck(
    policy: Autoscaling, since: Load | None, load: Load, replicas: int
) -> tuple[str, Load | None]:
    """Why a pool with nothing loading still needs a step, and the load to judge from next."""
    if load.ready != replicas or not (load.full or load.slow):
        return "", None
    if since is None or (since.ready, since.full) != (load.ready, load.full):
        return "", load
    seconds = load.time - since.time
    if seconds < (max(1, 2 * policy.scale_up_seconds) if load.full else TTFT_WINDOW_SECONDS):
        return "", since
    if not load.full:
        return "p90 TTFT is above its target", load
    clears = (since.waiting - load.waiting) / seconds > CLEARING_SHARE * load.dispatched_per_second
    return "" if clears else "the queue is not clearing", load


def _capacity(known: Point | None, load: Load) -> Point | None:
    running = Point(load.time, max(1, load.running / load.ready))
    if load.slow or (load.full and load.work < load.ready):
        return running
    if known is None or load.time - known.time > CAPACITY_MEMORY_SECONDS:
        return None
    return Point(known.time, max(known.value, running.value))


def _with_peak(peaks: Sequence[Point], new: Point, policy: Autoscaling) -> tuple[Point, ...]:
    oldest = new.time - policy.scale_down_seconds
    return (*(peak for peak in peaks if peak.time > oldest and peak.value > new.value), new)


def _follow_load(policy: Autoscaling, history: History, seen: Observation, load: Load) -> Decision:
    now, replicas = seen.now, seen.replicas
    trend = _trend(history.trend, load)
    recent = (each for each in history.demands if each.time > now - policy.scale_up_seconds)
    demands = (*recent, Point(now, _demand(trend)))
    demand = fmean(each.value for each in demands)
    reason = f"{'the queue' if load.full else load.cause} calls for {demand:.1f} workers"
    stuck, behind_since = _stuck(policy, history.behind_since, load, replicas)
    if stuck and demand < replicas * STEP:
        demand, reason = replicas * STEP, stuck

    capacity = _capacity(history.capacity, load)
    need = max(demand, load.running / capacity.value if capacity else 0) / DOWN_TOLERANCE
    if load.full or load.slow or load.partial or not seen.complete or not history.peaks:
        need = max(need, replicas)
    peaks = _with_peak(history.peaks, Point(now, need), policy)
    since = now if history.serving_since is None else history.serving_since
    history = History(since, trend, demands, peaks, behind_since, capacity)

    tolerance = STEP if load.ready < replicas else UP_TOLERANCE
    # A first reading is not yet an average.
    if demand > replicas * tolerance and now - since >= policy.scale_up_seconds:
        return Decision(math.ceil(demand / UP_TOLERANCE), reason, history)
    if (enough := max(1, math.ceil(peaks[0].value))) < replicas:
        return Decision(enough, f"load has been lower for {policy.scale_down_seconds} s", history)
    return Decision(replicas, "", history)


def _unbounded(policy: Autoscaling, history: History, seen: Observation) -> Decision:
    requests = sum(each.queued_requests + each.in_flight_requests for each in seen.routers)
    if seen.replicas == 0:
        return Decision(1 if requests else 0, "requests are waiting", History())
    load = measure(policy, seen.routers, seen.role, seen.now)
    if load.ready == 0:
        # No router answered, or no worker is up: the load is unknown, not zero.
        return Decision(seen.replicas, "", History(capacity=history.capacity))
    since = seen.now if history.serving_since is None else history.serving_since
    idle_seconds = min(seen.now - since, *(each.idle_seconds for each in seen.routers))
    may_sleep = policy.min_replicas == 0 and seen.complete and not requests
    if may_sleep and idle_seconds >= policy.idle_seconds:
        return Decision(0, f"no request for {policy.idle_seconds} s", History())
    return _follow_load(policy, history, seen, load)


def decide(policy: Autoscaling, history: History, seen: Observation) -> Decision:
    """Call it every few seconds, with the history that the last call returned."""
    wanted, reason, history = _unbounded(policy, history, seen)
    replicas = min(max(wanted, policy.min_replicas), policy.max_replicas)
    if seen.replicas < policy.min_replicas == replicas:
        reason = f"minReplicas is {replicas}"
    elif seen.replicas > policy.max_replicas == replicas:
        reason = f"maxReplicas is {replicas}"
    return Decision(replicas, reason if replicas != seen.replicas else "", history)
