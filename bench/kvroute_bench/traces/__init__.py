"""Requests to replay: read from a file, or generated."""

from pathlib import Path

from kvroute_bench.traces.reader import read_trace
from kvroute_bench.traces.trace import CHUNK_TOKENS, Logged, Request, Trace
from kvroute_bench.traces.workloads import WORKLOADS, generate
from kvroute_common.errors import UserError

__all__ = ["CHUNK_TOKENS", "WORKLOADS", "Logged", "Request", "Trace", "load_trace"]


def load_trace(
    source: str,
    *,
    limit: int | None = None,
    rate: float | None = None,
    seed: int = 0,
    chunk_tokens: int = CHUNK_TOKENS,
) -> Trace:
    """`source` is a file or a workload's name. `rate` sets the mean requests a second."""
    if source in WORKLOADS and not Path(source).is_file():
        trace = generate(source, limit, seed)
    elif Path(source).exists():
        trace = read_trace(Path(source), chunk_tokens).first(limit)
    else:
        raise UserError(f"{source} is neither a file nor a workload ({', '.join(WORKLOADS)})")
    return trace if rate is None else trace.at_rate(rate)
