"""How many workers does this trace need?"""

from collections.abc import Callable

from kvroute_bench.report import Summary
from kvroute_common.errors import UserError

MAX_WORKERS = 1024
# Once doubling the pool twice has gained less than this, no size will meet the target.
_MIN_GAIN = 0.02


def fewest_workers(run: Callable[[int], Summary], ttft_p90_ms: float, guess: int) -> int:
    """Doubles from `guess`, then bisects. A pool that fails any request is too small."""

    def is_enough(workers: int) -> bool:
        summary = run(workers)
        return not summary.failed and (summary.ttft_p90_ms or 0) <= ttft_p90_ms

    too_few, enough = 0, guess
    while not is_enough(enough):
        if enough >= MAX_WORKERS or (
            enough >= 4 * guess and _is_flat(run(enough // 4), run(enough))
        ):
            raise UserError(_why_not(run(enough), enough, ttft_p90_ms))
        too_few, enough = enough, min(2 * enough, MAX_WORKERS)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
    return enough


def _is_flat(fewer: Summary, more: Summary) -> bool:
    is_no_faster = (more.ttft_p90_ms or 0) >= (1 - _MIN_GAIN) * (fewer.ttft_p90_ms or 0)
    return is_no_faster and more.failed >= fewer.failed


def _why_not(summary: Summary, workers: int, target_ms: float) -> str:
    if summary.failed:
        reason = next(iter(summary.errors))
        return f"even with {workers} workers {summary.failed:,} requests fail: {reason}"
    return (
        f"no pool reaches a p90 TTFT of {target_ms:g} ms: with {workers} workers it is still "
        f"{summary.ttft_p90_ms:,.0f} ms"
    )
