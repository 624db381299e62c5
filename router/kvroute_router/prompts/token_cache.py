"""Remembers the tokens of a chat's turns, so that a known prefix is not tokenized again.

A tokenizer splits text at its special tokens before anything else. So text may be cut just before
one of them, the marker, and the pieces tokenized apart, unless some token's flags let it reach
across the cut. Without such a marker the cache is off.
"""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterator

from tokenizers import AddedToken
from xxhash import xxh3_128_digest

from kvroute_router.prompts.tokenizer import PackedTokenizer

CACHE_BYTES = 32 * 2**20
# The key, two object headers and the entry's place in the ordered dict.
ENTRY_OVERHEAD_BYTES = 200
# Shorter text is tokenized about as fast as it is looked up.
MIN_SEGMENT_CHARS = 2048

_MAX_MARKERS_TRIED = 8
_AWKWARD_NEIGHBOURS = ("", "a", " ", "a ", " a", "\n\n", "1", "_", "<", "|>", "é", "\u0301", "世")


def _can_cut_before(marker: AddedToken, added: list[AddedToken]) -> bool:
    text = marker.content
    if marker.lstrip or marker.single_word or marker.normalized:
        return False
    # A token to the left could take whitespace, or look for the end of its word.
    if text[0].isspace() or text[0].isalnum() or text[0] == "_":
        return False
    starts = tuple(text[:end] for end in range(1, len(text)))
    return not any(
        token.content.endswith(starts) or (text in token.content and text != token.content)
        for token in added
    )


def _passes_trial(tokenizer: PackedTokenizer, marker: str) -> bool:
    """Catches steps that treat the start or the end of a text specially."""
    encode = tokenizer.encode
    return all(
        encode(left + marker + right) == encode(left) + encode(marker + right)
        for left in _AWKWARD_NEIGHBOURS
        for right in _AWKWARD_NEIGHBOURS
    )


def choose_marker(tokenizer: PackedTokenizer, sample_chat: str) -> str | None:
    """The most frequent special token of a rendered chat before which a cut is exact."""
    added = list(tokenizer.compiled.added_tokens.values())
    used = [token for token in added if token.content and token.content in sample_chat]
    used.sort(key=lambda token: -sample_chat.count(token.content))
    for token in used[:_MAX_MARKERS_TRIED]:
        if _can_cut_before(token, added) and _passes_trial(tokenizer, token.content):
            return token.content
    return None


class TokenCache:
    """A thread-safe LRU of at most `max_bytes`. It keeps digests of text, not the text."""

    def __init__(
        self,
        tokenizer: PackedTokenizer,
        marker: str | None,
        max_bytes: int = CACHE_BYTES,
        min_segment_chars: int = MIN_SEGMENT_CHARS,
    ) -> None:
        self.marker = marker
        self.used_bytes = 0
        self._encode = tokenizer.encode
        self._max_bytes = max_bytes
        self._min_segment_chars = min_segment_chars
        self._seed = secrets.randbits(64)
        self._tokens: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str) -> bytes:
        if self.marker is None or len(text) <= self._min_segment_chars:
            return self._encode(text)
        return b"".join(self._encode_segments(text, self.marker))

    def _encode_segments(self, text: str, marker: str) -> Iterator[bytes]:
        """Cuts are counted from the start, so texts with a common prefix share segments."""
        start = 0
        while (end := text.find(marker, start + self._min_segment_chars)) >= 0:
            yield self._encode_segment(text[start:end])
            start = end
        # The tail will not come back as it is: the next turn extends it.
        yield self._encode(text[start:])

    def _encode_segment(self, segment: str) -> bytes:
        # Each is little more than a copy, and UTF-16's byte order mark keeps the two apart.
        data = segment.encode("ascii" if segment.isascii() else "utf-16")
        key = xxh3_128_digest(data, self._seed)
        with self._lock:
            if (tokens := self._tokens.get(key)) is not None:
                self._tokens.move_to_end(key)
                return tokens
        tokens = self._encode(segment)
        size = len(tokens) + ENTRY_OVERHEAD_BYTES
        with self._lock:
            # One huge segment must not flush everything else.
            if size <= self._max_bytes // 4 and key not in self._tokens:
                self._tokens[key] = tokens
                self.used_bytes += size
                while self.used_bytes > self._max_bytes:
                    _, evicted = self._tokens.popitem(last=False)
                    self.used_bytes -= len(evicted) + ENTRY_OVERHEAD_BYTES
        return tokens
