import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvroute_router.prompts import builtin
from kvroute_router.prompts.model_files import ModelFiles
from kvroute_router.prompts.token_cache import MIN_SEGMENT_CHARS, TokenCache, choose_marker
from kvroute_router.prompts.tokenizer import PackedTokenizer

MARKER = "<|turn|>"
BUILTIN = json.loads(builtin.tokenizer_json())
PIECES = [MARKER, "<|end|>", "<|", "|>", "turn", " ", "  ", "\n", "a", "b", "1", "_", "é", "\u0301"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=24).map("".join)


def variant(marker=None, end=None, extra=None, **steps):
    """The builtin tokenizer with other flags on its tokens, one token more, or other steps."""
    pad, turn, last = BUILTIN["added_tokens"]
    added = [pad, turn | (marker or {}), last | (end or {})]
    if extra:
        added.append(pad | {"id": len(BUILTIN["model"]["vocab"]), "content": extra})
    spec = BUILTIN | {"added_tokens": added} | steps
    return PackedTokenizer(ModelFiles("test", json.dumps(spec), {}), rebuild=False)


BYTE_LEVEL = BUILTIN["pre_tokenizer"]
PREPEND = {"type": "Prepend", "prepend": "a"}
EXACT = {
    "plain": {},
    "marker takes the space after it": {"marker": {"rstrip": True}},
    "other token takes spaces": {"end": {"lstrip": True, "rstrip": True}},
    "other token is a whole word": {"end": {"single_word": True}},
    "composed": {"normalizer": {"type": "NFC"}},
    "prepends": {"normalizer": PREPEND},
    "prefix space": {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}},
}
# Each with a text on which a cut before the marker changes the tokens.
INEXACT = {
    "marker takes the space before it": ({"marker": {"lstrip": True}}, f"a {MARKER}"),
    "marker is a whole word": ({"marker": {"single_word": True}}, f"a{MARKER}"),
    "marker is normalized": ({"marker": {"normalized": True}, "normalizer": PREPEND}, f"b{MARKER}"),
    "a token contains the marker": ({"extra": f"b{MARKER}"}, f"b{MARKER}"),
    "a token ends inside the marker": ({"extra": "turn<|"}, f"turn{MARKER}"),
}


@pytest.fixture(scope="module")
def tokenizer():
    return variant()


@pytest.mark.parametrize("changes", EXACT.values(), ids=EXACT)
def test_cached_tokens_equal_the_tokenizers(changes):
    tokenizer = variant(**changes)
    assert choose_marker(tokenizer, MARKER) == MARKER
    cache = TokenCache(tokenizer, MARKER, max_bytes=4000, min_segment_chars=1)

    @settings(max_examples=150)
    @given(TEXTS, TEXTS)
    def check(opening, rest):
        for text in (opening, opening + rest, opening + MARKER + rest):
            assert cache.encode(text) == tokenizer.encode(text)

    check()
    assert 0 < cache.used_bytes <= 4000


def test_cached_tokens_equal_a_real_tokenizers(smol):
    assert smol.cache.marker in ("<|im_start|>", "<|im_end|>")
    filler = "word " * (MIN_SEGMENT_CHARS // 5)

    @given(st.lists(st.tuples(st.text(max_size=4), st.text(max_size=4)), max_size=4))
    def check(edges):
        text = smol.cache.marker.join(first + filler + last for first, last in edges)
        assert smol.cache.encode(text) == smol.encode_text(text)

    check()


@pytest.mark.parametrize(("changes", "text"), INEXACT.values(), ids=INEXACT)
def test_the_cache_is_off_where_a_cut_would_change_the_tokens(changes, text):
    tokenizer = variant(**changes)
    forced = TokenCache(tokenizer, MARKER, min_segment_chars=1)
    assert forced.encode(text) != tokenizer.encode(text)
    cache = TokenCache(tokenizer, choose_marker(tokenizer, MARKER), min_segment_chars=1)
    assert cache.encode(text) == tokenizer.encode(text)
    assert (cache.marker, cache.used_bytes) == (None, 0)


def test_another_token_serves_when_the_commonest_cannot():
    tokenizer = variant(marker={"lstrip": True})
    assert choose_marker(tokenizer, f"{MARKER}{MARKER}<|end|>") == "<|end|>"


class Counting:
    def __init__(self, tokenizer):
        self.tokenizer, self.chars = tokenizer, 0

    def encode(self, text):
        self.chars += len(text)
        return self.tokenizer.encode(text)


def test_a_shared_system_prompt_is_tokenized_once_and_outlives_one_off_turns(tokenizer):
    counting = Counting(tokenizer)
    cache = TokenCache(counting, MARKER, max_bytes=40_000)
    system = f"{MARKER}system" + " rule" * 1000
    tails = [f"{MARKER}user {n}" + " word" * 500 + f"{MARKER}assistant" for n in range(50)]
    for tail in tails:
        cache.encode(system + tail)
        assert cache.used_bytes <= 40_000
    assert counting.chars == len(system) + sum(map(len, tails))


def test_a_huge_segment_is_not_kept(tokenizer):
    cache = TokenCache(tokenizer, MARKER, max_bytes=40_000)
    cache.encode(" word" * 5000 + MARKER)
    assert cache.used_bytes == 0


def test_threads_can_share_a_cache_that_keeps_evicting(tokenizer):
    cache = TokenCache(tokenizer, MARKER, max_bytes=3000, min_segment_chars=1)
    chats = [MARKER.join(f" {n % 17} {turn}" for turn in range(9)) for n in range(1500)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(cache.encode, chats)) == list(map(tokenizer.encode, chats))
    assert 0 < cache.used_bytes <= 3000


@pytest.mark.parametrize("changes", EXACT.values(), ids=EXACT)
def test_a_long_text_gives_the_same_tokens_in_pieces(changes, smol, monkeypatch):
    rng = random.Random(1)
    words = [*PIECES, " word", "tokenizing", "12345", "\t", "世界", "'s"]
    texts = ["".join(rng.choices(words, k=3000)), "".join(rng.choices("ACGT", k=9000))]
    for encode in (variant(**changes).encode, smol.encode_text):
        wholes = list(map(encode, texts))
        with monkeypatch.context() as patch:
            patch.setattr("kvroute_router.prompts.tokenizer.PIECE_CHARS", 701)
            assert list(map(encode, texts)) == wholes
