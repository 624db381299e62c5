"""A `/v1/messages` request as the chat request that vLLM makes of it."""

import json
from typing import Any

from kvroute_router.base.prompt import PromptError
from kvroute_router.engines.vllm.chat import BILLING_HEADER
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.template import ChatTemplate

_IMAGE = {"type": "image_url"}


def _system_text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return "" if content.startswith(BILLING_HEADER) else content
    if any(block["type"] in ("tool_addition", "tool_removal") for block in content):
        raise PromptError("unsupported", "the request changes its tools in mid-conversation")
    return "".join(_system_text(block["text"]) for block in content if block["type"] == "text")


def _tool_results(block: Json) -> list[Json]:
    """The result's text, then its images as the user's, then the tools that it refers to."""
    content = block.get("content") or ""
    items = [{"type": "text", "text": content}] if isinstance(content, str) else content
    answer = {"role": "tool", "tool_call_id": block.get("tool_use_id") or ""}
    text = "\n".join(item.get("text", "") for item in items if item["type"] == "text")
    messages = [answer | {"content": text}]
    if images := [_IMAGE for item in items if item["type"] == "image"]:
        messages.append({"role": "user", "content": images})
    names = [i.get("tool_name") or i["name"] for i in items if i["type"] == "tool_reference"]
    if names:
        references = [{"type": "tool_reference", "name": name} for name in names]
        messages.append(answer | {"content": references})
    return messages


def _turn(role: str, blocks: list[Json]) -> list[Json]:
    """A user's tool results become messages of their own, ahead of the rest of the turn."""
    results: list[Json] = []
    parts: list[Json] = []
    message: Json = {"role": role}
    for block in blocks:
        match block["type"]:
            case "text" if block.get("text"):
                parts.append({"type": "text", "text": block["text"]})
            case "image":
                parts.append(_IMAGE)
            case "thinking" if block.get("thinking") is not None:
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                arguments = json.dumps(block.get("input") or {})
                function = {"name": block.get("name") or "", "arguments": arguments}
                call = {"id": block.get("id"), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case "tool_result" if role == "user":
                results += _tool_results(block)
            case "tool_result":
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
    if parts:
        message["content"] = parts[0].get("text", parts) if len(parts) == 1 else parts
    return [*results, message] if parts or role != "user" else results


def _tool(sent: Json) -> Json:
    schema = sent["input_schema"]
    parameters = schema if "type" in schema else schema | {"type": "object"}
    return {"type": "function", "function": sent | {"parameters": parameters}}


def _effort(body: Json, template: ChatTemplate | None) -> Any:
    if (body.get("thinking") or {}).get("type") == "disabled":
        return template.effort_without_thinking if template else "none"
    return (body.get("output_config") or {}).get("effort")


def to_chat(body: Json, template: ChatTemplate | None) -> Json:
    given = body.get("system") or ""
    system = given if isinstance(given, str) else _system_text(given)
    messages: list[Json] = []
    for sent in body["messages"]:
        role, content = sent["role"], sent["content"]
        if role != "system":
            is_text = isinstance(content, str)
            messages += [{"role": role, "content": content}] if is_text else _turn(role, content)
        elif template and not template.accepts_late_system:
            system += _system_text(content)
        elif text := _system_text(content):
            messages.append({"role": "system", "content": text})
    tools = body.get("tools")
    return {
        "messages": [{"role": "system", "content": system}, *messages] if system else messages,
        "tools": None if tools is None else [_tool(tool) for tool in tools],
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": _effort(body, template),
        "kv_transfer_params": body.get("kv_transfer_params"),
    }
