"""The mocker's engine, with as much of a sidecar as routers need: deltas, loads and heartbeats."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Protocol

from kvroute_bench.report import Tally
from kvroute_bench.sim.clock import Clock
from kvroute_common import wire
from kvroute_common.hashing import pack_hashes
from kvroute_mocker.core import (
    Engine,
    EngineConfig,
    KvEvent,
    Listener,
    PassMetrics,
    Removed,
    Request,
    Stage,
    Stored,
)

# How often a sidecar reads its engine's metrics.
LOAD_POLL_S = 0.25
_EPOCH = 1


class Caller(Protocol):
    """The `context` of every request given to a worker."""

    def on_output(self, request: Request, generated: int) -> None: ...

    def on_transferred(self) -> None: ...


class SimWorker(Listener):
    def __init__(
        self,
        worker_id: str,
        role: wire.Role,
        config: EngineConfig,
        clock: Clock,
        publish: Callable[[wire.WorkerMessage], None],
        tally: Tally,
    ) -> None:
        self.id = worker_id
        self.role = role
        self._is_draining = False
        self._engine = Engine(config, self)
        self._clock = clock
        self._publish = publish
        self._tally = tally
        self._blocks: dict[wire.Tier, set[int]] = {wire.Tier.DEVICE: set(), wire.Tier.HOST: set()}
        self._xors = dict.fromkeys(self._blocks, 0)
        self._seq = 0
        self._wake_at = math.inf
        self._is_poll_due = False
        clock.repeat(wire.HEARTBEAT_SECONDS, self._beat)

    def submit(self, request: Request) -> None:
        """Raises ValueError for a request that could never run."""
        self._engine.submit(request, self._clock.now)
        self._schedule_wake()

    def cancel(self, request: Request) -> None:
        self._engine.cancel(request, self._clock.now)
        self._schedule_wake()

    def drain(self) -> None:
        self._is_draining = True
        self._publish(self._heartbeat())

    def snapshot(self, request: bytes) -> bytes:
        """Each tier is one page."""
        page = wire.decode_snapshot_request(request).page
        tier, pages = wire.Tier(page), len(self._blocks)
        blocks = pack_hashes(list(self._blocks[tier]))
        return wire.encode(wire.SnapshotPage(1, _EPOCH, self._seq, page, pages, tier, blocks))

    def kv_events(self, rank: int, events: Sequence[KvEvent], now: float) -> None:
        for event in events:
            if isinstance(event, Stored):
                held = self._blocks[event.tier]
                self._send_delta(event.tier, stored=[h for h in event.hashes if h not in held])
            elif isinstance(event, Removed):
                self._send_delta(event.tier, removed=event.hashes)

    def output(self, request: Request, now: float) -> None:
        caller: Caller = request.context
        self._clock.send(caller.on_output, request, request.generated)

    def stage(self, request: Request, stage: Stage, now: float) -> None:
        if stage is Stage.RECEIVED:
            caller: Caller = request.context
            self._clock.send(caller.on_transferred)

    def load(self, rank: int, load: wire.Load, now: float) -> None:
        if not self._is_poll_due:
            self._is_poll_due = True
            self._clock.at((now // LOAD_POLL_S + 1) * LOAD_POLL_S, self._poll)

    def pass_done(self, rank: int, metrics: PassMetrics, now: float) -> None:
        self._tally.token_gap(metrics.seconds / metrics.passes, metrics.decode_tokens)

    def _send_delta(
        self, tier: wire.Tier, removed: Sequence[int] = (), stored: Sequence[int] = ()
    ) -> None:
        self._blocks[tier].difference_update(removed)
        self._blocks[tier].update(stored)
        self._xors[tier] = reduce(operator.xor, (*removed, *stored), self._xors[tier])
        self._seq += 1
        packed = {"removed": pack_hashes(removed), "stored": pack_hashes(stored)}
        self._publish(wire.Delta(self.id, 0, _EPOCH, self._seq, tier, False, **packed))

    def _schedule_wake(self) -> None:
        if self._engine.wake_at < self._wake_at:
            self._wake_at = self._engine.wake_at
            self._clock.at(self._wake_at, self._wake)

    def _wake(self) -> None:
        # A command may have brought the wake forward, which leaves the earlier call stale.
        if self._clock.now == self._wake_at:
            self._wake_at = math.inf
            self._engine.advance(self._clock.now)
            self._schedule_wake()

    def _poll(self) -> None:
        self._is_poll_due = False
        self._publish(wire.LoadReport(self.id, 0, self._engine.loads[0]))

    def _beat(self) -> bool:
        has_left = self._is_draining and not self._engine.loads[0].used_blocks
        self._publish(wire.Goodbye(self.id) if has_left else self._heartbeat())
        return not has_left

    def _heartbeat(self) -> wire.Heartbeat:
        config = self._engine.config
        digests = tuple(
            wire.TierDigest(tier, len(blocks), self._xors[tier])
            for tier, blocks in self._blocks.items()
            if blocks
        )
        rank = wire.RankState(
            0,
            _EPOCH,
            self._seq,
            digests,
            True,
            config.capacity_blocks,
            self._engine.loads[0],
            host_capacity_blocks=config.host_capacity_blocks,
        )
        return wire.Heartbeat(
            self.id,
            f"http://{self.id}",
            "vllm",
            (rank,),
            role=self.role,
            state="draining" if self._is_draining else "ready",
            block_size=config.block_size,
        )
