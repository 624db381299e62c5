"""What tokenizing a request gives: its prompts, or the reason why not."""

from typing import Literal, NamedTuple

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

# A guess at the length of an image, a sound or a video, for counting load.
MEDIA_TOKENS = 512


class Prompt(NamedTuple):
    # Packed u32: the prefix that can be matched, which ends before any image or audio.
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
