"""A `/v1/responses` request as the chat request that vLLM makes of it."""

from typing import Any

from kvroute_router.base.prompt import PromptError
from kvroute_router.prompts.chat import Json


def _tool_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _tools(sent: list[Json], namespace: str | None = None) -> list[Json]:
    """Hosted tools, such as web search, are not shown to the template."""
    tools = []
    for tool in sent:
        if tool["type"] == "namespace":
            tools += _tools(tool["tools"], tool["name"])
        elif tool["type"] == "function":
            function = tool | {"name": _tool_name(namespace, tool["name"])}
            tools.append({"type": "function", "function": function})
        elif tool["type"] == "custom":
            raise PromptError("unsupported", "only the engine knows how it shows custom tools")
    return tools


def _chat_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = ("input_text", "output_text")
    return [part | {"type": "text"} if part["type"] in texts else part for part in content]


def _assistant_field(item: Json) -> tuple[str, Any] | None:
    """The field of an assistant's message that this item fills, and its value."""
    if item.get("type") == "function_call":
        name = _tool_name(item.get("namespace"), item["name"])
        function = {"name": name, "arguments": item["arguments"]}
        return "tool_calls", [{"id": item["call_id"], "type": "function", "function": function}]
    if item.get("type") == "reasoning":
        texts = item.get("content") or item.get("summary")
        return "reasoning", texts[0]["text"] if texts else ""
    if item.get("role") == "assistant":
        content = item.get("content") or ""
        return "content", content if isinstance(content, str) else content[0].get("text", "")
    return None


def _messages(items: list[Json]) -> list[Json]:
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
        elif item.get("type") == "function_call_output":
            content = _chat_content(item["output"])
            messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
        elif "role" in item:
            messages.append(item | {"content": _chat_content(item.get("content"))})
        else:
            raise PromptError("unsupported", "the input has an item of an unknown type")
    return messages


def to_chat(body: Json) -> Json:
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    instructions = body.get("instructions")
    system = [{"role": "system", "content": instructions}] if instructions else []
    last = items[-1] if items else {}
    is_text = last.get("type", "message") in ("message", "reasoning")
    continued = is_text and last.get("status") in ("in_progress", "incomplete")
    return {
        "messages": system + _messages(items),
        "tools": _tools(body["tools"]) if body.get("tools") else None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "continue_final_message": continued,
        "add_generation_prompt": not continued,
        # Unlike a chat, and even if the template has already written a start token.
        "add_special_tokens": True,
        "truncate_prompt_tokens": -1 if body.get("truncation") == "auto" else None,
        "kv_transfer_params": body.get("kv_transfer_params"),
    }
