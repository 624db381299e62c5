"""A worker is one engine. Each of its data-parallel ranks is a target, with a cache of its own."""

from dataclasses import dataclass, field
from typing import Literal

from kvroute_common.engines import ENGINES
from kvroute_common.wire import Engine, Heartbeat, Load, Role, WorkerState
from kvroute_router.workers.cache_copy import CacheCopy
from kvroute_router.workers.guessed_cache import GuessedCache
from kvroute_router.workers.standing import Standing

# For guessing from history, until the engine's own block size is known.
DEFAULT_BLOCK_SIZE = 16
# This many prompts in a row that an engine ran and never reported show that events do not match.
UNCONFIRMED_LIMIT = 3


@dataclass(eq=False)
class Worker:
    """`info` is its latest heartbeat, or a stand-in for a worker known only from DNS."""

    info: Heartbeat
    reported_state: WorkerState
    heard_at: float | None = None
    # No heartbeat lately, so the router checks its health and guesses at changes to its cache.
    is_silent: bool = True
    # When DNS named it, if that came before any heartbeat.
    listed_at: float = float("-inf")
    down_since: float | None = None
    failed_probes: int = 0
    # A worker that has joined at the same address since this one was last heard.
    successor: str | None = None
    # A name that keeps changing its address belongs to two sidecars.
    moved_at: float = float("-inf")
    is_duplicate_until: float = float("-inf")
    # Since when it has been both silent and missing from DNS.
    lost_since: float | None = None
    standing: Standing = field(default_factory=Standing)
    targets: dict[int, "Target"] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.info.worker

    @property
    def url(self) -> str:
        return self.info.url

    @property
    def engine(self) -> Engine:
        return self.info.engine

    @property
    def role(self) -> Role:
        return self.info.role

    @property
    def block_size(self) -> int:
        return self.info.block_size or DEFAULT_BLOCK_SIZE

    @property
    def context_tokens(self) -> float:
        """A worker that has not said is taken to fit anything."""
        return self.info.max_model_len or float("inf")

    @property
    def state(self) -> WorkerState:
        if self.reported_state == "ready" and self.standing.ejected_for:
            return "unhealthy"
        return self.reported_state

    @property
    def is_down(self) -> bool:
        """Its engine fails health checks, so requests that wait on it will not be answered."""
        return self.reported_state == "unhealthy"

    @property
    def can_serve_alone(self) -> bool:
        """Whether it takes requests that come with no hand-off."""
        return ENGINES[self.engine].serves_alone(self.role)


@dataclass(eq=False, slots=True)
class Target:
    worker: Worker
    rank: int
    # Its column in the load table, which stays its own until its last request has ended.
    slot: int
    copy: CacheCopy
    history: GuessedCache | None = None
    load: Load = field(default_factory=Load)
    capacity_blocks: int = 0
    host_capacity_blocks: int = 0
    is_complete: bool = False
    is_removed: bool = False
    stored_at: float = float("-inf")
    # When it last showed, other than by its events, that it is generating.
    progress_at: float = float("-inf")
    # When it was found to have hung. Requests that were already waiting there should move.
    stalled_at: float = float("-inf")
    # When its events may last have gone astray through a fault that is not of their settings.
    disturbed_at: float = float("-inf")
    # When a heartbeat last found the copy in step, or else when the target was first heard of.
    synced_at: float | None = None
    # Prompts in a row that it ran and never reported, and whether it reported nothing at all.
    unconfirmed_prompts: int = 0
    is_eventless: bool = False
    # This router's part of the load.
    own_requests: int = 0
    own_prefill_tokens: int = 0
    own_prefill_pairs: int = 0
    own_context_tokens: int = 0

    @property
    def active_at(self) -> float:
        return max(self.progress_at, self.stored_at)

    @property
    def is_synced(self) -> bool:
        return self.copy.doubt is None and not self.worker.is_silent

    @property
    def reports_blocks(self) -> bool:
        """Whether a prompt sent here should soon show up in the index."""
        return self.is_synced and self.is_complete and self.worker.info.has_events

    @property
    def routing(self) -> Literal["exact", "approximate"]:
        is_exact = self.reports_blocks and self.unconfirmed_prompts < UNCONFIRMED_LIMIT
        return "exact" if is_exact else "approximate"
