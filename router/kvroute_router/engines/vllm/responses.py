"""A `/v1/responses` request as the chat request that vLLM makes of it."""

import json
from typing import Any

from kvroute_router.engines import custom_tools
from kvroute_router.engines.dialect import Release
from kvroute_router.engines.vllm import response_tools
from kvroute_router.prompts.chat import Json, unknown_item
from kvroute_router.prompts.template import ChatTemplate

# From this release on, it knows `additional_tools` items and the client's tool search.
_LOADS_TOOLS = (0, 35)


def _chat_part(part: Json) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    return part | {"type": "text"} if part["type"] in ("input_text", "output_text") else part


def _chat_content(content: Any) -> Any:
    return [_chat_part(part) for part in content] if isinstance(content, list) else content


def _called_function(item: Json) -> Json | None:
    match item.get("type"):
        case "function_call":
            name = response_tools.full_name(item.get("namespace"), item["name"])
            return {"name": name, "arguments": item["arguments"]}
        case "custom_tool_call":
            return {"name": item["name"], "arguments": custom_tools.arguments_of(item)}
        case "tool_search_call":
            given = item.get("arguments")
            arguments = given if isinstance(given, str) else json.dumps(given or {})
            return {"name": response_tools.SEARCH, "arguments": arguments}
    return None


def _assistant_field(item: Json) -> tuple[str, Any] | None:
    """The field of an assistant's message that this item fills, and its value."""
    if function := _called_function(item):
        return "tool_calls", [{"id": item.get("call_id"), "type": "function", "function": function}]
    if item.get("type") == "reasoning":
        texts = item.get("content") or item.get("summary")
        return "reasoning", texts[0]["text"] if texts else ""
    if item.get("role") == "assistant":
        content = item.get("content") or ""
        return "content", content if isinstance(content, str) else content[0].get("text", "")
    return None


def _messages(items: list[Json], referable: set[str]) -> list[Json]:
    """An assistant's items in a row make one message, until a field would be filled twice."""
    messages: list[Json] = []
    for item in items:
        if filled := _assistant_field(item):
            field, value = filled
            last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
            if last and field == "tool_calls":
                last.setdefault(field, []).extend(value)
            elif last and field not in last:
                last[field] = value
            else:
                messages.append({"role": "assistant", field: value})
        elif item.get("type") in ("function_call_output", "custom_tool_call_output"):
            content = _chat_content(item["output"])
            messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
        elif item.get("type") == "tool_search_output":
            found = response_tools.search_result(item.get("tools") or [], referable)
            messages.append({"role": "tool", "content": found, "tool_call_id": item.get("call_id")})
        elif "role" in item:
            messages.append(item | {"content": _chat_content(item.get("content"))})
        else:
            messages.append(unknown_item(item))
    return messages


def to_chat(body: Json, template: ChatTemplate | None, release: Release) -> Json:
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    tools = body.get("tools") or []
    adding = [item for item in items if item.get("type") == "additional_tools"]
    if adding and release >= _LOADS_TOOLS:
        tools = response_tools.merged(tools, [tool for item in adding for tool in item["tools"]])
        items = [item for item in items if item.get("type") != "additional_tools"]
    functions = response_tools.functions(tools, shows_search=release >= _LOADS_TOOLS)
    can_refer = template and template.vllm_passes_parts and template.knows_tool_references
    referable = {function["name"] for function in functions if can_refer}
    instructions = body.get("instructions")
    system = [{"role": "system", "content": instructions}] if instructions else []
    last = items[-1] if items else {}
    is_text = last.get("type", "message") in ("message", "reasoning")
    continued = is_text and last.get("status") in ("in_progress", "incomplete")
    return {
        "messages": system + _messages(items, referable),
        "tools": [{"type": "function", "function": f} for f in functions] if tools else None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "continue_final_message": continued,
        "add_generation_prompt": not continued,
        # Unlike a chat, and even if the template has already written a start token.
        "add_special_tokens": True,
        "truncate_prompt_tokens": -1 if body.get("truncation") == "auto" else None,
        "kv_transfer_params": body.get("kv_transfer_params"),
    }
