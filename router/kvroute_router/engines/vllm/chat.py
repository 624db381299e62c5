"""Chat rendering as vLLM does it."""

from typing import Any

from kvroute_router.engines.anthropic import BILLING_HEADER
from kvroute_router.prompts import chat
from kvroute_router.prompts.chat import Json, Rendered
from kvroute_router.prompts.template import ChatTemplate

_PART_FIELDS = ("type", "text", "refusal", "thinking", "closed", "name", "uuid")


def _without_billing_header(parts: list[Any]) -> list[Any]:
    kept = []
    for part in parts:
        is_plain = isinstance(part, str) or part.get("type") == "text"
        text = chat.part_text(part) if is_plain else None
        if not text or not text.startswith(BILLING_HEADER):
            kept.append(part)
        elif rest := text.partition("\n")[2]:
            kept.append(rest if isinstance(part, str) else part | {"text": rest})
    return kept


def _template_part(part: Any) -> Json:
    wrapped = {"type": "text", "text": chat.part_text(part)}
    if isinstance(part, str) or chat.is_media(part):
        return wrapped
    if part["type"] == "tool_reference":
        return {"type": "tool_reference", "name": part["name"]}
    return wrapped | {key: value for key, value in part.items() if key not in _PART_FIELDS}


def _content(role: str, content: Any, as_parts: bool) -> str | list[Json]:
    if type(content) is str and not as_parts and not content.startswith(BILLING_HEADER):
        return content
    parts: list[Any] = [content] if isinstance(content, str) else list(content or ())
    if role == "system":
        parts = _without_billing_header(parts)
    if not as_parts:
        return chat.join_lines(parts)
    parts = [_template_part(part) for part in parts if chat.part_text(part) is not None]
    if role == "tool" and all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _tool_call(call: Json) -> Json:
    function = call["function"]
    arguments = chat.parse_arguments(function.get("arguments"))
    return {
        "id": call.get("id"),
        "function": {"arguments": arguments, "name": function["name"]},
        "type": "function",
    }


def _message(sent: Json, as_parts: bool) -> Json:
    role = sent["role"]
    message = {"role": role, "content": _content(role, sent.get("content"), as_parts)}
    if role == "assistant":
        if calls := sent.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call) for call in calls]
        reasoning = sent.get("reasoning")
        if reasoning is not None or (reasoning := sent.get("reasoning_content")) is not None:
            message["reasoning"] = message["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in sent:
        message["tool_call_id"] = sent["tool_call_id"]
    if isinstance(sent.get("name"), str):
        message["name"] = sent["name"]
    return message


def _developer_as_system(messages: list[Json]) -> list[Json]:
    """Unless that leaves one system message at the front, all of them are merged there."""
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    contents = [message["content"] for message in messages if message["role"] == "system"]
    texts = [c if isinstance(c, str) else "\n".join(p["text"] for p in c) for c in contents]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] != "system")]


def _tool(sent: Json) -> Json:
    """Known keys in a fixed order, with nulls for a missing description or parameters."""
    given = sent["function"]
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    deferred = {"defer_loading": sent.get("defer_loading")}
    for source in ({"strict": given.get("strict")}, deferred, given):
        function |= {k: source[k] for k in ("strict", "defer_loading") if source.get(k) is not None}
    tool = {"type": "function", "function": function}
    return tool if deferred["defer_loading"] is None else tool | deferred


def template_arguments(body: Json) -> Json:
    given = body.get("chat_template_kwargs") or {}
    arguments = {name: value for name, value in given.items() if value not in (None, "auto")}
    if (effort := body.get("reasoning_effort")) is not None:
        arguments["reasoning_effort"] = effort
        if "enable_thinking" not in given:
            arguments["enable_thinking"] = effort != "none"
    return arguments


def render(body: Json, template: ChatTemplate) -> Rendered:
    messages = [_message(sent, template.vllm_passes_parts) for sent in body["messages"]]
    if not template.knows_developer_role and "developer" in [m["role"] for m in messages]:
        messages = _developer_as_system(messages)
    tools = None if body.get("tools") is None else [_tool(tool) for tool in body["tools"]]
    return chat.apply_template(template, body, messages, tools, template_arguments(body))
