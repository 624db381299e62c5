"""A `/v1/messages` request as the chat request that TensorRT-LLM makes of it."""

from itertools import takewhile

from kvroute_router.engines import anthropic
from kvroute_router.prompts.chat import Json


def _turn(role: str, blocks: list[Json]) -> list[Json]:
    """Tool results keep their places among the rest."""
    messages: list[Json] = []
    message: Json = {}
    for block in blocks:
        match block["type"]:
            case "text":
                message.setdefault("content", []).append(anthropic.text_part(block["text"]))
            case "image":
                message.setdefault("content", []).append(anthropic.image_part(block))
            case "thinking":
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                message.setdefault("tool_calls", []).append(anthropic.tool_call(block))
            case "tool_result":
                text = "\n".join(anthropic.texts_of(block.get("content")))
                text = f"Tool execution failed: {text}" if block.get("is_error") else text
                messages += [message | {"role": role}] if message else []
                messages.append(anthropic.tool_answer(block, text))
                message = {}
    return [*messages, message | {"role": role}] if message else messages


def to_chat(body: Json) -> Json:
    system = anthropic.texts_of(body.get("system"))
    if isinstance(body.get("system"), list) and "".join(system).startswith(
        anthropic.BILLING_HEADER
    ):
        del system[0]
    leading = list(takewhile(lambda sent: sent["role"] == "system", body["messages"]))
    system += (text for sent in leading for text in anthropic.texts_of(sent["content"]))
    messages: list[Json] = [{"role": "system", "content": "\n\n".join(system)}] if system else []
    for sent in body["messages"][len(leading) :]:
        messages += _turn(sent["role"], anthropic.blocks_of(sent["content"]))
    functions = (tool | {"parameters": tool["input_schema"]} for tool in body.get("tools") or ())
    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": messages, "tools": tools or None}
