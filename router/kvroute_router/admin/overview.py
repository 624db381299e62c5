"""The top of the dashboard: the answers for the whole router, and a row for each pool."""

import time
from collections.abc import Callable, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

from kvroute_common.status import PoolStatus
from kvroute_router.admin import verdicts
from kvroute_router.admin.pools import describe_pools
from kvroute_router.admin.verdicts import Seen, Verdict
from kvroute_router.models.pool import ModelPool
from kvroute_router.models.table import ModelTable

# The timeline has one a second.
QUEUE_POINTS = 30


def overview(
    table: ModelTable,
    summary: Callable[[ModelPool], PoolStatus],
    unready_because: str | None,
    file_problems: Sequence[str],
) -> dict[str, Any]:
    rows = sorted(describe_pools(table)["pools"], key=itemgetter("pool"))
    for row in rows:
        pool = table.pools.get(row["pool"])
        row |= _running(pool, summary(pool)) if pool else _stopped(row["problem"])
    serving, caching = Verdict("bad", "Not serving"), Verdict("bad", "No cache to use")
    if rows:
        serving = verdicts.overall({row["pool"]: row["serving"] for row in rows}, "Serving")
        caching = verdicts.overall({row["pool"]: row["caching"] for row in rows}, "Working for")
    if unready_because is not None:
        serving = Verdict("bad", "Not serving", (f"The router is {unready_because}.",))
    stopped = [row["problem"] for row in rows if row["pool"] not in table.pools and row["problem"]]
    advice = [*serving.advice, *caching.advice]
    # What already runs goes on with its earlier settings, so nothing else shows these.
    advice += [
        f"Mend the models file: {problem}."
        for problem in file_problems
        if not any(map(problem.endswith, stopped))
    ]
    advice += [
        f"{name}: Its new settings do not work: {cause}."
        for name, cause in table.failures.items()
        if name in table.pools
    ]
    return {
        "serving": serving._asdict(),
        "caching": caching._asdict(),
        "advice": advice if rows else [*advice, "List a pool in the models file."],
        "pools": [
            row | {"serving": row["serving"]._asdict(), "caching": row["caching"]._asdict()}
            for row in rows
        ],
        # Those of requests that reached no pool, such as for an unknown model or with a bad key.
        "unrouted_errors": {} if table.own else dict(table.metrics.error_totals),
    }


def _running(pool: ModelPool, status: PoolStatus) -> dict[str, Any]:
    monitor = pool.monitor
    recent = islice(reversed(monitor.timeline), QUEUE_POINTS)
    seen = Seen(
        status,
        pool.settings.policy,
        [worker.state for worker in pool.core.fleet.workers.values()],
        monitor.lost,
        monitor.failed_share(time.monotonic()),
        sum(point.queued_requests for point in recent) / QUEUE_POINTS,
        pool.core.settings.wake_seconds,
    )
    return {
        "serving": verdicts.serving(seen),
        "caching": verdicts.caching(seen),
        "working_set": status.working_set,
        "waiting_for_room": status.waiting_for_room,
        "errors": status.errors,
    }


def _stopped(problem: str | None) -> dict[str, Any]:
    advice = f"The pool is not running: {problem or 'it is starting'}."
    return {
        "serving": Verdict("bad", "Not serving", (advice,)),
        "caching": Verdict("bad", "No cache to use"),
    }
