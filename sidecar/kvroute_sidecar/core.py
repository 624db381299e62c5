"""Every decision of a sidecar. It takes frames, readings and a time, and returns what to send."""

import logging
from collections.abc import Sequence
from itertools import zip_longest
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from kvroute_common import wire
from kvroute_common.engines import BY_OWNER
from kvroute_common.wire import Goodbye, Heartbeat, Load, LoadReport, WorkerMessage, WorkerState
from kvroute_sidecar import checkpoint
from kvroute_sidecar.adapters import Adapters
from kvroute_sidecar.batcher import Batcher
from kvroute_sidecar.checkpoint import Checkpoint, RankCheckpoint
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.drain import Drain
from kvroute_sidecar.engines import DIALECTS, batches
from kvroute_sidecar.engines.base import Description, RankReading, Reading
from kvroute_sidecar.events import Counts, MalformedError
from kvroute_sidecar.problems import event_problem, follows_no_group, not_published
from kvroute_sidecar.rank import Rank
from kvroute_sidecar.regroup import hashed_block_size
from kvroute_sidecar.sequencer import ReplayRequest
from kvroute_sidecar.snapshots import Snapshots

log = logging.getLogger(__name__)

# News and roll calls bring a heartbeat forward, but no closer than this to the last.
MIN_HEARTBEAT_GAP_SECONDS = 0.1
# A starting sidecar keeps quiet until it knows its engine, so that routers keep what they had.
MAX_START_SECONDS = 3.0
STALE_READING_SECONDS = 5.0
NO_LOAD_SECONDS = 15.0
# An engine binds its event socket before it is healthy, and ZeroMQ tries ten times a second.
CONNECT_SECONDS = 3.0


class Output(NamedTuple):
    """`messages` go on the worker's subject, in order. `replays` are by rank."""

    messages: list[WorkerMessage]
    replays: dict[int, ReplayRequest]


