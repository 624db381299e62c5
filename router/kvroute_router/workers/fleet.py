"""The workers of one pool. Messages, probe results and the time go in; no I/O is done here."""

import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from kvroute_common import wire
from kvroute_common.wire import Delta, Heartbeat, Load, LoadReport, Tier, WorkerState
from kvroute_router.base.faults import Fault
from kvroute_router.base.metrics import Metrics
from kvroute_router.base.recent import RecentRatio
from kvroute_router.index import new_index
from kvroute_router.workers import loads
from kvroute_router.workers.cache_copy import CacheCopy
from kvroute_router.workers.dns_members import DnsMembers
from kvroute_router.workers.groups import Groups
from kvroute_router.workers.guessed_cache import GuessedCache
from kvroute_router.workers.model_filter import ModelFilter
from kvroute_router.workers.snapshots import Snapshots
from kvroute_router.workers.worker import Target, Worker

log = logging.getLogger(__name__)

SILENT_AFTER_SECONDS = 3 * wire.HEARTBEAT_SECONDS
FORGET_AFTER_SECONDS = 20.0
# Another pod may get the address of one that died, and pass its health checks.
LOST_AFTER_SECONDS = 3.0
FAILED_PROBES_TO_DOWN = 2
MAX_TARGETS = 4096


