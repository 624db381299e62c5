"""Stand-ins for tokens that nobody can tell. Equal conversations get equal ones, turn after turn.

They are hashed in blocks like any tokens, so a later turn matches all of an earlier one.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from kvroute_common.hashing import TOKEN_BYTES
from kvroute_router.base.prompt import MEDIA_TOKENS, ChainedPrompt, Gap, Prompt, PromptError
from kvroute_router.prompts import request
from kvroute_router.prompts.chat import MEDIA_MARK, Json, has_media, is_media

# More than any model's context.
MAX_STAND_INS = 2**22

_MEDIA_WORDS = ("image", "audio", "video", "file", "document")
# Clients move or reword these between turns, and prompts show none of them.
_UNSHOWN_KEYS = ("cache_control", "type", "id", "status", "signature")
_OPENING_ROLES = ("system", "developer", "user")


def _too_long() -> PromptError:
    return PromptError("too_long", "the prompt is far longer than any model's context")


def is_attachment(part: Json) -> bool:
    """Whether its size says nothing of its tokens."""
    kind = part.get("type")
    return isinstance(kind, str) and any(word in kind for word in _MEDIA_WORDS)


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, str):
        yield value.encode(errors="replace")
    elif isinstance(value, list):
        for element in value:
            yield from _pieces(element)
    elif isinstance(value, dict) and is_attachment(value):
        shown = {key: inner for key, inner in value.items() if key not in _UNSHOWN_KEYS}
        digest = xxh3_128_digest(msgspec.msgpack.encode(shown))
        yield digest * (MEDIA_TOKENS * TOKEN_BYTES // len(digest))
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key not in _UNSHOWN_KEYS:
                yield from _pieces(inner)
    elif value is not None:
        yield str(value).encode()


def stand_ins(value: Any) -> bytes:
    """Its text as it is, since four bytes are about a token. An attachment is its digest."""
    text = bytearray()
    for piece in _pieces(value):
        text += piece + b"\n"
        if len(text) > MAX_STAND_INS * TOKEN_BYTES:
            raise _too_long()
    return bytes(text + bytes(-len(text) % TOKEN_BYTES))


def mark_gaps(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """The messages with numbered marks for the parts that we cannot render, and those parts."""
    parts: list[Json] = []

    def marked(part: Any) -> Any:
        if not is_media(part):
            return part
        if len(parts) * MEDIA_TOKENS > MAX_STAND_INS:
            raise _too_long()
        parts.append(part)
        return {"type": "gap", "mark": f"{MEDIA_MARK}{len(parts) - 1}{MEDIA_MARK}"}

    return [
        m | {"content": [marked(part) for part in m["content"]]} if has_media(m) else m
        for m in messages
    ], parts


def with_gaps(tokens: bytes, gaps: Sequence[Gap]) -> ChainedPrompt:
    rest = b"".join(piece for gap in gaps for piece in (gap.stand_ins, gap.tokens_after))
    return ChainedPrompt.of(tokens, rest, gaps)


def filled(prompt: ChainedPrompt, known: Mapping[bytes, bytes | None]) -> Prompt:
    """Exact up to the first gap whose tokens are not `known` by its stand-ins."""
    pieces = [prompt.tokens]
    for number, gap in enumerate(prompt.gaps):
        if (tokens := known.get(gap.stand_ins)) is None:
            return with_gaps(b"".join(pieces), prompt.gaps[number:])
        pieces += (tokens, gap.tokens_after)
    return request.whole(b"".join(pieces))


def has_conversation(path: str, body: Json) -> bool:
    if isinstance(body.get(request.items_field(path)), str):
        return path in (request.COMPLETIONS, request.RESPONSES)
    items = request.items(path, body)
    return bool(items) and all(type(item) is dict for item in items)


def opening(path: str, body: Json) -> Json | None:
    """The request as its first turn was, if it has had more."""
    items = request.items(path, body)
    first = list(takewhile(lambda item: item.get("role") in _OPENING_ROLES, items))
    return body | {request.items_field(path): first} if 0 < len(first) < len(items) else None


def whole_request(path: str, body: Json, first_turn: Prompt | None = None) -> ChainedPrompt:
    """With the first turn's own tokens in front, it finds that turn however it was matched."""
    items = request.items(path, body)
    if first_turn is not None:
        later = items[len(request.items(path, opening(path, body) or body)) :]
        return ChainedPrompt.of(first_turn.tokens, stand_ins(later))
    given = body.get(request.items_field(path))
    heading = [body.get(field) for field in ("tools", "system", "instructions")]
    conversation = [{"role": "user", "content": given}] if isinstance(given, str) else items
    return ChainedPrompt.of(b"", stand_ins([heading, conversation]))
