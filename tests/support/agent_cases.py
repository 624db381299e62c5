"""Requests of the shapes that coding agents send, and of those where engines' releases differ."""

from support.prompt_cases import (
    ASK,
    CALL,
    CASES,
    CHAT,
    MESSAGES,
    RESPONSES,
    SCHEMA,
    TOOL,
    WEATHER,
    said,
    texts,
)

_KEPT = {"cache_control": {"type": "ephemeral"}}
_OTHER = {"type": "function", "function": {"name": "clock", "strict": False}}
_NAMED = {"type": "function", "function": {"name": "clock"}}

_CHATS = {
    "named-choice": {"messages": [ASK], "tools": [TOOL, _OTHER], "tool_choice": _NAMED},
    "deferred-tool": {"messages": [ASK], "tools": [TOOL | {"defer_loading": True}]},
    "reasoning-alias": {"messages": [ASK, said("assistant", "Yes.", reasoning="Clouds."), ASK]},
    "last-assistant": {"messages": [ASK, said("assistant", "Yes.", reasoning_content="Clouds.")]},
    "thinking-part": {
        "messages": [
            ASK,
            said("assistant", [{"type": "thinking", "thinking": "Hm."}, *texts("Yes.")]),
            ASK,
        ]
    },
    "thinking-off": {"messages": [ASK], "thinking": {"type": "disabled"}},
    "reasoning-object": {"messages": [ASK], "reasoning": {"effort": "high"}},
    "no-generation-prompt": {"messages": [ASK], "add_generation_prompt": False},
}

_READ = {"name": "read", "description": "Reads a file.", "input_schema": SCHEMA}
_FETCH = {"name": "fetch", "input_schema": {"properties": {}}, "defer_loading": True}
_USE = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"city": "Zürich"}}
_REFERENCE = {"type": "tool_reference", "tool_name": "fetch"}
_SEARCHED = {"type": "search_result", "title": "Rain", "source": "atlas", "content": texts("Wet.")}


def _tool_turn(*content, **result):
    answer = {"type": "tool_result", "tool_use_id": "toolu_1", "content": list(content), **result}
    messages = [ASK, said("assistant", [_USE]), said("user", [answer, *texts("Go on.")])]
    return {"tools": [_READ, _FETCH], "messages": messages}


_MESSAGES = {
    "agent": {
        "system": [
            *texts("x-anthropic-billing-header: version=1; entry=cli;", "You mend code."),
            texts("Keep changes small.")[0] | _KEPT,
        ],
        "tools": [_READ, _FETCH],
        "messages": [
            said("user", texts("The folder is a library.", "Mend the failing test.")),
            said("system", texts(" Plan before you edit. ")),
            said("assistant", [*texts("Reading it."), _USE]),
            said("user", [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "1: pass"}]),
            said("system", "Ten steps are left."),
        ],
        "metadata": {"user_id": "session-1"},
        "output_config": {"effort": "high"},
    },
    "leading-system": {"messages": [said("system", "Be brief. "), ASK]},
    "reference": _tool_turn(_REFERENCE),
    "reference-and-text": _tool_turn(*texts("Found one."), _REFERENCE, *texts("That is all.")),
    "failed-result": _tool_turn(*texts("No such file."), is_error=True),
    "empty-result": _tool_turn(),
    "search-result": _tool_turn(_SEARCHED),
    "hidden-tools": {"messages": [ASK], "tools": [_READ], "tool_choice": {"type": "none"}},
    "named-choice": {
        "messages": [ASK],
        "tools": [_READ, _FETCH],
        "tool_choice": {"type": "tool", "name": "read"},
    },
    "server-tool": {
        "messages": [ASK],
        "tools": [{"type": "web_search_20250305", "name": "web_search"}, _READ],
    },
    "added-tool": {
        "tools": [_READ, _FETCH],
        "messages": [
            ASK,
            said(
                "system",
                [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "fetch"}}],
            ),
        ],
    },
    "prefilled": {"messages": [ASK, said("assistant", "It is")]},
    "arguments": {"messages": [ASK], "chat_template_kwargs": {"persona": "pirate"}},
}

