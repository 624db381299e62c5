"""What every engine's class offers, and the rules that most of them share."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec

from kvroute_common.engines import EngineFacts
from kvroute_common.wire import MALFORMED
from kvroute_router.base.bodies import REMOVE
from kvroute_router.base.errors import ApiError, EngineGarbled
from kvroute_router.engines import salts
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.renderer import Renderer
from kvroute_router.prompts.request import CHAT, COMPLETIONS, is_batch

# For `bodies.edit`.
Changes = dict[str, Any]
# A version's numbers, such as (0, 35, 0).
Release = tuple[int, ...]
_Reply = TypeVar("_Reply")

_NEWEST: Release = (2**31,)
_VERSION = re.compile(r"v?(\d+)\.(\d+)\.(\d+)", re.ASCII)

IGNORES_SALT = "it ignores the salt, and would share its cache"
NOT_STREAMED: Changes = {"stream": False, "stream_options": REMOVE}

# These name a host that an engine would connect to, or another request's blocks.
_TRANSFER_FIELDS = {
    *("kv_transfer_params", "ec_transfer_params", "disaggregated_params"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank"),
}


class Edit(NamedTuple):
    # The model or adapter that the engine will run.
    model: str | None
    # The salt that its blocks will have.
    salt: str | None
    changes: Changes


class PrefillSide(NamedTuple):
    host: str
    bootstrap_port: int
    rank: int
    ranks: int


class Dialect(Renderer):
    facts: ClassVar[EngineFacts]
    # Whether a chat's last message can be left open, to continue a broken stream.
    continues_chats = True

    def __init__(self, version: str = "", names_media: bool = False) -> None:
        found = _VERSION.match(version)
        numbers = tuple(map(int, found.groups())) if found else ()
        # A build from source may call itself 0.0.0.
        self.is_release_known = any(numbers)
        self.release = numbers if self.is_release_known else _NEWEST
        self.names_media = names_media and self.has_render_routes

    def edit_request(
        self, path: str, body: Json, is_adapter: Mapping[str, bool], key_salt: str = ""
    ) -> Edit:
        """`is_adapter` has every name that the pool serves. Raises ApiError."""
        salt = salts.combined(key_salt, salts.checked(body.get("cache_salt"), "cache_salt"))
        changes = {"cache_salt": salt} if key_salt else {}
        return Edit(body.get("model") or None, salt or None, changes)

    def salt_refusal(self, path: str, model_type: str) -> ApiError | None:
        """The answer, if the engine would not keep a salted request's cache apart."""
        return None

    def refusal(self, what: Literal["cache_salt", "adapter"], path: str, cause: str) -> ApiError:
        thing = "an adapter" if what == "adapter" else "a cache salt, its own or its key's,"
        message = f"A request with {thing} cannot go to {self.facts.title} on {path}: {cause}."
        return ApiError(400, f"{what}_unsupported", message)

    def follows_rank(self, path: str) -> bool:
        """Whether the rank that `pin_rank` names is the one that serves this route."""
        return self.facts.pins_ranks

    def pin_rank(self, rank: int) -> tuple[bytes, Changes]:
        """The header lines and the changes that name a data-parallel rank, if there is a way."""
        header = self.facts.rank_header
        line = f"{header}: {rank}\r\n".encode() if header else b""
        return line, dict.fromkeys(self.facts.rank_fields, rank)

    def may_split(self, path: str, body: Json) -> bool:
        """A hand-off carries one sequence, and none of the prompt's log probabilities."""
        return (
            path in (CHAT, COMPLETIONS)
            and body.get("n") in (None, 1)
            and body.get("prompt_logprobs") is None
            and not body.get("echo")
            and not body.get("use_beam_search")
            and not is_batch(body.get("prompt"))
        )

    @abstractmethod
    def prefill_changes(self, path: str, request: bytes, side: PrefillSide) -> Changes:
        """For the prefill worker. In a hand-off at once, the decode worker gets them too."""

    def decode_changes(self, path: str, request: bytes, reply: bytes) -> Changes:
        """From the prefill worker's reply. With none, the decode worker prefills for itself."""
        return {}


def read_handoff(reply: bytes, shape: type[_Reply]) -> _Reply:
    try:
        return msgspec.json.decode(reply, type=shape)
    except MALFORMED:
        raise EngineGarbled("sent a malformed hand-off") from None


def refuse_client_transfers(body: Json) -> None:
    # vLLM copies its extra arguments to where a connector looks for transfer parameters.
    extra = body.get("vllm_xargs")
    for fields in (body, extra) if isinstance(extra, dict) else (body,):
        for name in sorted(_TRANSFER_FIELDS.intersection(fields)):
            if (value := fields[name]) is None:
                continue
            may_hold_ids = name == "kv_transfer_params" and fields is body
            if may_hold_ids and isinstance(value, dict) and value.keys() <= {"prompt_token_ids"}:
                continue
            message = f"Only the router may set '{name}'."
            raise ApiError(400, "transfer_parameters_refused", message)
