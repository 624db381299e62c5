"""A `/v1/messages` request as the chat request that SGLang makes of it.

What it does with thinking depends on its reasoning parser. It refuses to think without one, so a
request that asks for thinking is taken to meet one, and any other to meet none.
"""

from itertools import groupby

from kvroute_router.engines import anthropic
from kvroute_router.engines.anthropic import text_part
from kvroute_router.engines.dialect import Release
from kvroute_router.engines.sglang.chat import FIRST_STABLE
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.template import ChatTemplate

_SERVER_TOOLS = ("web_search_", "computer_", "bash_", "text_editor_")


def _search_text(result: Json) -> str:
    source = result.get("source")
    if isinstance(source, dict):
        source = source.get("url") or source.get("text")
    content = "\n".join(anthropic.texts_of(result.get("content")))
    lines = (("Title", result.get("title")), ("Source", source), ("Content", content))
    return "\n".join(f"{label}: {text}" for label, text in lines if text)


def _result_parts(block: Json) -> list[Json]:
    parts = []
    for item in anthropic.blocks_of(block.get("content")):
        match item["type"]:
            case "text" if item.get("text"):
                parts.append(text_part(item["text"]))
            case "image":
                parts.append(anthropic.image_part(item))
            case "tool_reference":
                parts.append(anthropic.reference_part(item))
            case "search_result" if text := _search_text(item):
                parts.append(text_part(text))
    return parts


def _tool_results(block: Json) -> list[Json]:
    """A message for each run of references, and for each run of anything else."""
    runs = groupby(_result_parts(block), lambda part: part["type"] == "tool_reference")
    contents = [anthropic.content_of(list(run)) for _, run in runs]
    return [anthropic.tool_answer(block, content) for content in contents or [""]]


def _turn(role: str, blocks: list[Json], keeps_thinking: bool) -> list[Json]:
    messages: list[Json] = []
    parts: list[Json] = []
    fields: Json = {}
    for block in blocks:
        match block["type"]:
            case "text":
                parts.append(text_part(block["text"]))
            case "image":
                parts.append(anthropic.image_part(block))
            case "search_result" if text := _search_text(block):
                parts.append(text_part(text))
            case "tool_use":
                fields.setdefault("tool_calls", []).append(anthropic.tool_call(block))
            case "tool_result" if role == "user":
                if parts:
                    messages.append({"role": role, "content": anthropic.content_of(parts)})
                messages += _tool_results(block)
                parts = []
            case "tool_result":
                texts = (part["text"] for part in _result_parts(block) if "text" in part)
                parts.append(text_part("Tool result: " + "\n".join(texts)))
    thoughts = [b["thinking"] for b in blocks if b["type"] == "thinking" and b.get("thinking")]
    if thoughts and keeps_thinking:
        fields["reasoning_content"] = "\n".join(thoughts)
    if parts or fields or role != "user":
        messages.append({"role": role, "content": anthropic.content_of(parts) or "", **fields})
    return messages


def _system_text(content: str | list[Json]) -> str:
    return "\n".join(filter(None, map(str.strip, anthropic.texts_of(content))))


def _attach_note(messages: list[Json], text: str) -> None:
    """A late system message, for a template that cannot show one."""
    note = f"<system>{text}</system>"
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": note})
    elif isinstance(content := messages[-1]["content"], str):
        messages[-1]["content"] = f"{content}\n\n{note}" if content else note
    else:
        content.append(text_part(note))


def _messages(
    body: Json, template: ChatTemplate | None, release: Release, thinks: bool
) -> list[Json]:
    given = body.get("system")
    system = [] if isinstance(given, str) and not given.strip() else anthropic.texts_of(given)
    sent_messages = body["messages"]
    last_user = max((n for n, m in enumerate(sent_messages) if m["role"] == "user"), default=-1)
    messages: list[Json] = []
    for number, sent in enumerate(sent_messages):
        role, content = sent["role"], sent["content"]
        is_cleared = sent.get("clear_at") == "next_user_message" and number < last_user
        if is_cleared and release >= FIRST_STABLE:
            continue
        if role == "system" and template and not template.shows_late_system:
            if not (text := _system_text(content)):
                continue
            if messages and release >= FIRST_STABLE:
                _attach_note(messages, text)
            else:
                system.append(text)
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _turn(role, content, thinks)
    return [{"role": "system", "content": "\n".join(system)}, *messages] if system else messages


def _tool(sent: Json, release: Release) -> Json:
    function = {"name": sent["name"]}
    if sent.get("description") is not None or release < FIRST_STABLE:
        function["description"] = sent.get("description") or ""
    function |= {"parameters": anthropic.parameters_of(sent), "strict": sent.get("strict", False)}
    return {"type": "function", "function": function, "defer_loading": sent.get("defer_loading")}


def to_chat(body: Json, template: ChatTemplate | None, release: Release) -> Json:
    thinks = (body.get("thinking") or {}).get("type", "disabled") != "disabled"
    tools = (t for t in body.get("tools") or () if not str(t.get("type")).startswith(_SERVER_TOOLS))
    choice = body.get("tool_choice") or {}
    named = {"type": "function", "function": {"name": choice.get("name")}}
    effort = (body.get("output_config") or {}).get("effort")
    # Unlike a chat's, this effort switches no thinking on.
    arguments: Json = {"reasoning_effort": "max" if effort == "xhigh" else effort} if effort else {}
    if thinks:
        arguments |= {"thinking": True, "enable_thinking": True}
    return {
        "messages": _messages(body, template, release, thinks),
        "tools": [_tool(tool, release) for tool in tools] or None,
        "tool_choice": {"none": "none", "tool": named}.get(choice.get("type", "")),
        "chat_template_kwargs": arguments,
    }
