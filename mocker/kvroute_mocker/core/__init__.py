"""The simulated engine's scheduling, with no I/O and no clock: callers pass times in seconds."""

from kvroute_mocker.core.config import EngineConfig
from kvroute_mocker.core.engine import Engine, Listener
from kvroute_mocker.core.events import Cleared, KvEvent, Moved, PassMetrics, Removed, Stage, Stored
from kvroute_mocker.core.request import Handoff, Request
from kvroute_mocker.core.timing import DEFAULT_TIMING, Timing

__all__ = [
    "DEFAULT_TIMING",
    "Cleared",
    "Engine",
    "EngineConfig",
    "Handoff",
    "KvEvent",
    "Listener",
    "Moved",
    "PassMetrics",
    "Removed",
    "Request",
    "Stage",
    "Stored",
    "Timing",
]
