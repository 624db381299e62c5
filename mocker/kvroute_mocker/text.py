"""What the simulated model says.

Each token is a function of the tokens before it, so any mocker continues any other's output
exactly. Tokens are whole words, so the text tokenizes back to the same ids.
"""

import json
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple
from zlib import crc32

from kvroute_common.hashing import TOKEN_BYTES, pack_tokens
from kvroute_mocker.errors import Json
from kvroute_router.prompts import PromptEncoder
from kvroute_router.prompts.builtin import WORDS

VOCABULARY_WORDS = 400
MEAN_ANSWER_TOKENS = 48
END_OF_TEXT = 0
ARGUMENT_CHARACTERS_PER_TOKEN = 4
_PLACEHOLDERS: dict[str, Any] = {
    "integer": 1,
    "number": 1.0,
    "boolean": True,
    "array": [],
    "object": {},
    "null": None,
}


class Answer(NamedTuple):
    """A whole output, with one piece of text for each token."""

    token_ids: list[int]
    pieces: list[str]
    finish_reason: str
    stop_string: str | None = None

    def cut(self, tokens: int) -> "Answer":
        if len(self.pieces) <= tokens:
            return self
        return Answer(self.token_ids[:tokens], self.pieces[:tokens], "length")

    def until(self, stop_strings: Sequence[str]) -> "Answer":
        text = "".join(self.pieces) if stop_strings else ""
        found = [(text.index(stop) + len(stop), stop) for stop in stop_strings if stop in text]
        if not found:
            return self
        end, stop = min(found)
        offsets = [0, *accumulate(map(len, self.pieces))]
        tokens = bisect_left(offsets, end)
        kept = text[: end - len(stop)]
        pieces = [kept[offsets[i] : offsets[i + 1]] for i in range(tokens)]
        return Answer(self.token_ids[:tokens], pieces, "stop", stop)


class Writer:
    def __init__(self, encoder: PromptEncoder) -> None:
        lead = encoder.encode_text("the")
        pieces = {}
        for word in WORDS[:VOCABULARY_WORDS]:
            # Some tokenizers treat the first word of a text differently.
            packed = encoder.encode_text(f"the {word}")
            if len(packed) == len(lead) + TOKEN_BYTES and packed.startswith(lead):
                pieces[int.from_bytes(packed[-TOKEN_BYTES:], "little")] = f" {word}"
        if not pieces:
            # A tokenizer with no whole words still gets an answer, if not one that round-trips.
            token_ids = range(encoder.vocab_size)[-VOCABULARY_WORDS:]
            pieces = {token_id: encoder.decode([token_id]) for token_id in token_ids}
        self._words = [(token, pack_tokens([token]), text) for token, text in pieces.items()]
        self._packed_words = {packed for _, packed, _ in self._words}

    def write(self, context: bytes, choice: int, limit: int, may_end: bool) -> Answer:
        token_ids: list[int] = []
        pieces: list[str] = []
        state = crc32(context)
        # Ending only after one of our own words keeps a fresh answer from being empty.
        can_end = may_end and context[-TOKEN_BYTES:] in self._packed_words
        for _ in range(limit):
            draw = ((state + choice) * 0x9E3779B97F4A7C15) >> 40
            draw, word = divmod(draw, len(self._words))
            if can_end and draw % MEAN_ANSWER_TOKENS == 0:
                return Answer([*token_ids, END_OF_TEXT], [*pieces, ""], "stop")
            token_id, packed, piece = self._words[word]
            token_ids.append(token_id)
            pieces.append(piece)
            state = crc32(packed, state)
            can_end = may_end
        return Answer(token_ids, pieces, "length")

    def write_arguments(self, context: bytes, choice: int, schema: Json) -> Answer:
        """A tool call's arguments: a placeholder for each required property."""
        word = self.write(context, choice, 1, may_end=False).pieces[0].strip()
        properties = schema.get("properties", {})
        text = json.dumps(
            {name: _placeholder(properties.get(name), word) for name in schema.get("required", ())}
        )
        size = ARGUMENT_CHARACTERS_PER_TOKEN
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        token_ids = self.write(context, choice, len(pieces), may_end=False).token_ids
        return Answer(token_ids, pieces, "stop")


def _placeholder(schema: object, word: str) -> object:
    if not isinstance(schema, dict):
        return word
    if isinstance(allowed := schema.get("enum"), list) and allowed:
        return allowed[0]
    return _PLACEHOLDERS.get(str(schema.get("type")), word)
