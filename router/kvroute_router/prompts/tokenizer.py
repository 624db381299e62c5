"""A model's tokenizer, built as Transformers builds it, with packed output."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, Tokenizer

from kvroute_common.errors import UserError
from kvroute_common.hashing import TOKEN_BYTES, pack_tokens
from kvroute_router.prompts.model_files import ModelFiles, NoLocalTokenizerError

# Up to here a list of ids is cheaper than an array.
_SHORT_CHARS = 1024
# Tokenizing takes up to fifty times a text's bytes, so a longer one goes in pieces.
PIECE_CHARS = 2**17
# How far around a cut the tokens are compared, and how many places are tried.
_CONTEXT_CHARS = 256
_CUTS_TRIED = 64
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Transformers 5 trusts `tokenizer_class` for these models, and takes most others' files as is.
_REBUILT_MODEL_TYPES = ("", "llama", "gpt2", "starcoder2")


def _class_pipeline(config: dict[str, Any]) -> dict[str, Any] | None:
    """The steps that Transformers 5 puts in place of those in tokenizer.json, by class.

    It matters: SmolLM2's file splits off digits and its class does not, which changes the tokens
    of any whitespace before a number.
    """
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    step: dict[str, Any]
    if name == "GPT2Tokenizer":
        step = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space), "trim_offsets": True}
    elif name == "LlamaTokenizer":
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    else:
        return None
    return {"normalizer": None, "pre_tokenizer": step}


def rebuild_choices(files: ModelFiles) -> tuple[bool, ...]:
    """Whether an engine replaces the file's steps with its class's, the likelier answer first."""
    is_byte_level = '"ByteLevel"' in files.tokenizer_json
    pipeline = _class_pipeline(files.tokenizer_config)
    if pipeline is None or is_byte_level != (pipeline["pre_tokenizer"]["type"] == "ByteLevel"):
        return (False,)
    likely = files.model_type in _REBUILT_MODEL_TYPES
    return (likely, not likely)


def _compile(files: ModelFiles, rebuild: bool) -> tokenizers.CompiledTokenizer:
    text = files.tokenizer_json
    if rebuild:
        # Appended as text, where the last of two equal keys wins. Parsing a vocabulary in Python
        # would hold the GIL for long enough to stall a router that is already serving.
        steps = json.dumps(_class_pipeline(files.tokenizer_config))
        text = f"{text.rstrip().removesuffix('}')}, {steps.removeprefix('{')}"
    tokenizer = Tokenizer.from_str(text)
    tokenizer.padding = tokenizer.truncation = None
    declared = files.tokenizer_config.get("added_tokens_decoder") or {}
    tokenizer.add_tokens(
        [
            AddedToken(token["content"], **{f: token[f] for f in _TOKEN_FLAGS if f in token})
            for _, token in sorted(declared.items(), key=lambda entry: int(entry[0]))
        ]
    )
    return tokenizer.compile()


class PackedTokenizer:
    def __init__(self, files: ModelFiles, rebuild: bool) -> None:
        self.json = files.tokenizer_json
        # A pool of threads would cost more CPU than it saves time.
        tokenizers.set_max_threads(1)
        try:
            self.compiled = _compile(files, rebuild)
            bare = self.encode("a")
            framed = np.array(self.compiled.encode("a").ids, "<u4").tobytes()
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            is_spec = '"model"' in files.tokenizer_json and files.tokenizer_json.rstrip()[-1] == "}"
            raise (NoLocalTokenizerError if is_spec else UserError)(
                f"cannot load the tokenizer of {files.source}: {str(error)[:200]}"
            ) from error
        starts = range(0, len(framed) + 1, TOKEN_BYTES)
        start = next(offset for offset in starts if framed.startswith(bare, offset))
        # What `add_special_tokens` puts around a text.
        self.opening, self.closing = framed[:start], framed[start + len(bare) :]

    def encode(self, text: str) -> bytes:
        return self._encode(text) if len(text) <= PIECE_CHARS else b"".join(self.pieces(text))

    def pieces(self, text: str) -> Iterator[bytes]:
        """The tokens, some at a time.

        A piece is tokenized behind the text just before it, whose tokens are then left out. So
        nothing takes it for the start of a text.
        """
        start = 0
        while start < len(text):
            end = self._cut_near(text, start + PIECE_CHARS)
            context = text[max(0, start - _CONTEXT_CHARS) : start]
            yield self._encode(context + text[start:end])[len(self._encode(context)) :]
            start = end

    def _cut_near(self, text: str, limit: int) -> int:
        """A place where what follows changes no token before it, if there is one close by."""
        if limit >= len(text):
            return len(text)
        # Words end there, and the tokens of one word can depend on all of it.
        spaces = (at for at in range(limit, limit - _CONTEXT_CHARS, -1) if text[at].isspace())
        for at in chain(islice(spaces, _CUTS_TRIED), range(limit, limit - _CUTS_TRIED, -1)):
            before = text[at - _CONTEXT_CHARS : at]
            around = self._encode(before + text[at : at + _CONTEXT_CHARS])
            if around.startswith(self._encode(before)):
                return at
        return limit

    def _encode(self, text: str) -> bytes:
        encoding = self.compiled.encode(text, add_special_tokens=False)
        if len(text) <= _SHORT_CHARS:
            return pack_tokens(encoding.ids)
        return np.from_dlpack(encoding.ids_dlpack).astype("<u4").tobytes()
