"""The dispatcher for async callers."""

import asyncio
import time

from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.core import Assignment, Decision, RoutingCore
from kvroute_router.routing.queue import Held
from kvroute_router.routing.request import RouteRequest


async def acquire(core: RoutingCore, request: RouteRequest) -> Decision:
    """Waits in the queue if need be. If cancelled, it leaves no ticket and no lease behind."""
    decisions: list[Decision] = []
    released: asyncio.Future[None] | None = None

    def on_release(decision: Decision) -> None:
        decisions.append(decision)
        if released is not None and not released.done():
            released.set_result(None)

    result = core.submit(request, time.monotonic(), on_release)
    if not request.failed_workers:
        core.metrics.routing.observe(time.monotonic() - request.arrived_at)
    if not isinstance(result, Held):
        return result
    released = asyncio.get_running_loop().create_future()
    try:
        await released
    except asyncio.CancelledError:
        core.withdraw(result)
        # The release and the cancellation may have come in the same turn of the loop.
        if decisions and isinstance(decisions[0], Assignment):
            for lease in filter(None, decisions[0]):
                lease.end(Outcome.CANCELLED, time.monotonic())
        raise
    return decisions[0]
