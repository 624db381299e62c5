"""Gives a router's recording chunks that are fine enough for its prompts."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from statistics import fmean

from kvroute_bench.traces.trace import Request, Trace
from kvroute_router.recording.rows import BLOCK_TOKENS, HEAD_ENDS, HEAD_ID_DIGITS

# On average half a chunk of every hit is lost: with this many, under a point of the hit rate.
_MIN_CHUNKS_A_PROMPT = 64


def refined(requests: list[Request], head_ids: Sequence[str]) -> Trace:
    """`requests` have chunks of BLOCK_TOKENS, and `head_ids` has each one's row's."""
    mean_tokens = fmean(request.prompt_tokens for request in requests)
    size = BLOCK_TOKENS
    while size > HEAD_ENDS[0] and size * _MIN_CHUNKS_A_PROMPT > mean_tokens:
        size //= 2
    if size == BLOCK_TOKENS:
        return Trace(requests, size)
    numbers = defaultdict[object, int](count().__next__)

    def chunks(request: Request, head: str) -> tuple[int, ...]:
        """Each is named by the shortest recorded prefix that covers it."""
        found = []
        for end in range(size, request.prompt_tokens + size, size):
            at = bisect_left(HEAD_ENDS, end) * HEAD_ID_DIGITS
            prefix = head[at : at + HEAD_ID_DIGITS] or request.chunks[(end - 1) // BLOCK_TOKENS]
            found.append(numbers[end, prefix])
        return tuple(found)

    pairs = zip(requests, head_ids, strict=True)
    return Trace([request._replace(chunks=chunks(request, head)) for request, head in pairs], size)