_FUNCTION = {"type": "function", **WEATHER}
_EDIT = {"type": "custom", "name": "edit", "description": "Changes a file."}
_GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
_SEARCH = {"type": "tool_search", "execution": "client"}
_SKY = {"type": "namespace", "name": "sky", "description": "The sky.", "tools": [_FUNCTION]}
_CALLED = {"type": "function_call", "call_id": "call00001", **CALL["function"]}


def _item(role, *parts, **fields):
    kind = "output_text" if role == "assistant" else "input_text"
    return said(role, texts(*parts, kind=kind), type="message", **fields)


def _output(output):
    return {"type": "function_call_output", "call_id": "call00001", "output": output}


_RESPONSES = {
    "agent": {
        "instructions": "You mend code.",
        "tools": [_FUNCTION | {"strict": False}, {"type": "web_search"}],
        "input": [
            _item("developer", "You may edit this folder.", "Ask before you leave it."),
            _item("user", "The folder is a library."),
            _item("user", "Mend the failing test."),
            {"type": "reasoning", "summary": texts("Look first.", kind="summary_text")},
            _item("assistant", "Reading it.", phase="commentary"),
            _CALLED,
            _output("1: pass"),
            _item("developer", "Ten steps are left."),
        ],
        "tool_choice": "auto",
        "reasoning": {"effort": "medium"},
        "store": False,
    },
    "custom-tool": {
        "tools": [_EDIT],
        "input": [
            ASK,
            {"type": "custom_tool_call", "call_id": "call00001", "name": "edit", "input": "+ é"},
            {"type": "custom_tool_call_output", "call_id": "call00001", "output": "Done."},
        ],
    },
    "grammar": {"tools": [_EDIT | {"format": _GRAMMAR}], "input": "Edit it."},
    "additional-tools": {
        "tools": [_FUNCTION | {"description": "Replaced below."}, _SKY],
        "input": [
            {
                "type": "additional_tools",
                "role": "developer",
                "tools": [_EDIT, _FUNCTION, _SKY | {"tools": [_FUNCTION | {"name": "wind"}]}],
            },
            ASK,
        ],
    },
    "tool-search": {"tools": [_SEARCH, _FUNCTION], "input": "Find a tool."},
    "tool-search-result": {
        "tools": [_SEARCH | {"description": "Finds tools."}],
        "input": [
            ASK,
            {"type": "tool_search_call", "call_id": "call00001", "arguments": {"query": "é"}},
            {"type": "tool_search_output", "call_id": "call00001", "tools": [_SKY, _EDIT]},
        ],
    },
    "output-in-parts": {
        "input": [ASK, _CALLED, _output(texts("rain", "wind", kind="input_text"))],
    },
    "two-answers": {"input": [ASK, said("assistant", "Yes."), said("assistant", "No."), ASK]},
    "hidden-tools": {"input": "Hi.", "tools": [_FUNCTION], "tool_choice": "none"},
    "named-choice": {
        "input": "Hi.",
        "tools": [_FUNCTION, _FUNCTION | {"name": "wind"}],
        "tool_choice": {"type": "function", "name": "wind"},
    },
    "no-effort": {"input": "Hi.", "reasoning": {"effort": "none"}},
}

_WITH_LIMITS = {
    **CASES,
    **{f"chat+/{name}": (CHAT, body | {"max_tokens": 1}) for name, body in _CHATS.items()},
    **{f"messages+/{n}": (MESSAGES, body | {"max_tokens": 1}) for n, body in _MESSAGES.items()},
    **{f"responses+/{name}": (RESPONSES, body) for name, body in _RESPONSES.items()},
}
# SGLang 0.5.23 refuses a response of one token.
ALL_CASES = {
    name: (path, body | {"max_output_tokens": 4} if path == RESPONSES else body)
    for name, (path, body) in _WITH_LIMITS.items()
}
