"""The parts of a request that matter to its prompt, and that need no tokenizer."""

from typing import Any

from kvroute_common.hashing import TOKEN_BYTES, pack_tokens
from kvroute_common.wire import Engine
from kvroute_router.base.prompt import Prompt, PromptError
from kvroute_router.prompts.dialects import anthropic, responses
from kvroute_router.prompts.dialects.chat import Json, has_media
from kvroute_router.prompts.template import ChatTemplate

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"

MAX_BATCH = 16_384

# Bodies are not validated field by field, which is the engine's job. Reading one of the wrong
# shape raises one of these.
WRONG_SHAPE = (
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)


def invalid() -> PromptError:
    return PromptError("invalid_request", "the request has no prompt, or one of the wrong shape")


def is_chat(path: str, body: Json) -> bool:
    return path != COMPLETIONS and (path != EMBEDDINGS or "messages" in body)


def as_chat(path: str, body: Json, template: ChatTemplate | None) -> Json:
    if path == RESPONSES:
        return responses.to_chat(body)
    return anthropic.to_chat(body, template) if path == MESSAGES else body


def batch(path: str, body: Json) -> list[Any]:
    """The texts, or lists of ids, of a completions or embeddings request."""
    given = body["input" if path == EMBEDDINGS else "prompt"]
    if isinstance(given, str) or isinstance(given[0], int):
        return [given]
    if len(given) > MAX_BATCH:
        raise PromptError("invalid_request", f"the batch has more than {MAX_BATCH} prompts")
    return list(given)


def ids_in_chat(body: Json, engine: Engine) -> Any:
    """The ids that the engine will run in place of the messages, or None."""
    if engine != "vllm":
        return body.get("input_ids" if engine == "sglang" else "prompt_token_ids")
    ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
    if not ids or body.get("echo") or any(map(has_media, body.get("messages") or ())):
        return None
    return ids


def whole(tokens: bytes) -> Prompt:
    return Prompt(tokens, len(tokens) // TOKEN_BYTES, True)


def truncate(prompt: Prompt, body: Json, engine: Engine) -> Prompt:
    """vLLM keeps a prompt's end unless told otherwise, which shifts every block."""
    limit = body.get("truncate_prompt_tokens")
    if limit is None or engine != "vllm" or prompt.length <= limit:
        return prompt
    if limit < 0:
        # To the model's own limit, which few prompts reach.
        return prompt._replace(exact=False)
    if body.get("truncation_side") == "right":
        return Prompt(prompt.tokens[: limit * TOKEN_BYTES], limit, prompt.exact)
    return Prompt(prompt.tokens[(prompt.length - limit) * TOKEN_BYTES :], limit, prompt.exact)


def for_route(prompt: Prompt, path: str, body: Json, engine: Engine) -> Prompt:
    """Takes away what cannot be known of the prompt on this route."""
    if path == EMBEDDINGS:
        return Prompt(b"", prompt.length, prompt.exact and "messages" not in body)
    if path == RESPONSES and body.get("previous_response_id"):
        # The engine puts a history that only it holds in front.
        return Prompt(b"", prompt.length, False)
    if path in (RESPONSES, MESSAGES) and engine != "vllm":
        return prompt._replace(exact=False)
    return prompt


def prompts_from_ids(path: str, body: Json, engine: Engine) -> list[Prompt] | None:
    """The prompts of a request that gives them as token ids, or else None."""
    if is_chat(path, body):
        ids = ids_in_chat(body, engine)
        return [whole(pack_tokens(ids))] if ids else None
    items = batch(path, body)
    if isinstance(items[0], str):
        return None
    prompts = (truncate(whole(pack_tokens(ids)), body, engine) for ids in items)
    return [for_route(prompt, path, body, engine) for prompt in prompts]
