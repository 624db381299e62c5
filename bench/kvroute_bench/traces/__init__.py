"""Requests to replay: read from a file, or generated."""

import logging
from dataclasses import replace
from pathlib import Path

from kvroute_bench.traces.reader import read_trace
from kvroute_bench.traces.trace import CHUNK_TOKENS, Logged, Request, Trace
from kvroute_bench.traces.workloads import WORKLOADS, generate
from kvroute_common.errors import UserError

__all__ = ["CHUNK_TOKENS", "WORKLOADS", "Logged", "Request", "Trace", "load_trace"]

log = logging.getLogger(__name__)

# Seconds that are read as milliseconds turn even a request every two seconds into this.
_SUSPECT_REQUESTS_PER_SECOND = 500


def load_trace(
    source: str,
    *more_files: str,
    limit: int | None = None,
    rate: float | None = None,
    seed: int = 0,
    chunk_tokens: int = CHUNK_TOKENS,
    shared_tokens: int = 0,
) -> Trace:
    """`source` is a file or a workload's name. `rate` sets the mean requests a second."""
    path = Path(source)
    try:
        is_file, exists = path.is_file(), path.exists()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if source in WORKLOADS and not is_file and not more_files:
        trace = generate(source, limit, seed)
    elif exists or more_files:
        whole = read_trace(path, chunk_tokens, [Path(each) for each in more_files])
        if rate is None:
            _warn_of_seconds(whole)
        trace = whole.first(limit)
    else:
        raise UserError(f"{source} is neither a file nor a workload ({', '.join(WORKLOADS)})")
    trace = replace(trace, shared_tokens=shared_tokens)
    return trace if rate is None else trace.at_rate(rate)


def _warn_of_seconds(trace: Trace) -> None:
    gaps = len(trace.requests) - 1
    if trace.duration_s and gaps / trace.duration_s >= _SUSPECT_REQUESTS_PER_SECOND:
        log.warning(
            "the timestamps make %.0f requests a second; if they are seconds and not "
            "milliseconds, pass --speed 0.001",
            gaps / trace.duration_s,
        )
