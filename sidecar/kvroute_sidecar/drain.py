"""Decides when a worker that was asked to leave has finished its requests."""

from collections.abc import Sequence

from kvroute_common.wire import Load, Role

# Requests already on their way must reach the engine before its zero can be believed.
NOTICE_SECONDS = 2.0
# Without the bus, routers find out only when they miss heartbeats and poll /readyz.
NOTICE_WITHOUT_BUS_SECONDS = 6.0
# A request that is being tokenized is in no gauge yet, so one idle reading is not enough.
IDLE_SECONDS = 0.5


class Drain:
    def __init__(self, role: Role, deadline: float, now: float) -> None:
        self.deadline = deadline
        self.finished = False
        self._role = role
        self._started_at = now
        self._noticed_at = now + NOTICE_SECONDS
        self._idle_since: float | None = None

    def on_bus_down(self) -> None:
        self._noticed_at = self._started_at + NOTICE_WITHOUT_BUS_SECONDS

    def on_loads(self, loads: Sequence[Load], engine_is_up: bool, now: float) -> None:
        """An unknown load is waited out, unless the engine is down and can finish nothing."""
        unknown = all(load.running_requests is None for load in loads)
        idle = all(map(self._is_idle, loads)) or (unknown and not engine_is_up)
        if not idle or now < self._noticed_at:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = now
        elif now - self._idle_since >= IDLE_SECONDS:
            self.finished = True

    def _is_idle(self, load: Load) -> bool:
        # A prefill worker holds a finished prompt's blocks until a decode worker has read them.
        handing_off = self._role == "prefill" and (load.used_blocks or 0) > 1
        return load.running_requests == 0 and not load.waiting_requests and not handing_off
