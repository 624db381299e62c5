"""A `/v1/responses` request as the chat request that SGLang makes of it."""

from typing import Any

from kvroute_router.engines import custom_tools
from kvroute_router.engines.anthropic import blocks_of, text_part
from kvroute_router.engines.dialect import Release
from kvroute_router.engines.sglang.chat import FIRST_STABLE
from kvroute_router.prompts.chat import Json, is_media, unknown_item
from kvroute_router.prompts.template import ChatTemplate

_DEVELOPER_LABEL = "Developer instructions:"
_ITEM_FIELDS = ("id", "status", "type")


def _tool(sent: Json) -> Json:
    description, parameters = sent.get("description"), sent.get("parameters")
    if sent["type"] == "custom":
        shape, lines = sent.get("format") or {}, [description]
        if shape.get("type") == "grammar":
            syntax, rules = shape.get("syntax") or "lark", shape.get("definition") or ""
            lines.append(f"The payload must conform to this {syntax} grammar:\n{rules}")
        description, parameters = "\n\n".join(filter(None, lines)) or None, custom_tools.PARAMETERS
    function = {"name": sent["name"], "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": sent.get("strict", False)}}


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = ("input_text", "output_text")
    return [text_part(part.get("text", "")) if part["type"] in texts else part for part in content]


def _labelled(content: Any) -> Any:
    if isinstance(content, str):
        return f"{_DEVELOPER_LABEL}\n{content}"
    first = next((number for number, part in enumerate(content) if "text" in part), None)
    if first is None:
        return [text_part(_DEVELOPER_LABEL), *content]
    return [*content[:first], text_part(_labelled(content[first]["text"])), *content[first + 1 :]]


def _output(output: Any, release: Release) -> Any:
    if not isinstance(output, list):
        return output
    if release >= FIRST_STABLE and any(map(is_media, output)):
        return _content(output)
    return "".join(part.get("text", "") for part in output)


def _message(item: Json, release: Release) -> Json | None:
    kind, call_id = item.get("type") or "message", item.get("call_id") or item.get("id")
    match kind:
        case "message" if item["role"] == "developer":
            return {"role": "system", "content": _labelled(_content(item["content"]))}
        case "message":
            kept = {k: v for k, v in item.items() if v is not None and k not in _ITEM_FIELDS}
            return kept | {"content": _content(item.get("content"))}
        case "function_call" | "custom_tool_call":
            is_custom = kind == "custom_tool_call"
            arguments = custom_tools.arguments_of(item) if is_custom else item.get("arguments")
            function = {"name": item["name"], "arguments": arguments}
            call = {"id": call_id, "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            content = _output(item.get("output", ""), release)
            return {"role": "tool", "tool_call_id": call_id, "content": content}
        case "reasoning":
            for field in ("summary", "content"):
                if texts := [part["text"] for part in item.get(field) or () if part.get("text")]:
                    return {"role": "assistant", "reasoning_content": "\n".join(texts)}
            return None
    return unknown_item(item)


def _continues(last: Json, message: Json, release: Release) -> bool:
    """Whether two items in a row make one message of the assistant's."""
    if not last["role"] == message["role"] == "assistant":
        return False
    if last.get("phase") == message.get("phase") or last.keys() == {"role", "reasoning_content"}:
        return True
    is_call = message.keys() == {"role", "tool_calls"}
    return is_call and last.get("phase") == "commentary" and release >= FIRST_STABLE


def _absorb(last: Json, message: Json) -> None:
    for field, new in message.items():
        old = last.get(field)
        if not new or not old or field == "phase":
            last[field] = new or old
        elif field == "tool_calls":
            last[field] = old + new
        elif field == "reasoning_content":
            last[field] = f"{old}\n{new}"
        elif field == "content":
            are_texts = isinstance(old, str) and isinstance(new, str)
            last[field] = f"{old}\n\n{new}" if are_texts else blocks_of(old) + blocks_of(new)


def _system_first(messages: list[Json]) -> list[Json]:
    contents = (message["content"] for message in messages if message["role"] == "system")
    texts = [part["text"] for content in contents for part in blocks_of(content) if "text" in part]
    system = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
    return system + [message for message in messages if message["role"] != "system"]


def to_chat(body: Json, template: ChatTemplate | None, release: Release) -> Json:
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    instructions = body.get("instructions")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for message in filter(None, (_message(item, release) for item in items)):
        if messages and _continues(messages[-1], message, release):
            _absorb(messages[-1], message)
        else:
            messages.append(message)
    if isinstance(choice := body.get("tool_choice"), dict):
        name = choice.get("name") or (choice.get("function") or {}).get("name")
        is_named = name and choice.get("type") in ("function", "custom")
        choice = {"type": "function", "function": {"name": name}} if is_named else "auto"
    tools = [_tool(t) for t in body.get("tools") or () if t["type"] in ("function", "custom")]
    keeps_order = template is None or template.shows_late_system
    return {
        "messages": messages if keeps_order else _system_first(messages),
        "tools": tools or None,
        "tool_choice": choice if tools else None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
    }
