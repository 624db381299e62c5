"""Where vLLM 0.35's source converts agents' requests differently from 0.32, whose ids we have."""

import pytest

from kvroute_router.engines import dialect_of
from support.prompt_cases import ASK, MESSAGES, RESPONSES, said

TEXT, REFERENCE = {"type": "text", "text": "Found."}, {"type": "tool_reference", "name": "fetch"}


@pytest.mark.parametrize(
    ("version", "contents"), [("0.32.0", ["Found.", [REFERENCE]]), ("0.35.0", [[REFERENCE, TEXT]])]
)
def test_a_tool_results_references_are_a_second_message_or_come_first(version, contents):
    found = [TEXT, {"type": "tool_reference", "tool_name": "fetch"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    chat = dialect_of("vllm", version).as_chat(
        MESSAGES, {"messages": [said("user", [result])]}, None
    )
    assert [(m["role"], m["content"]) for m in chat["messages"]] == [("tool", c) for c in contents]


@pytest.mark.parametrize(
    ("version", "shown"), [("0.32.0", []), ("0.35.0", ["tool_search", "fetch"])]
)
def test_tool_search_and_added_tools_are_shown_as_functions(version, shown):
    tools = [{"type": "function", "name": "fetch", "parameters": {}}]
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    body = {"input": [added, ASK], "tools": [{"type": "tool_search", "execution": "client"}]}
    chat = dialect_of("vllm", version).as_chat(RESPONSES, body, None)
    assert [tool["function"]["name"] for tool in chat["tools"] or ()] == shown
