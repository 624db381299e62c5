"""Replays a trace over HTTP, on the wall clock."""

from kvroute_bench.live.replay import replay

__all__ = ["replay"]
