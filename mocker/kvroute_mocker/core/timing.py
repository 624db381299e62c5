"""How long an engine's work takes. A profile is one `Timing`."""

from typing import Annotated

import msgspec
from msgspec import UNSET, UnsetType

Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=600_000)]

# An earlier formula's terms, with their defaults. They take the place of the last two.
_EARLIER_TERMS = {
    "prefill_base_ms": 16.5,
    "prefill_token_squared_ms": 4.21e-7,
    "decode_base_ms": 6.0,
    "pass_ms": 0.0,
    "prefill_pair_ms": 0.0,
}


class Timing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults are estimates for Llama 3.1 8B on one H100, from its arithmetic and memory.

    A program that sets any of the three unset terms gets the earlier formula: a base for prefill
    and one for decoding, and attention only among a pass's new tokens. Profiles do not use them.
    """

    prefill_base_ms: Milliseconds | UnsetType = UNSET
    prefill_token_ms: Milliseconds = 0.022
    prefill_token_squared_ms: Milliseconds | UnsetType = UNSET
    decode_base_ms: Milliseconds | UnsetType = UNSET
    decode_context_token_ms: Milliseconds = 4.3e-5
    # 128 KiB of KV a token: between workers at 200 Gbit/s, and from the host at 40 GB/s.
    transfer_base_ms: Milliseconds = 2.0
    transfer_token_ms: Milliseconds = 0.00524
    reload_token_ms: Milliseconds = 0.0033
    # Every pass reads the weights once.
    pass_ms: Annotated[float, msgspec.Meta(gt=0, le=600_000)] = 6.0
    # Attention visits each pair of a new token and an earlier one, cached or not.
    prefill_pair_ms: Milliseconds = 0.95e-6
    decode_request_ms: Milliseconds = 0.0
    # Whether the figures were measured or estimated, and on what.
    source: str = ""

    def __post_init__(self) -> None:
        if (self.prefill_base_ms, self.prefill_token_squared_ms, self.decode_base_ms) != (
            UNSET,
        ) * 3:
            for name, default in _EARLIER_TERMS.items():
                if not default or getattr(self, name) is UNSET:
                    msgspec.structs.force_setattr(self, name, default)

    def prefill_ms(self, tokens: int, pairs: float = 0.0) -> float:
        """What prefill adds to its passes."""
        ms = self.prefill_token_ms * tokens + self.prefill_pair_ms * pairs
        if tokens and self.prefill_base_ms is not UNSET:
            ms += self.prefill_base_ms + (self.prefill_token_squared_ms or 0) * tokens**2
        return ms

    def decode_ms(self, requests: int, context_tokens: int, passes: int = 1) -> float:
        """What decoding adds to `passes` in a row, each of which lengthens every context."""
        mean_context = context_tokens + requests * (passes - 1) / 2
        each_ms = self.decode_request_ms * requests + self.decode_context_token_ms * mean_context
        if requests and self.decode_base_ms is not UNSET:
            each_ms += self.decode_base_ms
        return passes * each_ms

    def transfer_ms(self, tokens: int) -> float:
        return self.transfer_base_ms + self.transfer_token_ms * tokens


DEFAULT_TIMING = Timing(source="estimated: Llama 3.1 8B in bf16 on one H100")


def attention_pairs(new_tokens: int, earlier_tokens: int) -> float:
    return new_tokens * (earlier_tokens + new_tokens / 2)
