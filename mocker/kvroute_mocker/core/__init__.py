"""The simulated engine's scheduling, with no I/O and no clock: callers pass times in seconds."""

from kvroute_mocker.core.config import EngineConfig, Timing
from kvroute_mocker.core.engine import Engine, Listener
from kvroute_mocker.core.events import Cleared, KvEvent, PassMetrics, Removed, Stage, Stored
from kvroute_mocker.core.request import Handoff, Request

__all__ = [
    "Cleared",
    "Engine",
    "EngineConfig",
    "Handoff",
    "KvEvent",
    "Listener",
    "PassMetrics",
    "Removed",
    "Request",
    "Stage",
    "Stored",
    "Timing",
]
