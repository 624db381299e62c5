"""Closed-loop users in virtual time."""

from kvroute_bench.sim.blocks import block_hashes
from kvroute_bench.sim.cluster import Cluster
from kvroute_bench.sim.flight import Flight
from kvroute_bench.traces import Trace
from kvroute_bench.traces.users import RETRY_S, User


class Player:
    """As an SDK does, it sends a refused turn again after its Retry-After.

    A turn's TTFT runs from its first try.
    """

    def __init__(self, cluster: Cluster, trace: Trace, user: User) -> None:
        self._cluster = cluster
        self._clock = cluster.clock
        self._trace = trace
        self._user = user
        self._flight: Flight | None = None
        self._clock.at(user.joins_at_s, self._start_turn)

    def unfinished_ttft_s(self) -> float | None:
        """The TTFT of the turn in progress, or its wait so far. None between turns."""
        if self._flight is None:
            return None
        return self._flight.ttft_s or self._clock.now - self._request.arrival_s

    def _start_turn(self) -> None:
        self._request = self._user.turn()._replace(arrival_s=self._clock.now)
        self._hashes = block_hashes(self._request, self._trace, self._cluster.scenario.block_size)
        self._send()

    def _send(self) -> None:
        self._flight = Flight(self._cluster, self._request, self._hashes, self._on_done)
        self._flight.start()

    def _on_done(self) -> None:
        flight, now = self._flight, self._clock.now
        assert flight
        if flight.refusal and flight.refusal.retry_after_seconds is not None:
            self._clock.at(now + max(RETRY_S, flight.refusal.retry_after_seconds), self._send)
            return
        self._flight = None
        pause_s = self._user.give_up() if flight.ttft_s is None else self._user.advance()
        self._clock.at(now + pause_s, self._start_turn)
