"""Turns a trace's requests into HTTP bodies."""

from dataclasses import dataclass
from hashlib import shake_128
from typing import Any, Literal

import msgspec

from kvroute_bench.traces import Request
from kvroute_router.prompts.builtin import WORDS

PromptForm = Literal["text", "chat", "ids"]

# Each random byte picks one. These words are a single token in common tokenizers, and these ids
# are past the special tokens and inside any vocabulary.
_WORDS = [f" {word}" for word in WORDS[:256]]
TOKEN_IDS = range(1000, 1256)


@dataclass(frozen=True)
class BodyWriter:
    """Equal chunk ids give equal text, as long as `seed` is the same."""

    model: str
    form: PromptForm
    chunk_tokens: int
    seed: int
    ignore_eos: bool
    shared_tokens: int = 0

    def write(self, request: Request) -> tuple[str, bytes]:
        """The path and the body."""
        path, fields = request.logged or self._generate(request)
        body = {
            **fields,
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return path, msgspec.json.encode(body)

    def _generate(self, request: Request) -> tuple[str, dict[str, Any]]:
        picks = b"".join(
            shake_128(b"%d %d" % (self.seed, chunk)).digest(self.chunk_tokens)
            for chunk in request.chunks
        )
        shared = shake_128(b"%d shared" % self.seed).digest(min(self.shared_tokens, len(picks)))
        picks = (shared + picks[len(shared) :])[: request.prompt_tokens]
        fields: dict[str, Any] = {"max_tokens": request.output_tokens}
        if self.ignore_eos:
            fields["ignore_eos"] = True
        if self.form == "ids":
            return "/v1/completions", {**fields, "prompt": [TOKEN_IDS[pick] for pick in picks]}
        text = "".join([_WORDS[pick] for pick in picks])
        if self.form == "text":
            return "/v1/completions", {**fields, "prompt": text}
        return "/v1/chat/completions", {**fields, "messages": [{"role": "user", "content": text}]}
