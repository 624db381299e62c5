"""Chat rendering as TensorRT-LLM does it."""

from kvroute_router.prompts import chat
from kvroute_router.prompts.chat import Json, Rendered
from kvroute_router.prompts.template import ChatTemplate


def _tool_call(call: Json) -> Json:
    function = call["function"]
    arguments = chat.parse_arguments(function.get("arguments"))
    return call | {"function": function | {"arguments": arguments}}


def _message(sent: Json) -> Json:
    role, content = sent["role"], sent.get("content") or ""
    message = {"role": role, "content": content}
    if not isinstance(content, str):
        message["content"] = chat.join_lines(content)
    if role == "assistant":
        if calls := sent.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call) for call in calls]
        if (reasoning := sent.get("reasoning") or sent.get("reasoning_content")) is not None:
            message["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in sent:
        message["tool_call_id"] = sent["tool_call_id"]
    return message


def _tool(sent: Json) -> Json:
    keys = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {key: sent["function"].get(key) for key in keys}}


def render(body: Json, template: ChatTemplate) -> Rendered:
    messages = [_message(sent) for sent in body["messages"]]
    tools = None if body.get("tools") is None else [_tool(tool) for tool in body["tools"]]
    return chat.apply_template(
        template, body, messages, tools, body.get("chat_template_kwargs") or {}
    )
