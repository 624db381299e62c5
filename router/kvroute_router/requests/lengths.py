"""Tells a prompt that no worker could take, before memory and time go into tokenizing it."""

import asyncio
from typing import Any

from kvroute_router.base import bodies
from kvroute_router.base.limits import MAX_TOKENIZED_CHARS
from kvroute_router.base.prompt import PromptError
from kvroute_router.prompts.request import is_batch
from kvroute_router.workers.fleet import Fleet

# Prose has about four. Templates also drop some text, such as earlier turns' reasoning.
MAX_CHARS_PER_TOKEN = 12
# This much is tokenized in milliseconds, whatever the model.
ALWAYS_TOKENIZED_CHARS = 1 << 18


async def check_length(body: dict[str, Any], size_bytes: int, fleet: Fleet) -> None:
    """Raises PromptError. The request then goes by load, and the engine has the last word."""
    if size_bytes <= ALWAYS_TOKENIZED_CHARS:
        return
    contexts = [worker.info.max_model_len for worker in fleet.workers.values()]
    most_chars = MAX_TOKENIZED_CHARS
    if contexts and all(contexts) and not is_batch(body.get("prompt")):
        most_chars = min(most_chars, max(filter(None, contexts)) * MAX_CHARS_PER_TOKEN)
    if size_bytes > most_chars and await asyncio.to_thread(bodies.text_chars, body) > most_chars:
        raise PromptError("too_long", "the prompt is far longer than the model's context")
