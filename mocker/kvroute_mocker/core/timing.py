"""How long an engine's work takes. A profile is one `Timing`."""

from typing import Annotated

import msgspec

Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=600_000)]


class Timing(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults are estimates for Llama 3.1 8B on one H100, from its arithmetic and memory."""

    # Every pass reads the weights once.
    pass_ms: Annotated[float, msgspec.Meta(gt=0, le=600_000)] = 6.0
    prefill_token_ms: Milliseconds = 0.022
    # Attention visits each pair of a new token and an earlier one, cached or not.
    prefill_pair_ms: Milliseconds = 0.95e-6
    decode_request_ms: Milliseconds = 0.0
    decode_context_token_ms: Milliseconds = 4.3e-5
    # 128 KiB of KV a token: from the host at 40 GB/s, and between workers at 200 Gbit/s.
    reload_token_ms: Milliseconds = 0.0033
    transfer_base_ms: Milliseconds = 2.0
    transfer_token_ms: Milliseconds = 0.00524
    # Whether the figures were measured or estimated, and on what.
    source: str = ""

    def prefill_ms(self, tokens: int, pairs: float) -> float:
        """What prefill adds to its passes."""
        return self.prefill_token_ms * tokens + self.prefill_pair_ms * pairs

    def decode_ms(self, requests: int, context_tokens: int, passes: int = 1) -> float:
        """What decoding adds to `passes` in a row, each of which lengthens every context."""
        mean_context = context_tokens + requests * (passes - 1) / 2
        each_ms = self.decode_request_ms * requests + self.decode_context_token_ms * mean_context
        return passes * each_ms

    def transfer_ms(self, tokens: int) -> float:
        return self.transfer_base_ms + self.transfer_token_ms * tokens


DEFAULT_TIMING = Timing(source="estimated: Llama 3.1 8B in bf16 on one H100")


def attention_pairs(new_tokens: int, earlier_tokens: int) -> float:
    return new_tokens * (earlier_tokens + new_tokens / 2)
