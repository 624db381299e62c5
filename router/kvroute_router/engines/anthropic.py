"""The pieces of a `/v1/messages` request that every engine converts alike."""

import json

from kvroute_router.prompts.chat import Json

# A client's per-request header line, which some engines drop so that it does not spoil the prefix.
BILLING_HEADER = "x-anthropic-billing-header"


def blocks_of(content: str | list[Json] | None) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content or []


def texts_of(content: str | list[Json] | None) -> list[str]:
    """Leaves out the empty ones."""
    return [b["text"] for b in blocks_of(content) if b["type"] == "text" and b.get("text")]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(block: Json) -> Json:
    source = block["source"]
    url = source.get("url") or (
        f"data:{source.get('media_type', 'image/png')};base64,{source.get('data', '')}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def reference_part(block: Json) -> Json:
    return {"type": "tool_reference", "name": block.get("tool_name") or block["name"]}


def content_of(parts: list[Json]) -> str | list[Json]:
    """One text stands for itself."""
    return parts[0].get("text", parts) if len(parts) == 1 else parts


def tool_call(block: Json) -> Json:
    function = {"name": block.get("name") or "", "arguments": json.dumps(block.get("input") or {})}
    return {"id": block.get("id"), "type": "function", "function": function}


def tool_answer(block: Json, content: str | list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": content}


def parameters_of(tool: Json) -> Json:
    schema: Json = tool["input_schema"]
    return schema if "type" in schema else schema | {"type": "object"}
