"""What blame needs to know of a request: what it asks of a worker, and how to tell it again."""

import re
from functools import lru_cache
from typing import Any

from xxhash import xxh3_64

from kvroute_router.base.faults import Kind
from kvroute_router.routing.request import RouteRequest

# Engines serve these only if they were started with a parser, a backend or a limit for them.
_FEATURES = frozenset(
    {"tools", "response_format", "structured_outputs", "logprobs", "prompt_logprobs", "background"}
)
_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
# Clients that lose a stream ask again for a whole reply, and put this field first or last.
_STREAM_FIELD = re.compile(rb',\s*"stream":\s*(?:true|false)|"stream":\s*(?:true|false),\s*')
_EDGE_BYTES = 256

_kind = lru_cache(maxsize=1024)(Kind)


def describe(request: RouteRequest, path: str, body: dict[str, Any], raw: bytes) -> None:
    """Call once the request has its prompts."""
    features = tuple([name for name in _FEATURES.intersection(body) if body[name]])
    longest = max([prompt.length for prompt in request.prompts], default=0)
    if longest and 4 * longest > len(request.prompts[0].tokens) and len(request.prompts) == 1:
        features += ("media",)
    model = request.model and request.model[:256]
    request.kind = _kind(path, model, tuple(sorted(features)), (longest >> 12).bit_length())
    request.needed_context = longest
    if longest:
        request.needed_context += output_limit(body)
    request.fingerprint = _fingerprint(request.tenant, path, raw)


def output_limit(body: dict[str, Any]) -> int:
    """The most tokens that it asks for, or 0 if it does not say."""
    for name in _OUTPUT_LIMITS:
        if type(limit := body.get(name)) is int:
            return max(limit, 0)
    return 0


def _without_stream(edge: bytes) -> bytes:
    # The pattern is slow to search with, so it starts at the comma before the name.
    at = edge.find(b'"stream"')
    found = _STREAM_FIELD.search(edge, max(0, edge.rfind(b",", 0, at))) if at >= 0 else None
    return edge[: found.start()] + edge[found.end() :] if found else edge


def _fingerprint(tenant: str, path: str, raw: bytes) -> int:
    digest = xxh3_64(f"{path}\n{tenant}\n".encode(errors="surrogatepass"))
    if len(raw) <= 2 * _EDGE_BYTES:
        digest.update(_without_stream(raw))
    else:
        digest.update(_without_stream(raw[:_EDGE_BYTES]))
        digest.update(memoryview(raw)[_EDGE_BYTES:-_EDGE_BYTES])
        digest.update(_without_stream(raw[-_EDGE_BYTES:]))
    return digest.intdigest()
