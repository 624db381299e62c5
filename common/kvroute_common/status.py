"""A router's `/status`, which the operator reads. None means unknown, never zero."""

import msgspec

from kvroute_common.wire import Role, WorkerState

# With a `return_chance` below this, most requests are strangers, and a full cache is no fault.
CONVERSATIONAL_CHANCE = 0.6


class WorkerStatus(msgspec.Struct, frozen=True, kw_only=True):
    """One worker, over all its ranks. Load is what every router replica has put on it."""

    worker: str
    url: str
    role: Role = "both"
    state: WorkerState = "ready"
    ranks: int = 1
    active_requests: int = 0
    waiting_requests: int | None = None
    queued_prefill_tokens: int = 0
    # The share of the last ten seconds or so in which it had prompts to prefill.
    prefill_busy: float = 0.0
    kv_usage: float | None = None
    # Recent hits of this router's requests that no other worker could have served.
    unique_hit_tokens: float = 0.0
    # Its part of this router's recent requests.
    traffic_share: float | None = None
    # Those that it serves, and those that its sidecar has yet to load.
    adapters: tuple[str, ...] | None = None
    pending_adapters: tuple[str, ...] = ()


class RoutingHealth(msgspec.Struct, frozen=True):
    """Whether routing rests on the engines' real caches. `reason` is one CamelCase word."""

    ok: bool = True
    reason: str = "Exact"
    message: str = ""


class PoolStatus(msgspec.Struct, frozen=True, kw_only=True):
    """Apart from `workers`, the figures are this router's own: add them up over replicas."""

    router: str
    ready: bool = True
    workers: tuple[WorkerStatus, ...] = ()
    # Held at the router, for a saturated worker or for the first worker to start.
    queued_requests: int = 0
    queued_tokens: int = 0
    in_flight_requests: int = 0
    # Since a request was last queued or in flight, or else since the router started.
    idle_seconds: float = 0.0
    # These describe the last half minute or so.
    requests_per_second: float = 0.0
    prompt_tokens_per_second: float = 0.0
    predicted_hit_rate: float | None = None
    actual_hit_rate: float | None = None
    ttft_mean_ms: float | None = None
    ttft_p90_ms: float | None = None
    # Failed attempts and refusals since the router started, by who was at fault.
    errors: dict[str, int] = {}
    # The share of requests that are matched in each way: router, engine, chain and load.
    matched_by: dict[str, float] = {}
    cache_routing: RoutingHealth = RoutingHealth()
    # Those of `queued_requests` that wait for cache room.
    waiting_for_room: int = 0
    # These three are the whole pool's. The tokens of active conversations over its cache; the
    # chance that a prompt's token is one that came before; and whether the caches suffice.
    working_set: float | None = None
    return_chance: float | None = None
    cache_room: RoutingHealth | None = None
    # Of its API keys, its keys for engines and its certificate.
    credentials: RoutingHealth | None = None
