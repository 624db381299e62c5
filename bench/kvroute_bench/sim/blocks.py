"""A trace's prompts as an engine's blocks."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kvroute_bench.traces import Request, Trace
from kvroute_common.errors import UserError
from kvroute_common.hashing import chain, root_seed, unpack_hashes
from kvroute_router.base.prompt import PromptError
from kvroute_router.prompts import PromptEncoder


def block_hashes(request: Request, trace: Trace, block_size: int) -> bytes:
    """Only equality matters, so every token of a chunk is the chunk's id."""
    tokens = np.repeat(np.array(request.chunks, "<u4"), trace.chunk_tokens)
    tokens[: trace.shared_tokens] = 2**32 - 1
    return chain(tokens[: request.prompt_tokens].tobytes(), block_size, 0)


def tokenized(
    log: Trace, encoder: PromptEncoder, block_size: int, on_done: Callable[[], None]
) -> Trace:
    """Turns logged requests into chunks of one block each. A batch becomes a request a prompt."""
    numbers: dict[object, int] = {}
    requests = []
    for request in log.requests:
        assert request.logged
        path, body = request.logged
        try:
            prompts = encoder.encode(path, body, "vllm")
        except PromptError as error:
            raise UserError(f"cannot tokenize line {request.line}: {error}") from error
        root = root_seed(salt=str(body.get("cache_salt") or ""))
        for prompt in prompts:
            length = max(1, prompt.length)
            ids: list[object] = [*unpack_hashes(chain(prompt.tokens, block_size, root))]
            ids += [object()] * (-(-length // block_size) - len(ids))
            chunks = tuple(numbers.setdefault(each, len(numbers)) for each in ids)
            requests.append(request._replace(prompt_tokens=length, chunks=chunks, logged=None))
        on_done()
    return replace(log, requests=requests, chunk_tokens=block_size)


def pooled_lru_hit_rate(trace: Trace, cache_tokens: int, block_size: int) -> float:
    """The hit rate of a single LRU cache that holds nothing but prompts: routing's yardstick."""
    cache: OrderedDict[int, None] = OrderedDict()
    hit_tokens = 0
    for request in trace.requests:
        hashes = unpack_hashes(block_hashes(request, trace, block_size))
        held = next((i for i, block in enumerate(hashes) if block not in cache), len(hashes))
        # An engine always computes the last token.
        hit_tokens += min(held, (request.prompt_tokens - 1) // block_size) * block_size
        for block in reversed(hashes):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > cache_tokens // block_size:
            cache.popitem(last=False)
    return hit_tokens / sum(request.prompt_tokens for request in trace.requests)
