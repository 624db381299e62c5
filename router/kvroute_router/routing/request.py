"""What routing needs to know about a request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvroute_common.hashing import chain, root_seed
from kvroute_common.wire import Engine
from kvroute_router.base.faults import Fault, Kind
from kvroute_router.base.prompt import Prompt, matched_by
from kvroute_router.base.shapes import Matching
from kvroute_router.workers.groups import Need

# For charging a request whose prompt could not be tokenized.
BYTES_PER_TOKEN = 4
_SMALL_BODY_BYTES = 4096
_PLAIN = Kind("/v1/completions")


class UsageMeter(Protocol):
    """Counts one request's tokens for its tenant, and against its key's limits."""

    has_limits: bool

    async def admit(self, prompt_tokens: int) -> None: ...

    def note(self, prompt: int | None, cached: int | None, output: int | None) -> None: ...

    def close(self, estimated_prompt_tokens: int, now: float) -> None: ...


@dataclass(eq=False, slots=True, kw_only=True)
class RouteRequest:
    """One client request. A retry submits the same object again, with `failed_workers` grown."""

    arrived_at: float
    # A batch is matched by its first prompt and charged for all of them.
    prompts: Sequence[Prompt] = ()
    model: str | None = None
    # The kind of engine that the body was made ready for.
    engine: Engine | None = None
    cache_salt: str | None = None
    # No attempt goes to a worker that fails this.
    need: Need | None = None
    is_streaming: bool = True
    body_bytes: int = 0
    # Route by load alone: there is no cache to match (embeddings).
    by_load: bool = False
    # Why nobody could tokenize it, as a label from a small fixed set.
    fallback_reason: str | None = None
    matching: Matching | None = None
    # Whether an engine with several ranks runs it on the one that we name.
    follows_rank: bool = True
    # Whether prefill may run on another worker.
    may_split: bool = False
    session_id: str | None = None
    previous_response_id: str | None = None
    # It only reads or cancels that response, or counts tokens, and so prefills nothing.
    is_lookup: bool = False
    meter: UsageMeter | None = None
    priority: int = 0
    tenant: str = ""
    expected_tokens: int | None = None
    kind: Kind = _PLAIN
    # The context that a worker must have: the longest prompt, and the most output asked for.
    needed_context: int = 0
    # The same for a repeat of the request, and 0 if unknown.
    fingerprint: int = 0
    failed_workers: set[str] = field(default_factory=set)
    last_fault: Fault | None = None
    _hashes: dict[tuple[int, str | None], bytes] = field(default_factory=dict, init=False)

    @property
    def prompt_tokens(self) -> int:
        if len(self.prompts) == 1:
            return self.prompts[0].length
        if not self.prompts:
            return self.body_bytes // BYTES_PER_TOKEN
        return sum(prompt.length for prompt in self.prompts)

    def is_miss(self, fault: Fault) -> bool:
        """Whether the fault says only that a worker does not hold the stored response."""
        return fault is Fault.UNSUPPORTED and self.previous_response_id is not None

    def hashes(self, block_size: int, adapter: str | None) -> bytes:
        """The first prompt's block hashes."""
        key = (block_size, adapter)
        if key not in self._hashes:
            tokens = matched_by(self.prompts[0]) if self.prompts else b""
            self._hashes[key] = chain(tokens, block_size, root_seed(adapter, self.cache_salt))
        return self._hashes[key]

    def forget_tokens(self) -> None:
        """For once it has a worker. Another attempt needs only the hashes, an eighth the size."""
        if self.body_bytes > _SMALL_BODY_BYTES:
            self.prompts = [prompt._replace(tokens=b"") for prompt in self.prompts]

    @property
    def prompt_digest(self) -> int:
        """The same for two tries of one prompt, once it has been hashed."""
        return hash(next(iter(self._hashes.values()), b""))

    def use_hashes(self, block_size: int, hashes: bytes) -> None:
        """For callers that have a prompt's hashes and not its tokens."""
        self._hashes[block_size, None] = hashes