class Fleet:
    """`models` and `adapters` are known even while no worker serves them."""

    def __init__(
        self,
        metrics: Metrics,
        rng: random.Random | None = None,
        models: Sequence[str] = (),
        adapters: Sequence[str] = (),
        listing: DnsMembers | None = None,
        on_stored: Callable[[Target, bytes, float], None] = lambda target, hashes, now: None,
        on_removed: Callable[[Target], None] = lambda target: None,
        model_filter: ModelFilter | None = None,
    ) -> None:
        self.metrics = metrics
        self.index = new_index()
        self.guesses = new_index()
        self.loads = loads.LoadTable()
        self.snapshots = Snapshots(metrics, rng or random.Random())
        self.listing = listing
        self.model_filter = model_filter
        self.workers: dict[str, Worker] = {}
        self.groups = Groups(self.workers, lambda: self.model_names)
        # Those that are paused, or barred from some kind of request.
        self.restricted: set[Worker] = set()
        # By the engines' own counters.
        self.hit_rate = RecentRatio()
        # Where the first worker to name a model says that its files are.
        self.model_source = ""
        # How late the router itself has run, in all, and when it last did.
        self.lag_seconds, self.lagged_at = 0.0, float("-inf")
        self._on_stored = on_stored
        self._on_removed = on_removed
        self._own_names = {**dict.fromkeys(models, False), **dict.fromkeys(adapters, True)}
        self._names: dict[str, bool] | None = None
        self._leaving: list[Target] = []
        self._target_count = 0

    def targets(self) -> Iterator[Target]:
        for worker in self.workers.values():
            yield from worker.targets.values()

    def target(self, worker_id: str, rank: int) -> Target | None:
        worker = self.workers.get(worker_id)
        return worker.targets.get(rank) if worker else None

    @property
    def model_names(self) -> dict[str, bool]:
        """Every name that a request may ask for, and whether it is a LoRA adapter."""
        if self._names is None:
            self._names = dict(self._own_names)
            for worker in self.workers.values():
                self._names.update(dict.fromkeys(worker.info.models, False))
                self._names.update(dict.fromkeys(worker.info.adapters, True))
                self._names.update(dict.fromkeys(worker.info.pending_adapters, True))
        return self._names

    def name_adapters(self, adapters: Iterable[str]) -> None:
        """Replaces those that are known even while no worker serves them."""
        models = {name: False for name, is_adapter in self._own_names.items() if not is_adapter}
        self._own_names = models | dict.fromkeys(adapters, True)
        self._on_names_changed()

    def on_message(self, payload: bytes, now: float) -> None:
        try:
            message = wire.decode_worker_message(payload)
        except wire.MALFORMED:
            self.metrics.dropped_messages.labels("malformed").inc()
        else:
            self.apply(message, now)

    def apply(self, message: wire.WorkerMessage, now: float) -> None:
        """Afterwards, `snapshots.due` may have requests to send."""
        if isinstance(message, Delta):
            self._on_delta(message, now)
        elif isinstance(message, LoadReport):
            if target := self.target(message.worker, message.rank):
                self._set_load(target, message.load, now)
        elif isinstance(message, Heartbeat):
            self._on_heartbeat(message, now)
        elif worker := self.workers.get(message.worker):
            self._remove(worker, "it has drained", now)

    def on_listing_changed(self, now: float) -> None:
        """Adds the listed addresses that no sidecar has spoken for."""
        assert self.listing is not None
        known_urls = {worker.url for worker in self.workers.values()}
        for info in self.listing.stand_ins(now):
            if info.url not in known_urls and self._target_count < MAX_TARGETS:
                worker = Worker(info, "unhealthy", listed_at=now, down_since=now)
                self.workers[info.worker] = worker
                self._add_target(worker, 0)

    def on_lag(self, seconds: float, now: float) -> None:
        """The router itself ran late, so what it has not heard meanwhile is no worker's fault."""
        self.lag_seconds += seconds
        self.lagged_at = now
        for worker in self.workers.values():
            if worker.heard_at is not None:
                worker.heard_at = min(worker.heard_at + seconds, now)

    def needing_probes(self) -> list[Worker]:
        return [w for w in self.workers.values() if w.is_silent]

    def on_probe(self, worker: Worker, state: WorkerState, now: float) -> None:
        """The router's own check, which decides a worker's state only while its sidecar is mute."""
        if self.workers.get(worker.id) is not worker:
            return
        worker.failed_probes = worker.failed_probes + 1 if state == "unhealthy" else 0
        if not worker.is_silent or 0 < worker.failed_probes < FAILED_PROBES_TO_DOWN:
            return
        if state == "unhealthy" and not worker.is_down:
            # An engine that comes back has probably restarted, and no sidecar is there to say so.
            for target in worker.targets.values():
                target.copy.forget()
                self._drop_history(target)
        if state != "ready" or worker.reported_state != "draining":
            self._set_state(worker, state, now)

    def eject(self, worker: Worker, fault: Fault, now: float) -> bool:
        """Does nothing, and returns False, if that would leave less than half of the pool."""
        ready = [w for w in self.workers.values() if w.reported_state == "ready"]
        if 2 * (1 + sum(w.standing.ejected_for is not None for w in ready)) > len(ready):
            return False
        log.warning(
            "worker %s is ejected, as it fails where its peers do not: %s", worker.id, fault
        )
        worker.standing.eject(fault, now)
        self.metrics.ejections.inc()
        self.groups.clear()
        return True

    def readmit(self, worker: Worker, is_cured: bool, now: float) -> None:
        log.info("worker %s is back in routing", worker.id)
        worker.standing.ejected_for = worker.standing.full_since = None
        worker.standing.readmitted_at = now
        if is_cured:
            worker.standing.lift_bars()
        self.groups.clear()

    def remember(self, target: Target, hashes: bytes, now: float, is_chain: bool = False) -> None:
        """Notes a prompt that the target ran, in case its events never say so."""
        if target.history is None:
            target.history = GuessedCache(self.guesses, now)
            self.groups.clear()
        target.history.add(hashes, now)
        target.history.has_chains |= is_chain
        if target.history.age(target.capacity_blocks, now):
            self.groups.clear()

    def tick(self, now: float) -> None:
        """Call a few times a second."""
        for worker in list(self.workers.values()):
            self._watch(worker, now)
        self.restricted = {worker for worker in self.restricted if worker.standing.review_bars(now)}
        for target in self.targets():
            if history := target.history:
                if (target.routing == "exact" and not history.has_chains) or history.is_expired(
                    now
                ):
                    self._drop_history(target)
                elif history.age(target.capacity_blocks, now):
                    self.groups.clear()
        for target in [target for target in self._leaving if not target.own_requests]:
            self._leaving.remove(target)
            self.loads.release(target.slot)

    def sweep(self) -> bool:
        """Frees a slice of what dropped caches held. Returns whether more is left."""
        return self.index.sweep() or self.guesses.sweep()

    def _on_delta(self, delta: Delta, now: float) -> None:
        target = self.target(delta.worker, delta.rank)
        if target is None:
            return
        target.copy.on_delta(delta)
        if target.copy.doubt is not None:
            target.disturbed_at = now
            self.snapshots.want(target)
        if delta.stored and delta.tier == Tier.DEVICE:
            target.stored_at = now
            self._on_stored(target, delta.stored, now)

    def _on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        worker = self._admit(heartbeat, now)
        if worker is None:
            return
        before, worker.info = worker.info, heartbeat
        if worker.is_silent and worker.heard_at is not None:
            log.info("worker %s is heard from again", worker.id)
        worker.heard_at, worker.is_silent, worker.failed_probes = now, False, 0
        worker.successor = worker.lost_since = None
        if msgspec.structs.replace(before, ranks=heartbeat.ranks) != heartbeat:
            self._on_names_changed()
        if not self.model_source:
            self.model_source = heartbeat.model_source or next(iter(heartbeat.models), "")
        self._set_state(worker, heartbeat.state, now)
        for rank in worker.targets.keys() - {state.rank for state in heartbeat.ranks}:
            self._remove_target(worker.targets[rank])
        for state in heartbeat.ranks:
            target = worker.targets.get(state.rank) or self._add_target(worker, state.rank)
            target.is_complete = state.complete
            target.capacity_blocks = state.capacity_blocks
            target.host_capacity_blocks = state.host_capacity_blocks
            capacity_tokens = state.capacity_blocks * heartbeat.block_size
            self.loads.values[loads.CAPACITY_TOKENS, target.slot] = capacity_tokens
            self._set_load(target, state.load, now)
            target.copy.on_heartbeat(state)
            if target.copy.doubt is None or target.synced_at is None:
                target.synced_at = now
            if target.copy.doubt is not None:
                target.disturbed_at = now
                self.snapshots.want(target)

    def _admit(self, heartbeat: Heartbeat, now: float) -> Worker | None:
        worker = self.workers.get(heartbeat.worker)
        if self.model_filter and not self.model_filter.takes(heartbeat):
            if worker is not None:
                self._remove(worker, "it serves another model", now)
            return None
        is_moved = worker is None or worker.url != heartbeat.url
        if is_moved and self.listing and not self.listing.allows(heartbeat.url):
            self.metrics.dropped_messages.labels("unlisted").inc()
            self.listing.on_refusal(heartbeat, now)
            return None
        added_targets = len(heartbeat.ranks) - (len(worker.targets) if worker else 0)
        if self._target_count + added_targets > MAX_TARGETS:
            self.metrics.dropped_messages.labels("pool_full").inc()
            return None
        return self._join(worker, heartbeat, now) if is_moved else worker

    def _join(self, worker: Worker | None, heartbeat: Heartbeat, now: float) -> Worker:
        """Takes in a new worker, or a known one at a new address."""
        for other in list(self.workers.values()):
            if other.url != heartbeat.url:
                continue
            if not other.is_silent:
                other.successor = heartbeat.worker
            elif worker is None and other.heard_at is None:
                # Found by DNS first: the same engine, so its requests in flight carry over.
                worker = self.workers.pop(other.id)
            else:
                self._remove(other, f"{heartbeat.worker} has its address", now)
        if worker is not None and worker.heard_at is not None:
            if now - worker.moved_at < SILENT_AFTER_SECONDS:
                worker.is_duplicate_until = now + SILENT_AFTER_SECONDS
            worker.moved_at = now
        worker = self.workers[heartbeat.worker] = worker or Worker(heartbeat, heartbeat.state)
        if now >= worker.is_duplicate_until:
            log.info("worker %s joins at %s", heartbeat.worker, heartbeat.url)
        self._on_names_changed()
        return worker

    def _watch(self, worker: Worker, now: float) -> None:
        if not worker.is_silent:
            if now - (worker.heard_at or 0.0) <= SILENT_AFTER_SECONDS:
                return
            if worker.successor in self.workers:
                self._remove(worker, f"{worker.successor} has its address", now)
                return
            log.warning("no heartbeat from worker %s: routing on what was last known", worker.id)
            worker.is_silent = True
            for target in worker.targets.values():
                target.synced_at = None
        for target in worker.targets.values():
            # At every tick, or the requests sent since its last report would add up for ever.
            self._set_load(target, Load(), now)
            target.disturbed_at = now
        is_listed = self.listing is not None and self.listing.allows(worker.url)
        down_seconds = 0.0 if worker.down_since is None else now - worker.down_since
        worker.lost_since = None if is_listed else worker.lost_since or now
        is_lost = now - (worker.lost_since or now) > LOST_AFTER_SECONDS
        if worker.reported_state == "draining" and not is_listed:
            self._remove(worker, "it was draining and has gone quiet", now)
        elif self.listing and not is_listed and (is_lost or worker.reported_state != "ready"):
            self._remove(worker, "DNS no longer lists it", now)
        elif down_seconds > FORGET_AFTER_SECONDS and not is_listed:
            self._remove(worker, "neither its sidecar nor its engine answers", now)

    def _set_state(self, worker: Worker, state: WorkerState, now: float) -> None:
        if state != "unhealthy":
            worker.down_since = None
        elif worker.down_since is None:
            worker.down_since = worker.standing.died_at = now
            for target in worker.targets.values():
                target.disturbed_at = now
        if state != worker.reported_state:
            log.info("worker %s is %s", worker.id, state)
            worker.reported_state = state
            self.groups.clear()

    def _set_load(self, target: Target, load: Load, now: float) -> None:
        before, target.load = target.load, load
        self.loads.values[loads.SENT_SINCE_REPORT, target.slot] = 0
        if load == before:
            return
        if load.kv_usage and load.kv_usage != before.kv_usage:
            target.progress_at = now
        waiting = load.waiting_requests or 0
        values, slot = self.loads.values, target.slot
        values[loads.ENGINE_REQUESTS, slot] = (load.running_requests or 0) + waiting
        values[loads.WAITING_REQUESTS, slot] = waiting
        values[loads.KV_USAGE, slot] = load.kv_usage or 0.0
        if load.prefix_query_tokens is not None and before.prefix_query_tokens is not None:
            queried = load.prefix_query_tokens - before.prefix_query_tokens
            hit = (load.prefix_hit_tokens or 0) - (before.prefix_hit_tokens or 0)
            if queried > 0 and 0 <= hit <= queried:
                self.hit_rate.add(hit, queried, now)

    def _add_target(self, worker: Worker, rank: int) -> Target:
        copy = CacheCopy(self.index, self.groups.clear)
        target = worker.targets[rank] = Target(worker, rank, self.loads.allocate(), copy)
        self._target_count += 1
        self.groups.clear()
        return target

    def _remove_target(self, target: Target) -> None:
        del target.worker.targets[target.rank]
        self._target_count -= 1
        target.is_removed = True
        target.copy.close()
        self._drop_history(target)
        self._leaving.append(target)
        self.groups.clear()
        self._on_removed(target)

    def _remove(self, worker: Worker, why: str, now: float) -> None:
        log.info("worker %s leaves: %s", worker.id, why)
        del self.workers[worker.id]
        for target in list(worker.targets.values()):
            self._remove_target(target)
        if self.listing:
            self.listing.on_departure(worker.url, now)
        self._on_names_changed()

    def _drop_history(self, target: Target) -> None:
        if target.history:
            target.history.close()
            target.history = None
            self.groups.clear()

    def _on_names_changed(self) -> None:
        self._names = None
        self.groups.clear()
