"""Turns finished requests into a trace's rows.

A prefix's id is a digest under a key that is never written down, so no guess at a prompt can be
checked against the file. `hash_ids` has one for every 512 tokens, as in other traces. That is too
coarse for short prompts, so `head_ids` has more of them, closer together near the start.
"""

import secrets
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from kvroute_common.hashing import TOKEN_BYTES
from kvroute_router.base.prompt import Prompt
from kvroute_router.recording.conversations import Conversations

BLOCK_TOKENS = 512
# Where the prefixes of `head_ids` end: 16 tokens apart, then never over 1/64 of their length.
HEAD_ENDS = (
    *range(16, 2048, 16),
    *(end for step in (32, 64, 128, 256) for end in range(64 * step, 128 * step, step)),
)
HEAD_ID_DIGITS = 8
# No trace may have more, and a client can claim any number in a header.
MAX_OUTPUT_TOKENS = 2**20
MAX_CONVERSATIONS = 100_000
# JavaScript and jq keep 53 bits of a number.
_ID_BYTES = 6


class Finished(NamedTuple):
    pool: str
    # Whatever else splits an engine's cache: the adapter and the salt.
    partition: tuple[str | None, ...]
    session_id: str | None
    prompt: Prompt
    output_tokens: int
    # Unix time.
    arrived_at: float
    ended_at: float


class _Conversation(NamedTuple):
    name: str
    ended_at: float


class RowWriter:
    def __init__(self) -> None:
        self._conversations = Conversations[_Conversation](MAX_CONVERSATIONS)

    def line(self, request: Finished, key: bytes) -> bytes:
        tokens = len(request.prompt.tokens) // TOKEN_BYTES
        head_ends = [end for end in HEAD_ENDS if end <= tokens]
        block_ends = list(range(BLOCK_TOKENS, tokens + 1, BLOCK_TOKENS))
        if tokens % BLOCK_TOKENS and tokens == request.prompt.length:
            block_ends.append(tokens)
        ids = _prefix_ids(request, sorted({*head_ends, *block_ends}), key)
        conversation = self._conversation(request, ids, key)
        row = {
            "timestamp": round(1000 * request.arrived_at),
            "session_id": conversation.name,
            "delay": round(1000 * max(0, request.arrived_at - conversation.ended_at)),
            "reply_ms": round(1000 * (request.ended_at - request.arrived_at)),
            "pool": request.pool,
            "input_length": max(1, request.prompt.length),
            "output_length": min(request.output_tokens, MAX_OUTPUT_TOKENS),
            "hash_ids": [ids[end] for end in block_ends],
            "head_ids": "".join(f"{ids[end] % 2**32:08x}" for end in head_ends),
        }
        return msgspec.json.encode(row) + b"\n"

    def _conversation(self, request: Finished, ids: dict[int, int], key: bytes) -> _Conversation:
        """As it stood before this turn. A client's own session id wins over the prompt's prefix."""
        if request.session_id is None:
            name, marks = secrets.token_hex(_ID_BYTES), list(ids.values())
            repeated = repeated_tokens(request.prompt.length)
            next_marks = [each for end, each in ids.items() if end <= repeated]
        else:
            text = request.session_id.encode(errors="replace")
            name = blake2b(text, key=key, digest_size=_ID_BYTES, person=b"session").hexdigest()
            marks = next_marks = [int(name, 16)]
        found = self._conversations.continued(marks) or _Conversation(name, request.arrived_at)
        self._conversations.add(next_marks, found._replace(ended_at=request.ended_at))
        return found


def repeated_tokens(prompt_tokens: int) -> int:
    """How far the next turn's ids surely agree.

    They are up to 1/64 of a prompt apart, and a template may end one with a few tokens of its own.
    """
    return max(0, prompt_tokens - prompt_tokens // 64 - 8)


def _prefix_ids(request: Finished, ends: list[int], key: bytes) -> dict[int, int]:
    root = ascii((request.pool, *request.partition)).encode()
    digest = blake2b(root, key=key, digest_size=_ID_BYTES)
    tokens, ids, start = memoryview(request.prompt.tokens), {}, 0
    for end in ends:
        digest.update(tokens[start * TOKEN_BYTES : end * TOKEN_BYTES])
        ids[end], start = int.from_bytes(digest.digest()), end
    return ids
