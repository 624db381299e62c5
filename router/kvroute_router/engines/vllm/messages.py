"""A `/v1/messages` request as the chat request that vLLM makes of it."""

from typing import Any

from kvroute_router.engines import anthropic
from kvroute_router.engines.anthropic import BILLING_HEADER, text_part
from kvroute_router.engines.dialect import Release
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.template import ChatTemplate


def _system_text(content: str | list[Json]) -> str:
    return "".join(t for t in anthropic.texts_of(content) if not t.startswith(BILLING_HEADER))


def _tool_results(block: Json, release: Release) -> list[Json]:
    """The result's images follow it as the user's."""
    items = anthropic.blocks_of(block.get("content"))
    text = "\n".join(item.get("text", "") for item in items if item["type"] == "text")
    images = [anthropic.image_part(item) for item in items if item["type"] == "image"]
    references = [anthropic.reference_part(i) for i in items if i["type"] == "tool_reference"]
    shown = [{"role": "user", "content": images}] if images else []
    if not references:
        return [anthropic.tool_answer(block, text), *shown]
    if release < (0, 34):
        answers = (anthropic.tool_answer(block, text), anthropic.tool_answer(block, references))
        return [answers[0], *shown, answers[1]]
    return [anthropic.tool_answer(block, references + [text_part(text)] * bool(text)), *shown]


def _turn(role: str, blocks: list[Json], release: Release) -> list[Json]:
    """A user's tool results become messages of their own, ahead of the rest of the turn."""
    results: list[Json] = []
    parts: list[Json] = []
    message: Json = {"role": role}
    for block in blocks:
        match block["type"]:
            case "text" if block.get("text"):
                parts.append(text_part(block["text"]))
            case "image":
                parts.append(anthropic.image_part(block))
            case "thinking" if block.get("thinking") is not None:
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                message.setdefault("tool_calls", []).append(anthropic.tool_call(block))
            case "tool_result" if role == "user":
                results += _tool_results(block, release)
            case "tool_result":
                parts.append(text_part(f"Tool result: {block.get('content') or ''}"))
    if parts:
        message["content"] = anthropic.content_of(parts)
    return [*results, message] if parts or role != "user" else results


def _tools(body: Json) -> list[Json] | None:
    """System messages may add and remove tools, and the prompt shows what is left at the end."""
    changes = [
        block
        for sent in body["messages"]
        if sent["role"] == "system"
        for block in anthropic.blocks_of(sent["content"])
        if block["type"] in ("tool_addition", "tool_removal")
    ]
    tools = body.get("tools")
    if changes:
        named, is_removed = {tool["name"]: tool for tool in tools or ()}, {}
        for block in changes:
            definition = block["tool"].get("definition")
            name = (definition or block["tool"])["name"]
            is_removed[name] = block["type"] == "tool_removal"
            if definition or not is_removed[name]:
                named[name] = definition or named[name] | {"defer_loading": None}
        tools = [tool for name, tool in named.items() if not is_removed.get(name)]
    if tools is None:
        return None
    functions = (tool | {"parameters": anthropic.parameters_of(tool)} for tool in tools)
    return [{"type": "function", "function": function} for function in functions]


def _effort(body: Json, template: ChatTemplate | None) -> Any:
    if (body.get("thinking") or {}).get("type") in ("disabled", "between_tools"):
        return template.effort_without_thinking if template else "none"
    return (body.get("output_config") or {}).get("effort")


def to_chat(body: Json, template: ChatTemplate | None, release: Release) -> Json:
    given = body.get("system") or ""
    system = given if isinstance(given, str) else _system_text(given)
    messages: list[Json] = []
    for sent in body["messages"]:
        role, content = sent["role"], sent["content"]
        if role != "system" and isinstance(content, str):
            messages.append({"role": role, "content": content})
        elif role != "system":
            messages += _turn(role, content, release)
        elif template and template.shows_late_system is None:
            system += _system_text(content)
        elif text := _system_text(content):
            messages.append({"role": "system", "content": text})
    return {
        "messages": [{"role": "system", "content": system}, *messages] if system else messages,
        "tools": _tools(body),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": _effort(body, template),
        "kv_transfer_params": body.get("kv_transfer_params"),
    }
