"""Decides a pool's size from the routers' reports.

Demand is a number of workers, worked out from the ready ones alone. It is never a factor on the
current count, so pods that are still loading are not asked for twice. Nor does it follow the
queue's length, which keeps growing while they load: it follows how fast the queue grows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from kvroute_common.status import PoolStatus
from kvroute_common.wire import Role
from kvroute_operator.scaling.load import Load, measure
from kvroute_operator.spec import Autoscaling

# The routers' rates describe about this long.
RATE_WINDOW_SECONDS = 30
# The gap between these keeps a load near a whole number of workers from flapping.
UP_TOLERANCE = 1.05
DOWN_TOLERANCE = 0.9
# One estimate asks for at most this many times the work being done.
MAX_GROWTH = 8
# A queue that will not clear within this long, or a missed TTFT target, adds one STEP.
CLEAR_SECONDS = 120
STEP = 1.25
CAPACITY_MEMORY_SECONDS = 3600


class Point(NamedTuple):
    time: float
    value: float


@dataclass(frozen=True)
class History:
    """What one decision hands to the next. An empty one only delays scaling down."""

    loads: tuple[Load, ...] = ()
    demands: tuple[Point, ...] = ()
    # The highest recent need, then the highest since that one, and so on.
    peaks: tuple[Point, ...] = ()
    serving_since: float | None = None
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


def _offered_work(loads: Sequence[Load]) -> float:
    """The work being done, scaled by requests arriving over requests being started."""
    first, last = loads[0], loads[-1]
    if not any(load.full for load in loads):
        return last.work
    work = [max(load.work, load.ready) if load.full else load.work for load in loads]
    arriving = last.arrivals_per_second
    started = arriving - (last.waiting - first.waiting) / RATE_WINDOW_SECONDS
    growth = MAX_GROWTH if started <= 0 else min(MAX_GROWTH, arriving / started)
    # Clients that wait for their answers send no more than it takes to run them all at once.
    all_at_once = work[-1] * (1 + last.waiting / max(1, last.running))
    return min(fmean(work) * growth, all_at_once)


def _stuck(loads: Sequence[Load], replicas: int, policy: Autoscaling) -> str:
    """Why a pool with nothing loading, and time to catch up, still needs another step."""
    last = loads[-1]
    # The TTFT figure needs its whole window to forget the smaller pool.
    seconds = max(1, policy.scale_up_seconds) if last.full else RATE_WINDOW_SECONDS
    start = max((load.time for load in loads if load.time <= last.time - seconds), default=None)
    recent = [load for load in loads if start is not None and load.time >= start]
    if not recent or any(load.ready != replicas for load in recent):
        return ""
    if all(load.full for load in recent):
        clearing = (recent[0].waiting - last.waiting) / (last.time - recent[0].time)
        return "" if clearing * CLEAR_SECONDS > last.waiting else "the queue is not clearing"
    if all(load.slow for load in recent) and not any(load.full for load in recent):
        return "p90 TTFT is above its target"
    return ""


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
    window = max(RATE_WINDOW_SECONDS, policy.scale_up_seconds)
    # One load from before the window stays, so that they span it however seldom they come.
    expired = sum(each.time <= now - window for each in history.loads)
    loads = (*history.loads[max(0, expired - 1) :], load)
    demands = (
        *(each for each in history.demands if each.time > now - policy.scale_up_seconds),
        Point(now, _offered_work(loads)),
    )
    demand = fmean(each.value for each in demands)
    cause = "the queue" if load.full else load.cause
    reason = f"{cause} calls for {demand:.1f} workers"
    if demand <= replicas * UP_TOLERANCE and (stuck := _stuck(loads, replicas, policy)):
        demand, reason = replicas * STEP, stuck

    capacity = _capacity(history.capacity, load)
    need = max(demand, load.running / capacity.value if capacity else 0) / DOWN_TOLERANCE
    if load.full or load.slow or load.partial or not seen.complete or not history.peaks:
        need = max(need, replicas)
    peaks = _with_peak(history.peaks, Point(now, need), policy)
    history = replace(history, loads=loads, demands=demands, peaks=peaks, capacity=capacity)

    # A first reading is not yet an average.
    if demand > replicas * UP_TOLERANCE and now - loads[0].time >= policy.scale_up_seconds:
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
    return _follow_load(policy, replace(history, serving_since=since), seen, load)


def decide(policy: Autoscaling, history: History, seen: Observation) -> Decision:
    """Call it every few seconds, with the history that the last call returned."""
    wanted, reason, history = _unbounded(policy, history, seen)
    replicas = min(max(wanted, policy.min_replicas), policy.max_replicas)
    if seen.replicas < policy.min_replicas == replicas:
        reason = f"minReplicas is {replicas}"
    elif seen.replicas > policy.max_replicas == replicas:
        reason = f"maxReplicas is {replicas}"
    return Decision(replicas, reason if replicas != seen.replicas else "", history)
