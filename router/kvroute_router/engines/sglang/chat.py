"""Chat rendering as SGLang does it."""

from typing import Any

from kvroute_router.base.prompt import PromptError
from kvroute_router.engines.dialect import Release
from kvroute_router.prompts import chat
from kvroute_router.prompts.chat import Json, Rendered
from kvroute_router.prompts.template import ChatTemplate

# The rules were checked on this release and on 0.5.23, which differ in several.
FIRST_STABLE = (1, 0, 1)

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


def _message(sent: Json, as_parts: bool, release: Release) -> Json:
    role, content = sent["role"].lower(), sent.get("content")
    reasoning = sent.get("reasoning_content")
    finds_reasoning = reasoning is None and role == "assistant" and release >= FIRST_STABLE
    if finds_reasoning:
        reasoning = sent.get("reasoning")
    if isinstance(content, list):
        thoughts = [p.get("thinking") or p["text"] for p in content if p["type"] in _THINKING_PARTS]
        if thoughts and finds_reasoning and reasoning is None:
            reasoning = "".join(thoughts)
        content = _content(role, content, as_parts)
    message = {"role": role, "content": "" if content is None else content}
    if role == "user":
        return message
    calls = sent.get("tool_calls")
    optional = {
        "tool_call_id": sent.get("tool_call_id"),
        "name": sent.get("name"),
        "phase": sent.get("phase"),
        "reasoning_content": reasoning,
        "tool_calls": calls and [_tool_call(call) for call in calls],
    }
    return message | {key: value for key, value in optional.items() if value is not None}


def _tool(sent: Json, release: Release) -> Json:
    """Known keys in the client's order, then nulls for those that it left out."""
    given, deferred = sent["function"], sent.get("defer_loading")
    always = ("description", "name", "parameters")
    optional = {"strict": given.get("strict"), "defer_loading": given.get("defer_loading")}
    if optional["defer_loading"] is None:
        optional["defer_loading"] = deferred
    known = {key: given.get(key) for key in always}
    known |= {key: value for key, value in optional.items() if value is not None}
    function = {key: known[key] for key in (*given, *known) if key in known}
    tool = {"type": sent.get("type", "function"), "function": function}
    is_shown = deferred is not None or release < FIRST_STABLE
    return tool | {"defer_loading": deferred} if is_shown else tool


def _offered_tools(body: Json, release: Release) -> list[Json]:
    choice = body.get("tool_choice")
    tools = [_tool(tool, release) for tool in body.get("tools") or ()]
    if isinstance(choice, dict):
        return [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return [] if choice == "none" else tools


def template_arguments(body: Json, release: Release) -> Json:
    reasoning: Any = body.get("reasoning") or {}
    thinking: Any = body.get("thinking") if release >= FIRST_STABLE else None
    efforts = (
        (thinking or {}).get("effort"),
        reasoning.get("effort"),
        reasoning.get("reasoning_effort"),
        body.get("reasoning_effort"),
    )
    arguments: Json = {}
    is_on = True if reasoning.get("enabled") or reasoning.get("enable") else None
    if (effort := next((effort for effort in efforts if effort is not None), None)) is not None:
        arguments["reasoning_effort"], is_on = effort, effort != "none"
    if thinking is not None and ("type" in thinking or is_on is None):
        is_on = thinking.get("type") != "disabled"
    if is_on is not None:
        arguments |= {"thinking": is_on, "enable_thinking": is_on}
    return arguments | (body.get("chat_template_kwargs") or {})


def render(body: Json, template: ChatTemplate, release: Release) -> Rendered:
    messages = [_message(sent, template.sglang_passes_parts, release) for sent in body["messages"]]
    last, continuation = messages[-1], ""
    if last["role"] == "assistant" and isinstance(last["content"], str):
        if body.get("continue_final_message"):
            continuation = messages.pop()["content"]
        elif "reasoning_content" not in last or release < FIRST_STABLE:
            messages[-1] = {"role": "user", "content": last["content"]}
    arguments, tools = template_arguments(body, release), _offered_tools(body, release)
    try:
        text = chat.render_chat(template, messages, arguments, tools=tools or None)
    except PromptError:
        if not tools:
            raise
        functions = [tool["function"] for tool in tools]
        text = chat.render_chat(template, messages, arguments, tools=functions)
    return Rendered(text, continuation)
