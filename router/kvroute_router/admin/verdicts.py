"""The dashboard's three answers: is it serving, is the cache working, and what should change.

The chart's alerts have the same limits, and only wait longer.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from kvroute_common.status import PoolStatus
from kvroute_router.base.names import listed

# From best to worst.
Level = Literal["good", "warn", "bad"]

CACHE_BLIND_POLICIES = ("least-loaded", "round-robin", "random")
# Above this share of recent requests, failures are worth a look.
FAILING_SHARE = 0.02
LONG_WAIT_SECONDS = 2
# A shorter hold only bridges a restart; no engine loads a model in that time.
SHORTEST_WAKE_SECONDS = 60


class Verdict(NamedTuple):
    level: Level
    label: str
    # What is wrong and what to do about it, in sentences.
    advice: tuple[str, ...] = ()


class Seen(NamedTuple):
    """What is known of one pool."""

    status: PoolStatus
    policy: str
    # One for each worker.
    states: Sequence[str]
    lost: Collection[str] = ()
    failed_share: float = 0.0
    # The queue's recent mean length.
    mean_queued: float = 0.0
    wake_seconds: float = 0.0

    @property
    def is_asleep(self) -> bool:
        return self.wake_seconds >= SHORTEST_WAKE_SECONDS and not self.states and not self.lost


def serving(seen: Seen) -> Verdict:
    ready = seen.states.count("ready")
    if seen.is_asleep:
        advice = f"No worker runs. A request waits up to {seen.wake_seconds:g} s for one to start."
        return Verdict("warn", "Waking" if seen.status.queued_requests else "Asleep", (advice,))
    if not ready:
        advice = "No worker is ready. Start one, or look at the engines' and sidecars' logs."
        return Verdict("bad", "Not serving", (advice,))
    if problems := tuple(_serving_problems(seen)):
        return Verdict("warn", "Serving, with problems", problems)
    return Verdict("good", f"Serving with {ready} worker{'s' * (ready > 1)}")


def _serving_problems(seen: Seen) -> Iterator[str]:
    status = seen.status
    if seen.failed_share > FAILING_SHARE:
        yield f"{seen.failed_share:.0%} of recent requests failed. See the errors' causes below."
    if sick := seen.states.count("unhealthy") + len(seen.lost):
        yield f"Workers unhealthy or lost: {sick}. Look at their engines' logs."
    # The mean wait is the queue's length over the rate of requests.
    if status.queued_requests and seen.mean_queued > LONG_WAIT_SECONDS * status.requests_per_second:
        yield f"Requests wait over {LONG_WAIT_SECONDS} s on average at the router. Add workers."
    if status.credentials is not None and not status.credentials.ok:
        yield f"Check the keys and the certificate: {status.credentials.message}."


def caching(seen: Seen) -> Verdict:
    if "ready" not in seen.states:
        return Verdict("warn" if seen.is_asleep else "bad", "No cache to use")
    if seen.policy in CACHE_BLIND_POLICIES:
        advice = f"The policy {seen.policy} ignores what is cached. Use --policy kv."
        return Verdict("warn", "The cache is not used", (advice,))
    if found := list(_cache_problems(seen.status)):
        return Verdict("warn", found[0][0], tuple(advice for _, advice in found))
    if (hit_rate := seen.status.actual_hit_rate) is None:
        return Verdict("good", "Ready, with no hits counted yet")
    return Verdict("good", f"Working, with {hit_rate:.0%} hits")


def _cache_problems(status: PoolStatus) -> Iterator[tuple[str, str]]:
    if not status.cache_routing.ok:
        yield "Routing rests on guesses", status.cache_routing.message
    if status.cache_room is not None and not status.cache_room.ok:
        yield "Conversations lack cache room", status.cache_room.message


def overall(by_pool: Mapping[str, Verdict], if_good: str) -> Verdict:
    """The worst, with everyone's advice, so that no pool's trouble hides behind another pool."""
    if len(by_pool) == 1:
        return next(iter(by_pool.values()))
    worst_first = sorted(by_pool.items(), key=lambda each: -get_args(Level).index(each[1].level))
    worst = worst_first[0][1]
    if worst.level == "good":
        return Verdict("good", f"{if_good} all {len(by_pool)} models")
    pools_by_advice: dict[str, list[str]] = {}
    for pool, verdict in worst_first:
        for advice in verdict.advice:
            pools_by_advice.setdefault(advice, []).append(pool)
    alike = sum(verdict.label == worst.label for verdict in by_pool.values())
    return Verdict(
        worst.level,
        f"{worst.label}: {alike} of {len(by_pool)} models",
        tuple(f"{listed(pools)}: {advice}" for advice, pools in pools_by_advice.items()),
    )