class SidecarCore:
    """Call `poll` after any other method, and again at `due_at`."""

    def __init__(self, config: SidecarConfig, epoch: int, now: float) -> None:
        self.config = config
        self.dialect = DIALECTS[config.engine]()
        self.counts = Counts()
        self.ranks: list[Rank] = []
        self.description = Description()
        self.adapters = Adapters()
        self.drain: Drain | None = None
        self.problem = ""
        # The shell sets these.
        self.max_payload = 2**20
        self.sidecar_port = 0
        # Its owner is about to stop the engine, and will not wait for a drain of ours.
        self.is_withdrawn = False
        self.access_problem = ""
        self._epoch = epoch
        self._snapshots = Snapshots(first_id=epoch // 2 + 1)
        self._flushed: list[WorkerMessage] = []
        self._reading = Reading()
        self._read_at = -inf
        self._no_load_since = inf
        self._engine_started_at: float | None = None
        self._healthy: bool | None = None
        self._healthy_since = inf
        self._quiet_until = now + MAX_START_SECONDS
        self._heartbeat_at, self._last_heartbeat_at = now, -inf
        self._announced: tuple[object, ...] = ()
        self._resize(config.dp_size or 1)

    @property
    def state(self) -> WorkerState:
        if self.drain:
            return "draining"
        is_still = self._reading.asleep or any(rank.is_stalled for rank in self.ranks)
        if is_still or not self._healthy:
            return "unhealthy"
        return "draining" if self.is_withdrawn else "ready"

    @property
    def is_up(self) -> bool:
        return bool(self._healthy)

    @property
    def page_size(self) -> int:
        """The events know best: hybrid models and context parallelism change the size."""
        from_events = max(rank.cache.layout.page_size for rank in self.ranks)
        return from_events or self.description.block_size or self._reading.block_size

    @property
    def due_at(self) -> float:
        timers = (
            timer.due_at
            for rank in self.ranks
            for timer in (rank.batcher, rank.debouncer, rank.sequencer)
        )
        return min(max(self._heartbeat_at, self._quiet_until), *timers)

    def on_event_frames(self, rank: int, frames: Sequence[bytes], now: float) -> None:
        if batch := self._split(frames, is_reply=False):
            self.ranks[rank].sequencer.on_live(*batch, now)

    def on_replay_frames(self, rank: int, frames: Sequence[bytes], now: float) -> None:
        if batch := self._split(frames, is_reply=True):
            self.ranks[rank].sequencer.on_replayed(*batch, now)

    def on_polled_events(self, body: bytes, now: float) -> None:
        """Takes a reply from the dialect's `events_path`, which serves all ranks."""
        try:
            for rank, seq, payload in self.dialect.split_polled(body):
                self._resize(max(rank + 1, len(self.ranks)))
                sequencer = self.ranks[rank].sequencer
                if seq < sequencer.next_seq:
                    # No event is served twice, though a new process's first looks the same.
                    sequencer.restart(now)
                sequencer.on_live(seq, payload, now)
        except MalformedError:
            self.counts["malformed_engine_messages"] += 1
            self.on_interruption(None, now)

    def on_interruption(self, rank: int | None, now: float) -> None:
        """The connection that brings a rank's events, or all ranks', broke or is new."""
        for each in self.ranks if rank is None else [self.ranks[rank]]:
            each.sequencer.suspect(now)

    def on_health(self, healthy: bool, now: float) -> None:
        if healthy != self._healthy:
            log.info("the engine of %s is %s", self.config.worker_id, "up" if healthy else "not up")
            self._healthy, self._healthy_since = healthy, now if healthy else inf

    def on_description(self, description: Description) -> None:
        self.description = description
        paths = dict(zip_longest(description.adapters, description.adapter_paths, fillvalue=""))
        for adapter in self.adapters.on_loaded(paths):
            for rank in self.ranks:
                rank.cache.on_adapter_changed(adapter, adapter not in paths)
        if size := self.config.dp_size or description.dp_size:
            self._resize(size)

    def on_reading(self, reading: Reading, now: float) -> None:
        self._reading, self._read_at = reading, now
        # With external load balancing, an engine's first rank need not be 0.
        lists_all_ranks = self.dialect.lists_all_ranks and bool(reading.ranks)
        first = min(reading.ranks) if lists_all_ranks else 0
        size = self.config.dp_size or max(reading.ranks, default=0) - first + 1
        self._resize(size if lists_all_ranks else max(size, len(self.ranks)))
        self._no_load_since = inf if reading.ranks else min(self._no_load_since, now)
        if reading.started_at is not None:
            changed = self._engine_started_at not in (None, reading.started_at)
            self._engine_started_at = reading.started_at
            for rank in self.ranks:
                rank.sequencer.on_start_time(changed, now)
        block_size = hashed_block_size(self.page_size)
        for number, rank in enumerate(self.ranks, start=first):
            if reading.ranks:
                rank.cache.engine_rank = number
            own = reading.ranks.get(number, RankReading())
            if not self.description.has_cache:
                # Its prompts then owe no events.
                own = replace(own, computed_prompt_tokens=None)
            rank.on_reading(own, block_size, now)
        self._advance_drain(now)

    def on_roll_call(self, now: float) -> None:
        soonest = max(now, self._last_heartbeat_at + MIN_HEARTBEAT_GAP_SECONDS)
        self._heartbeat_at = min(self._heartbeat_at, soonest)

    def start_drain(self, seconds_left: float, now: float) -> None:
        log.info("draining %s for at most %.0f s", self.config.worker_id, max(0, seconds_left))
        self.drain = Drain(self.config.role, now + seconds_left, now)

    def answer_snapshot(self, payload: bytes, now: float) -> bytes:
        reply: wire.SnapshotReply
        try:
            request = wire.decode_snapshot_request(payload)
        except wire.MALFORMED:
            self.counts["malformed_bus_messages"] += 1
            return wire.encode(wire.SnapshotRefused("malformed request"))
        if request.rank >= len(self.ranks):
            reply = wire.SnapshotRefused("unknown rank")
        elif request.snapshot_id:
            reply = self._snapshots.page(request.snapshot_id, request.rank, request.page, now)
        else:
            rank = self.ranks[request.rank]
            self._flushed += rank.batcher.flush(now)
            reply = self._snapshots.first_page(rank.cache, self.max_payload, now)
        served = isinstance(reply, wire.SnapshotPage)
        self.counts["snapshot_pages" if served else "snapshot_refusals"] += 1
        return wire.encode(reply)

    def poll(self, now: float) -> Output:
        output = Output(self._flushed, {})
        self._flushed = []
        for number, rank in enumerate(self.ranks):
            if request := rank.sequencer.poll(now):
                output.replays[number] = request
            rank.batcher.limit_bytes(self.max_payload)
        quiet = self._is_starting(now)
        news = (self.state, self.page_size, self.description, self.has_left, self.adapters.changes)
        if (announced := (*news, [r.cache.complete for r in self.ranks])) != self._announced:
            self._announced = announced
            self.on_roll_call(now)
        beat = not quiet and now >= self._heartbeat_at
        for number, rank in enumerate(self.ranks):
            if beat or now >= rank.batcher.due_at:
                output.messages.extend(rank.batcher.flush(now))
            if load := rank.debouncer.poll(now):
                output.messages.append(LoadReport(self.config.worker_id, number, load))
        if quiet or self.has_left:
            output.messages.clear()
        if beat:
            output.messages.append(self._beat(now))
        return output

    @property
    def has_left(self) -> bool:
        return self.drain is not None and self.drain.finished

    def checkpoint(self) -> bytes:
        ranks = [RankCheckpoint(r.sequencer.position(), r.sequencer.fallback) for r in self.ranks]
        return checkpoint.encode(Checkpoint(self._owner, self._engine_started_at, ranks))

    def resume(self, data: bytes, now: float) -> None:
        """Raises UnusableCheckpointError. What it restores is then checked against the engine."""
        saved = checkpoint.decode(data, self._owner)
        self._resize(self.config.dp_size or len(saved.ranks))
        self._engine_started_at = saved.engine_started_at
        for rank, own in zip(self.ranks, saved.ranks, strict=False):
            try:
                rank.sequencer.resume(own.position, own.fallback, now)
            except wire.MALFORMED as error:
                raise checkpoint.UnusableCheckpointError(str(error)) from error

    @property
    def _owner(self) -> tuple[str, ...]:
        config = self.config
        return config.pool, config.worker_id, config.engine, config.engine_url

    def _resize(self, size: int) -> None:
        if size < len(self.ranks):
            del self.ranks[size:]
            # Such a rank would count its deltas from 1 again if it came back.
            self._epoch += 1
        config = self.config
        decode = self.dialect.decode_polled if config.polls_events else self.dialect.decode
        for number in range(len(self.ranks), size):
            batcher = Batcher(config.worker_id, number, self._epoch, config.batch_window_seconds)
            self.ranks.append(Rank(batcher, decode, bool(config.replay), self.counts))

    def _split(self, frames: Sequence[bytes], is_reply: bool) -> tuple[int, bytes] | None:
        try:
            return batches.split_frames(frames, is_reply)
        except MalformedError:
            self.counts["malformed_engine_messages"] += 1
            return None

    def _is_starting(self, now: float) -> bool:
        known = self._healthy is not None and all(rank.sequencer.settled for rank in self.ranks)
        if known or now >= self._quiet_until:
            self._quiet_until = -inf
        return self._quiet_until > now

    def _advance_drain(self, now: float) -> None:
        if self.drain is None or self.drain.finished:
            return
        self.drain.on_loads([rank.load for rank in self.ranks], bool(self._healthy), now)
        if not self.drain.finished and now >= self.drain.deadline:
            log.warning("%s ran out of time to drain", self.config.worker_id)
            self.drain.finished = True

    def _beat(self, now: float) -> Heartbeat | Goodbye:
        self._last_heartbeat_at, self._heartbeat_at = now, now + wire.HEARTBEAT_SECONDS
        self._snapshots.expire(now)
        if now - self._read_at > STALE_READING_SECONDS:
            for rank in self.ranks:
                rank.load = Load()
            self._advance_drain(now)
        config, description = self.config, self.description
        if self.has_left:
            return Goodbye(config.worker_id)
        self._report(self._find_problem(now)[:1000])
        deaf = (
            self._is_unheard(r, now) or r.is_silent(now) or follows_no_group(r) for r in self.ranks
        )
        hosts_handoffs = self.dialect.facts.bootstrap_port(config.role)
        return Heartbeat(
            worker=config.worker_id,
            url=config.url,
            engine=config.engine,
            ranks=tuple(rank.state(now) for rank in self.ranks),
            models=description.models,
            adapters=self.adapters.served,
            pending_adapters=self.adapters.pending,
            model_source=description.model_source,
            max_model_len=description.max_model_len,
            role=config.role,
            state=self.state,
            block_size=hashed_block_size(self.page_size),
            # A worker with no cache is known exactly, and must not be guessed at.
            has_events=not description.has_cache or (self._has_event_source and not all(deaf)),
            problem=self.problem,
            sidecar_port=self.sidecar_port,
            bootstrap_port=config.bootstrap_port if hosts_handoffs else 0,
            hash_scheme=self.dialect.hash_scheme,
            engine_version=description.version,
        )

    @property
    def _has_event_source(self) -> bool:
        return bool(self.config.events_address) or self.config.polls_events

    def _is_unheard(self, rank: Rank, now: float) -> bool:
        is_expected = self.config.is_remote and self.config.events is not None
        return is_expected and not rank.is_connected and now - self._healthy_since > CONNECT_SECONDS

    def _find_problem(self, now: float) -> str:
        config, dialect = self.config, self.dialect
        if (other := BY_OWNER.get(self.description.owner, dialect.facts)) is not dialect.facts:
            return f"the engine is {other.title}: set --engine, or spec.engine, to {other.name}"
        if known := self.access_problem or self.description.problem or self._reading.problem:
            return known
        if stalled := [number for number, rank in enumerate(self.ranks) if rank.is_stalled]:
            return f"the scheduler of rank {stalled[0]} has stopped: it has hung, or is paused"
        engine_ranks = self.description.dp_size or len(self._reading.ranks)
        if config.dp_size and engine_ranks not in (0, config.dp_size) and not config.polls_events:
            return f"--dp-size is {config.dp_size}, but the engine has {engine_ranks} ranks"
        if not dialect.facts.pins_ranks and len(self.ranks) > 1:
            title = dialect.facts.title
            return f"{title} cannot pin a request to a rank, so predicted hits may miss"
        followed = self.ranks if self._has_event_source and self.description.has_cache else []
        if unheard := [rank.batcher.rank for rank in followed if self._is_unheard(rank, now)]:
            return not_published(config, dialect.facts, unheard[0], len(self.ranks))
        if clash := config.port_clash(len(self.ranks)):
            return clash
        for rank in followed:
            if found := event_problem(rank, config, dialect.events_hint, self._healthy_since, now):
                return found
        # An idle TensorRT-LLM has no figures, so only an engine that has run is suspected.
        has_run = any(rank.sequencer.next_seq > 1 for rank in self.ranks)
        if has_run and now - max(self._no_load_since, self._healthy_since) > NO_LOAD_SECONDS:
            return f"the engine reports no load: {dialect.load_hint}"
        return self.adapters.problem

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            self.problem = problem
            level = logging.WARNING if problem else logging.INFO
            log.log(level, "%s: %s", self.config.worker_id, problem or "the problem has cleared")
