"""Shares this router's load, promises and bindings with its replicas, and counts theirs.

Each message is the sender's whole load, so the next one makes up for any that was lost.
"""

from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import msgspec

from kvroute_common import wire
from kvroute_common.wire import Count, Name, Rank
from kvroute_router.routing.blame.quarantine import SharedHold
from kvroute_router.routing.state.bindings import SharedBinding
from kvroute_router.routing.state.cache_use import SharedUse
from kvroute_router.routing.state.chains import SharedChain
from kvroute_router.routing.state.pending_blocks import PendingBlocks
from kvroute_router.workers import loads
from kvroute_router.workers.worker import Target

if TYPE_CHECKING:
    from kvroute_router.routing.core import RoutingCore

FULL_SHARE_SECONDS = 1.0
# Each replica decodes every share, so news goes out at once, but after a burst only this often.
MIN_GAP_SECONDS = 0.005
BURST_SHARES = 16
EXPIRY_SECONDS = 3.5
MAX_REPLICAS = 256
MAX_SHARED_PROMISES = 256
HASHES_PER_PROMISE = 32


class SharedLoad(msgspec.Struct, frozen=True, array_like=True):
    worker: Name
    rank: Rank
    requests: Count
    prefill_tokens: Count
    context_tokens: Count
    prefill_pairs: Count = 0


class SharedPending(msgspec.Struct, frozen=True, array_like=True):
    worker: Name
    rank: Rank
    first: Count
    end: Count
    stride: Count
    hashes: bytes

    def __post_init__(self) -> None:
        wire.check_packed(self.hashes)


class RouterShare(msgspec.Struct, frozen=True, omit_defaults=True):
    router: Name
    seq: Count
    loads: list[SharedLoad] = []
    promises: list[SharedPending] = []
    sessions: list[SharedBinding] = []
    responses: list[SharedBinding] = []
    quarantined: list[SharedHold] = []
    uses: list[SharedUse] = []
    chains: list[SharedChain] = []


_NO_LOAD = SharedLoad("", 0, 0, 0, 0)
_decode = msgspec.msgpack.Decoder(RouterShare).decode


@dataclass
class _Replica:
    seq: int = 0
    heard_at: float = 0.0
    loads: dict[Target, SharedLoad] = field(default_factory=dict)
    promises: dict[SharedPending, PendingBlocks] = field(default_factory=dict)


class Replicas:
    def __init__(self, router_id: str, core: "RoutingCore") -> None:
        self.router_id = router_id
        self._core = core
        self._fleet = core.fleet
        self._others: dict[str, _Replica] = {}
        self._seq = 0
        self._may_share_at = self._fully_shared_at = float("-inf")

    def __len__(self) -> int:
        """The other routers that have been heard lately."""
        return len(self._others)

    def share(self, now: float) -> bytes | None:
        """The message to publish now, if one is due. Call it after changes and on every tick."""
        core, in_flight = self._core, self._core.in_flight
        is_full = now - self._fully_shared_at >= FULL_SHARE_SECONDS
        if is_full:
            self._fully_shared_at = now
            self._expire(now)
        elif not (self._others and in_flight.has_news and now >= self._may_share_at):
            return None
        self._seq += 1
        saved_up_at = now - BURST_SHARES * MIN_GAP_SECONDS
        self._may_share_at = max(self._may_share_at, saved_up_at) + MIN_GAP_SECONDS
        promises = (promise for awaited in in_flight.awaited.values() for promise in awaited)
        share = RouterShare(
            self.router_id,
            self._seq,
            [_shared_load(target) for target in in_flight.loaded_targets],
            [_shared_promise(promise) for promise in islice(promises, MAX_SHARED_PROMISES)],
            core.sessions.share(now, with_repeats=is_full),
            core.responses.share(now, with_repeats=is_full),
            core.judge.quarantine.share(now),
            core.cache_use.share(is_heard=bool(self._others)),
            chains=core.chains.share(),
        )
        in_flight.has_news = bool(core.chains)
        return wire.encode(share)

    def on_message(self, payload: bytes, now: float) -> bool:
        """Returns whether it was news from another router."""
        try:
            share = _decode(payload)
        except wire.MALFORMED:
            self._fleet.metrics.dropped_messages.labels("malformed").inc()
            return False
        replica = self._others.get(share.router)
        if replica is None:
            if share.router == self.router_id or len(self._others) >= MAX_REPLICAS:
                return False
            replica = self._others[share.router] = _Replica()
            self._core.unseen.take_seat(self.router_id, self._others)
            # It may have just started, and should not wait a second to learn our load.
            self._fully_shared_at = float("-inf")
        if share.seq <= replica.seq:
            return False
        replica.seq, replica.heard_at = share.seq, now
        self._core.sessions.merge(share.sessions, now)
        self._core.responses.merge(share.responses, now)
        self._core.judge.quarantine.merge(share.quarantined, now)
        self._core.cache_use.merge(share.uses, now)
        self._core.chains.merge(share.chains, now)
        self._replace_promises(replica, share.promises)
        self._replace_loads(replica, share.loads, now)
        return True

    def _expire(self, now: float) -> None:
        for router_id, replica in list(self._others.items()):
            if now - replica.heard_at > EXPIRY_SECONDS:
                self._replace_promises(replica, [])
                self._replace_loads(replica, [], now)
                del self._others[router_id]
                self._core.unseen.take_seat(self.router_id, self._others)

    def _replace_loads(self, replica: _Replica, shared: list[SharedLoad], now: float) -> None:
        before = replica.loads
        found = ((self._fleet.target(load.worker, load.rank), load) for load in shared)
        replica.loads = {target: load for target, load in found if target is not None}
        for target in before | replica.loads:
            old, new = before.get(target, _NO_LOAD), replica.loads.get(target, _NO_LOAD)
            if old == new or target.is_removed:
                continue
            table, prefill = self._fleet.loads, new.prefill_tokens - old.prefill_tokens
            was_idle = not table.values[loads.PREFILL_TOKENS, target.slot]
            context = new.context_tokens - old.context_tokens
            pairs = new.prefill_pairs - old.prefill_pairs
            table.add(target.slot, new.requests - old.requests, prefill, context, pairs)
            if prefill > 0:
                self._core.unseen.on_others_prefill(prefill, now)
            if was_idle or prefill < 0:
                self._core.latency.begin_stretch(target, now)

    def _replace_promises(self, replica: _Replica, shared: list[SharedPending]) -> None:
        current = dict.fromkeys(shared[:MAX_SHARED_PROMISES])
        for gone in [key for key in replica.promises if key not in current]:
            self._core.in_flight.pending.remove(replica.promises.pop(gone))
        for new in current:
            if new in replica.promises or not new.hashes or new.end <= new.first:
                continue
            if target := self._fleet.target(new.worker, new.rank):
                promise = PendingBlocks(target, new.first, new.end, new.hashes, new.stride)
                replica.promises[new] = promise
                self._core.in_flight.pending.add(promise)


def _shared_load(target: Target) -> SharedLoad:
    return SharedLoad(
        target.worker.id,
        target.rank,
        target.own_requests,
        target.own_prefill_tokens,
        max(0, target.own_context_tokens),
        min(target.own_prefill_pairs, 2**53),
    )


def _shared_promise(promise: PendingBlocks) -> SharedPending:
    small = promise.sampled(HASHES_PER_PROMISE)
    target = small.target
    return SharedPending(
        target.worker.id, target.rank, small.first, small.end, small.stride, small.hashes
    )
