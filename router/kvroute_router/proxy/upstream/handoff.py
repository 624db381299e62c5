"""A request that is prefilled on one worker and decoded on another."""

import asyncio
import time

from kvroute_common.engines import HandoffStyle
from kvroute_router.base.errors import EngineFailure
from kvroute_router.base.metrics import Outcome
from kvroute_router.engines import dialect_of
from kvroute_router.engines.dialect import NOT_STREAMED, Changes, Dialect, PrefillSide
from kvroute_router.proxy.upstream.exchange import Exchange, Upstreams
from kvroute_router.proxy.upstream.relay import Relay
from kvroute_router.routing.lease import Lease

# The prefill side's reply may trail the decode side's by a moment.
_PREFILL_TRAILS_SECONDS = 0.05


class PrefillFailure(EngineFailure):
    def __init__(self, cause: EngineFailure) -> None:
        super().__init__(str(cause))
        self.cause = cause


async def hand_off(upstreams: Upstreams, lease: Lease, relay: Relay) -> None:
    """Runs both phases, and ends the prefill side's `lease` if that side did its part.

    A failure of the prefill side is a PrefillFailure. Neither side outlives this call.
    """
    prefill = Exchange(upstreams, relay.call, relay.routed, lease)
    worker, dialect = lease.worker, dialect_of(lease.worker.engine)
    host = upstreams.pool.origin(worker.url).url.raw_host or ""
    ranks = len(worker.info.ranks) or 1
    side = PrefillSide(host, worker.info.bootstrap_port, lease.target.rank, ranks)
    changes = dialect.prefill_changes(relay.call.path, relay.call.upload.body, side)
    if dialect.facts.handoff is HandoffStyle.AT_ONCE:
        await _at_once(prefill, relay, changes)
    else:
        await _in_sequence(dialect, prefill, relay, changes)


async def _in_sequence(dialect: Dialect, prefill: Exchange, relay: Relay, changes: Changes) -> None:
    call = relay.call
    try:
        await prefill.run(changes)
        changes = dialect.decode_changes(call.path, call.upload.body, bytes(prefill.held))
    except EngineFailure as failure:
        raise PrefillFailure(failure) from None
    relay.routed.end_prefill(Outcome.OK, time.monotonic())
    prefill.held.clear()
    relay.quiet_since = time.monotonic()
    return await relay.run(changes)


async def _at_once(prefill: Exchange, relay: Relay, changes: Changes) -> None:
    # As a whole reply, the prefill side's errors have a status.
    prefilling = asyncio.create_task(prefill.run({**changes, **NOT_STREAMED}))
    decoding = asyncio.create_task(relay.run(changes))
    try:
        await asyncio.wait((prefilling, decoding), return_when=asyncio.FIRST_COMPLETED)
        if not prefilling.done() and not decoding.exception():
            await asyncio.wait((prefilling,), timeout=_PREFILL_TRAILS_SECONDS)
        if prefilling.done():
            failure = prefilling.exception()
            if failure is None:
                relay.routed.end_prefill(Outcome.OK, time.monotonic())
            # Once the decode side has a token, it needs nothing more from the other.
            elif relay.lease.prefilled_at is not None or relay.call.response.ended:
                relay.routed.end_prefill(Outcome.FAILED, time.monotonic())
            else:
                raise PrefillFailure(failure) if isinstance(failure, EngineFailure) else failure
        return await decoding
    finally:
        for task, exchange in ((prefilling, prefill), (decoding, relay)):
            exchange.hang_up()
            if not task.cancel() and not task.cancelled():
                task.exception()
