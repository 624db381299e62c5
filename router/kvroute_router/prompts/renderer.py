"""What tokenizing needs to know of an engine. No method changes the request."""

from abc import ABC, abstractmethod
from typing import Any

from kvroute_router.base.prompt import Prompt
from kvroute_router.prompts.chat import Json, Rendered
from kvroute_router.prompts.model_files import ModelFiles
from kvroute_router.prompts.template import ChatTemplate


class Renderer(ABC):
    # Whether the engine may have a `/render` route under each of its chat routes.
    has_render_routes = False
    # Whether those routes name each image as the engine's sidecar does in its block hashes.
    names_media = False
    # Whether the engine lets a tokenizer's class replace the steps in tokenizer.json.
    rebuilds_tokenizer = True

    @abstractmethod
    def as_chat(self, path: str, body: Json, template: ChatTemplate | None) -> Json:
        """The chat request that the engine makes of a request on this route."""

    @abstractmethod
    def render(self, chat: Json, template: ChatTemplate) -> Rendered: ...

    @abstractmethod
    def ids_in_chat(self, body: Json) -> Any:
        """The ids that the engine will run in place of the messages, or None."""

    def uses_template(self, path: str, files: ModelFiles) -> bool:
        return True

    def adds_special_tokens(self, body: Json, is_chat: bool) -> bool:
        return bool(body.get("add_special_tokens", not is_chat))

    def truncate(self, prompt: Prompt, body: Json) -> Prompt:
        return prompt

    def for_tokenize_route(self, chat: Json) -> Json:
        """The chat, reworded where `/tokenize` reads it differently from the chat route."""
        return chat
