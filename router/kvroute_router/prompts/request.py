"""The parts of a request that matter to its prompt, and that need no tokenizer."""

from typing import Any

from kvroute_common.hashing import TOKEN_BYTES, pack_tokens
from kvroute_router.base.prompt import Prompt, PromptError
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.renderer import Renderer

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
COHERE_EMBED = "/v2/embed"
POOLING = (
    *(EMBEDDINGS, COHERE_EMBED, "/pooling", "/classify", "/v1/classify"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")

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


def is_batch(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)


def items_field(path: str) -> str:
    return "input" if path == RESPONSES else "prompt" if path == COMPLETIONS else "messages"


def items(path: str, body: Json) -> list[Any]:
    """A conversation's messages, or the items that the responses route has in their place."""
    given = None if path == COMPLETIONS else body.get(items_field(path))
    return given if isinstance(given, list) else []


def batch(path: str, body: Json) -> list[Any]:
    """The texts, or lists of ids, of a completions or embeddings request."""
    given = body["input" if path == EMBEDDINGS else "prompt"]
    if isinstance(given, str) or isinstance(given[0], int):
        return [given]
    if len(given) > MAX_BATCH:
        raise PromptError("invalid_request", f"the batch has more than {MAX_BATCH} prompts")
    return list(given)


def whole(tokens: bytes) -> Prompt:
    return Prompt(tokens, len(tokens) // TOKEN_BYTES, True)


def for_route(prompt: Prompt, path: str, body: Json) -> Prompt:
    """Takes away what cannot be known of the prompt on this route."""
    if path == EMBEDDINGS:
        return Prompt(b"", prompt.length, prompt.exact and "messages" not in body)
    if path == RESPONSES and body.get("previous_response_id"):
        # The engine puts a history that only it holds in front.
        return Prompt(b"", prompt.length, False)
    return prompt


def prompts_from_ids(path: str, body: Json, renderer: Renderer) -> list[Prompt] | None:
    """The prompts of a request that gives them as token ids, or else None."""
    if is_chat(path, body):
        ids = renderer.ids_in_chat(body)
        return [whole(pack_tokens(ids))] if ids else None
    items = batch(path, body)
    if isinstance(items[0], str):
        return None
    prompts = (renderer.truncate(whole(pack_tokens(ids)), body) for ids in items)
    return [for_route(prompt, path, body) for prompt in prompts]
