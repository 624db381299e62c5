"""The choices about routing that are the user's to make."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RoutingSettings:
    # A worker with more prefill than this is saturated. Far less starves the engine's batching.
    saturation_tokens: int = 8192
    # 0 turns the queue off.
    queue_requests: int = 2048
    queue_bytes: int = 256 * 2**20
    queue_seconds: float = 60.0
    # Whether a request that is not cached waits while it would evict active conversations.
    admission: bool = True
    # How long a request waits for a pool with no worker; 0 refuses it at once.
    wake_seconds: float = 0.0
    session_seconds: float = 600.0
    learn_speed: bool = True
    # With no more than this to compute, a hand-off costs more than the prefill that it saves.
    local_prefill_tokens: int = 512
