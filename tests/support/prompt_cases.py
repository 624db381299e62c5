"""Requests that exercise every part of rendering, by name, as (path, body without a model)."""

import json
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
TOOLS_TEMPLATE = DATA / "tools-template.jinja"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SCHEMA = {
    "type": "object",
    "required": ["city"],
    "properties": {"city": {"type": "string", "description": "A city, such as <Zürich> & co."}},
}
WEATHER = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": WEATHER}
CALL = {
    "type": "function",
    "id": "call00001",
    "function": {"name": "weather", "arguments": '{"city": "Zürich", "days": 2}'},
}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def texts(*parts, kind="text"):
    return [{"type": kind, "text": part} for part in parts]


def unpack(tokens):
    return memoryview(tokens).cast("I").tolist()


SYSTEM, ASK = said("system", "Be brief."), said("user", "Is it raining?")
TOOL_TURNS = [
    ASK,
    said("assistant", None, tool_calls=[CALL]),
    said("tool", '{"rain": true}', tool_call_id="call00001"),
]
_ODD_TOOL = {
    "function": {"strict": True, "extra": 1, "name": "now", "defer_loading": True},
    "type": "function",
    "defer_loading": False,
}
_CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}

_CHATS = {
    "plain": {"messages": [ASK]},
    "turns": {"messages": [SYSTEM, ASK, said("assistant", " Yes. "), said("user", "世界 🙂?")]},
    "space-before-digits": {"messages": [said("user", "Steps:\n\n1. a   12\n\n2. b")]},
    "tools": {"messages": [SYSTEM, ASK], "tools": [TOOL]},
    "odd-tool": {"messages": [ASK], "tools": [_ODD_TOOL], "tool_choice": "none"},
    "tool-result": {"messages": TOOL_TURNS, "tools": [TOOL]},
    "broken-arguments": {
        "messages": [
            ASK,
            said(
                "assistant", "", tool_calls=[CALL | {"function": {"name": "f", "arguments": "{"}}]
            ),
            said("tool", texts("a", "b"), tool_call_id="call00001", name="f"),
        ]
    },
    "parts": {"messages": [said("system", texts("A", "B")), said("user", texts("c", "", "d"))]},
    "developer": {"messages": [SYSTEM, ASK, said("developer", texts("No", "jokes."))]},
    "reasoning": {
        "messages": [ASK, said("assistant", "Yes.", reasoning_content="Clouds."), ASK],
        "reasoning_effort": "low",
    },
    "arguments": {
        "messages": [ASK],
        "reasoning_effort": "high",
        "chat_template_kwargs": {"persona": "pirate", "enable_thinking": False},
    },
    "unset-arguments": {"messages": [ASK], "chat_template_kwargs": {"persona": "auto"}},
    "billing-header": {"messages": [said("system", "x-anthropic-billing-header: 1\nHi."), ASK]},
    "continued": {"messages": [ASK, said("assistant", "It is ")], **_CONTINUED},
    "continued-parts": {"messages": [ASK, said("assistant", texts("It", "is"))], **_CONTINUED},
    "keep-end": {"messages": [SYSTEM, ASK], "truncate_prompt_tokens": 9},
    "keep-start": {"messages": [ASK], "truncate_prompt_tokens": 5, "truncation_side": "right"},
}

_RESPONSES = {
    "text": {"input": "Is it raining?", "instructions": "Be brief."},
    "parts": {
        "input": [said("developer", "No jokes."), said("user", texts("a", "b", kind="input_text"))],
        "reasoning": {"effort": "low"},
    },
    "tool-result": {
        "tools": [{"type": "function", "strict": False, **WEATHER}],
        "input": [
            ASK,
            {"type": "reasoning", "summary": [], "content": texts("Ask.", kind="reasoning_text")},
            said("assistant", texts("One moment.", kind="output_text"), type="message"),
            {"type": "function_call", "call_id": "call00001", **CALL["function"]},
            {"type": "function_call_output", "call_id": "call00001", "output": "rain"},
        ],
    },
    "namespace": {
        "input": "Is it raining?",
        "tools": [
            {
                "type": "namespace",
                "name": "sky",
                "description": "The sky.",
                "tools": [{"type": "function", **WEATHER}],
            }
        ],
    },
    "continued": {
        "input": [
            ASK,
            said("assistant", texts("It", kind="output_text"), type="message", status="incomplete"),
        ]
    },
}

_USE = {"type": "tool_use", "id": "call00001", "name": "weather", "input": {"city": "Zürich"}}
_RESULT = {"type": "tool_result", "tool_use_id": "call00001", "content": texts("rain", "wind")}
_MESSAGES = {
    "text": {"system": "Be brief.", "messages": [ASK], "output_config": {"effort": "low"}},
    "blocks": {
        "system": texts("x-anthropic-billing-header: 1", "Be ", "brief."),
        "messages": [said("user", texts("a", "b"))],
        "thinking": {"type": "disabled"},
    },
    "late-system": {"system": "Be brief.", "messages": [ASK, said("system", "No jokes."), ASK]},
    "tool-result": {
        "tools": [{"name": "weather", "input_schema": {"properties": SCHEMA["properties"]}}],
        "messages": [
            ASK,
            said("assistant", [{"type": "thinking", "thinking": "Ask."}, *texts("Wait."), _USE]),
            said("user", [*texts("Well?"), _RESULT]),
        ],
    },
}

CASES = {
    **{f"chat/{name}": (CHAT, body | {"max_tokens": 1}) for name, body in _CHATS.items()},
    **{f"responses/{n}": (RESPONSES, b | {"max_output_tokens": 1}) for n, b in _RESPONSES.items()},
    **{f"messages/{n}": (MESSAGES, body | {"max_tokens": 1}) for n, body in _MESSAGES.items()},
}


def capture(name, file="http.jsonl"):
    return [json.loads(line) for line in (DATA / name / file).read_text().splitlines()]
