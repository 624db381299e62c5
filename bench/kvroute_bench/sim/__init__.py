"""Replays a trace in virtual time, through the real routing code and the mocker's scheduler."""

from kvroute_bench.sim.run import simulate
from kvroute_bench.sim.scenario import Pool, Scenario

__all__ = ["Pool", "Scenario", "simulate"]
