"""The dashboard's three answers: is it serving, is the cache working, and what should change."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from kvroute_common.status import PoolStatus

Level = Literal["good", "warn", "bad"]

CACHE_BLIND_POLICIES = ("least-loaded", "round-robin", "random")
# Above this share of recent requests, failures are worth a look.
FAILING_SHARE = 0.02


class Verdict(NamedTuple):
    level: Level
    label: str
    # What is wrong and what to do about it, in sentences.
    advice: tuple[str, ...] = ()


def serving(
    status: PoolStatus,
    states: Sequence[str],
    lost: Collection[str],
    failed_share: float,
    unready_because: str | None,
) -> Verdict:
    """`states` has one entry for each worker."""
    ready, sick = states.count("ready"), states.count("unhealthy") + len(lost)
    if unready_because is not None:
        return Verdict("bad", "Not serving", (f"The router is {unready_because}.",))
    if not ready:
        advice = "No worker is ready. Start one, or look at the engines' and sidecars' logs."
        return Verdict("bad", "Not serving", (advice,))
    problems = []
    if failed_share > FAILING_SHARE:
        problems.append(
            f"{failed_share:.0%} of recent requests failed. The errors say whose fault."
        )
    if sick:
        problems.append(f"Workers unhealthy or lost: {sick}. Look at their engines' logs.")
    if status.credentials is not None and not status.credentials.ok:
        problems.append(f"Check the keys and the certificate: {status.credentials.message}.")
    if problems:
        return Verdict("warn", "Serving, with problems", tuple(problems))
    return Verdict("good", f"Serving with {ready} worker{'s' * (ready > 1)}")


def caching(status: PoolStatus, states: Sequence[str], policy: str) -> Verdict:
    if "ready" not in states:
        return Verdict("bad", "No cache to use")
    if policy in CACHE_BLIND_POLICIES:
        advice = f"The policy {policy} ignores what is cached. Use --policy kv."
        return Verdict("warn", "The cache is not used", (advice,))
    found = list(_cache_problems(status))
    if found:
        return Verdict("warn", found[0][0], tuple(advice for _, advice in found))
    return Verdict("good", "Cache routing is exact")


def _cache_problems(status: PoolStatus) -> Iterator[tuple[str, str]]:
    if not status.cache_routing.ok:
        yield "Routing rests on guesses", status.cache_routing.message
    if status.cache_room is not None and not status.cache_room.ok:
        yield "Conversations lack cache room", status.cache_room.message
