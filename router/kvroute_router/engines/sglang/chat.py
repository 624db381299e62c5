"""Chat rendering as SGLang 1.0 does it."""

from typing import Any

from kvroute_router.base.prompt import PromptError
from kvroute_router.prompts import chat
from kvroute_router.prompts.chat import Json, Rendered
from kvroute_router.prompts.template import ChatTemplate

_THINKING_PARTS = ("thinking", "reasoning")


def _content(role: str, parts: list[Json], as_parts: bool) -> str | list[Json]:
    """A template that takes strings gets no media at all."""
    if not as_parts:
        return " ".join(part["text"] for part in parts if part["type"] in ("text", "input_text"))
    kept: list[Json] = [
        part if part["type"] == "tool_reference" else {"type": "text", "text": chat.part_text(part)}
        for part in parts
        if part["type"] not in _THINKING_PARTS
    ]
    if role == "tool" and all(part["type"] == "text" for part in kept):
        return " ".join(part["text"] for part in kept)
    return kept


def _tool_call(call: Json) -> Json:
    function = call["function"]
    arguments = chat.parse_arguments(function.get("arguments"))
    return {
        "id": call.get("id"),
        "index": call.get("index"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _message(sent: Json, as_parts: bool) -> Json:
    role, content = sent["role"].lower(), sent.get("content")
    reasoning = sent.get("reasoning_content")
    if reasoning is None and role == "assistant":
        reasoning = sent.get("reasoning")
    if isinstance(content, list):
        thoughts = [p.get("thinking") or p["text"] for p in content if p["type"] in _THINKING_PARTS]
        if thoughts and reasoning is None:
            reasoning = "".join(thoughts)
        content = _content(role, content, as_parts)
    message = {"role": role, "content": "" if content is None else content}
    if role == "user":
        return message
    calls = sent.get("tool_calls")
    optional = {
        "tool_call_id": sent.get("tool_call_id"),
        "name": sent.get("name"),
        "reasoning_content": reasoning,
        "tool_calls": calls and [_tool_call(call) for call in calls],
    }
    return message | {key: value for key, value in optional.items() if value is not None}


def _function(given: Json) -> Json:
    """Known keys in the client's order, then nulls for those that it left out."""
    always = ("description", "name", "parameters")
    return {
        key: given.get(key)
        for key in (*given, *always)
        if key in always or (key in ("strict", "defer_loading") and given[key] is not None)
    }


def _offered_functions(body: Json) -> list[Json]:
    choice = body.get("tool_choice")
    functions = [_function(tool["function"]) for tool in body.get("tools") or ()]
    if isinstance(choice, dict):
        return [f for f in functions if f["name"] == choice["function"]["name"]]
    return [] if choice == "none" else functions


def _template_arguments(body: Json) -> Json:
    reasoning: Any = body.get("reasoning") or {}
    arguments: Json = {}
    if (effort := reasoning.get("effort") or body.get("reasoning_effort")) is not None:
        thinking = effort != "none"
        arguments = {"reasoning_effort": effort, "thinking": thinking, "enable_thinking": thinking}
    elif reasoning.get("enabled"):
        arguments = {"thinking": True, "enable_thinking": True}
    return arguments | (body.get("chat_template_kwargs") or {})


def render(body: Json, template: ChatTemplate) -> Rendered:
    messages = [_message(sent, template.sglang_passes_parts) for sent in body["messages"]]
    last, continuation = messages[-1], ""
    if last["role"] == "assistant" and isinstance(last["content"], str):
        if body.get("continue_final_message"):
            continuation = messages.pop()["content"]
        elif "reasoning_content" not in last:
            messages[-1] = {"role": "user", "content": last["content"]}
    arguments, functions = _template_arguments(body), _offered_functions(body)
    tools = [{"type": "function", "function": function} for function in functions]
    try:
        text = chat.render_chat(template, messages, arguments, tools=tools or None)
    except PromptError:
        if not functions:
            raise
        text = chat.render_chat(template, messages, arguments, tools=functions)
    return Rendered(text, continuation)
