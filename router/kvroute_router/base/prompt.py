"""What tokenizing a request gives: its prompts, or the reason why not."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from kvroute_common.hashing import TOKEN_BYTES

# invalid_request: the body has a shape that engines refuse too.
# unsupported: only an engine can tell the tokens, as when the request brings its own template.
# template: the chat template is missing, or failed on this request.
# no_tokenizer: none is loaded, and no engine was there to ask.
# engine: the engines were asked, and did not answer with tokens.
# overloaded: too many prompts are waiting for the engines to tokenize them.
# too_long: it is far beyond the model's context, and not worth tokenizing.
Reason = Literal[
    "invalid_request", "unsupported", "template", "no_tokenizer", "engine", "overloaded", "too_long"
]
# What comparing our tokens with an engine's, for fixed sample texts, has shown.
Diagnosis = Literal["tokenizer", "template", "agree", "unknown"]

# A guess at the length of an image, a sound or a video, for counting load.
MEDIA_TOKENS = 512


class Prompt(NamedTuple):
    # Packed u32: the prefix that is known, which ends before any part that is not.
    tokens: bytes
    # The whole prompt in tokens.
    length: int
    # Whether `length` should equal the engine's prompt_tokens.
    exact: bool


class PromptError(Exception):
    """The message never quotes the request, so it is safe to log."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Gap(NamedTuple):
    """A part that we cannot render, such as an image, and the tokens from there to the next."""

    part: dict[str, Any]
    stand_ins: bytes
    tokens_after: bytes


class ChainedPrompt(Prompt):
    """Its `tokens` stop early. For the rest it has stand-ins, which no engine's events name."""

    stand_ins = b""
    gaps: Sequence[Gap] = ()

    @classmethod
    def of(cls, tokens: bytes, stand_ins: bytes, gaps: Sequence[Gap] = ()) -> Self:
        prompt = cls(tokens, (len(tokens) + len(stand_ins)) // TOKEN_BYTES, False)
        prompt.stand_ins, prompt.gaps = stand_ins, gaps
        return prompt


def matched_by(prompt: Prompt) -> bytes:
    """What a prompt's blocks are hashed from."""
    return prompt.tokens + prompt.stand_ins if isinstance(prompt, ChainedPrompt) else prompt.tokens
