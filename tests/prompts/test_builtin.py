import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_router.prompts.builtin import WORDS
from support.prompt_cases import ASK, CALL, CHAT, TOOL, said, unpack


@given(st.text())
def test_any_text_comes_back_from_its_tokens(encoder, text):
    assert encoder.decode(unpack(encoder.encode_text(text))) == text


def test_each_listed_word_is_one_token_of_its_own(encoder):
    ids = unpack(encoder.encode_text("".join(f" {word}" for word in WORDS)))
    assert len(set(ids)) == len(ids) == len(WORDS) > 5000
    assert max(ids) < encoder.vocab_size
    assert unpack(encoder.encode_text(encoder.decode(ids[::-1]))) == ids[::-1]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_tools_calls_and_arguments_each_change_the_prompt(encoder, engine):
    turns = [ASK, said("assistant", "Wait."), ASK]
    bodies = [
        {"messages": turns},
        {"messages": turns, "tools": [TOOL]},
        {"messages": turns, "chat_template_kwargs": {"any_name": 1}},
        {"messages": turns, "chat_template_kwargs": {"any_name": 2}},
        {"messages": [ASK, said("assistant", "Wait.", tool_calls=[CALL]), ASK]},
        {"messages": [ASK, said("assistant", "Wait.", reasoning_content="Hm."), ASK]},
    ]
    assert len({encoder.encode(CHAT, body, engine)[0].tokens for body in bodies}) == len(bodies)
