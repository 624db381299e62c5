"""What the engines' ways of rendering a chat have in common."""

import json
import secrets
from typing import Any, NamedTuple

from kvroute_router.base.prompt import PromptError
from kvroute_router.prompts.template import ChatTemplate

Json = dict[str, Any]

# Marks go through a template like any word, and are random so that no request contains one.
MEDIA_MARK = f"media{secrets.token_hex(12)}"
_END_MARK = f"end{secrets.token_hex(12)}"

# The key that holds the text, for each type of content part that is text.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}


class Rendered(NamedTuple):
    # A number between two MEDIA_MARKs stands where an image, a sound or a video would.
    text: str
    # Tokenized apart from `text`, and appended to it.
    continuation: str = ""


def is_media(part: Any) -> bool:
    return not isinstance(part, str) and part.get("type") not in _TEXT_KEYS


def unknown_item(item: Json) -> Json:
    """A message for an item that we cannot render, whose tokens are as unknown as an image's."""
    return {"role": "user", "content": [{"type": "unknown", "item": item}]}


def has_media(message: Json) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(map(is_media, content))


def part_text(part: Any) -> str | None:
    if isinstance(part, str):
        return part
    text: str | None = part["mark"] if is_media(part) else part.get(_TEXT_KEYS[part["type"]])
    return text


def join_lines(parts: list[Any]) -> str:
    """Content for a template that takes strings. Media go first, wherever they were sent."""
    texts = [text for text in map(part_text, parts) if text]
    return "\n".join(sorted(texts, key=lambda text: not text.startswith(MEDIA_MARK)))


def parse_arguments(arguments: Any) -> Json:
    """Templates get a tool call's arguments as an object. Anything else counts as empty."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            return {}
    return arguments if isinstance(arguments, dict) else {}


def render_chat(
    template: ChatTemplate,
    messages: list[Json],
    arguments: Json,
    *,
    tools: list[Json] | None,
    documents: Any = None,
    add_generation_prompt: bool = True,
) -> str:
    return template.render(
        {
            "tools": tools,
            "documents": documents,
            **arguments,
            # Lets the builtin template show arguments of any name.
            "template_arguments": arguments,
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
        }
    )


def _mark_end(message: Json) -> Json:
    """The message with a mark after its text, for `_cut_at_end` to find."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": f"{content}{_END_MARK} "}
    parts = list(content)
    last = max(index for index, part in enumerate(parts) if "text" in part)
    parts[last] = parts[last] | {"text": f"{parts[last]['text']}{_END_MARK} "}
    return message | {"content": parts}


def _cut_at_end(text: str) -> str:
    """Leaves the marked message open. A template that trimmed the mark would trim the text."""
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise PromptError("invalid_request", "the chat template drops the message to continue")
    return before if after.startswith(" ") else before.rstrip()


def apply_template(
    template: ChatTemplate,
    body: Json,
    messages: list[Json],
    tools: list[Json] | None,
    arguments: Json,
) -> Rendered:
    """Renders as Transformers does, leaving the last message open if the request asks."""
    if continued := body.get("continue_final_message"):
        messages = [*messages[:-1], _mark_end(messages[-1])]
    text = render_chat(
        template,
        messages,
        arguments,
        tools=tools,
        documents=body.get("documents"),
        add_generation_prompt=body.get("add_generation_prompt", True),
    )
    return Rendered(_cut_at_end(text) if continued else text)
