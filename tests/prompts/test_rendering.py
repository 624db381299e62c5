"""What no capture shows: the other engines' dialects, media, odd requests and the sandbox."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvroute_router.base.prompt import MEDIA_TOKENS, PromptError
from kvroute_router.engines import dialect_of
from kvroute_router.prompts import load_encoder
from kvroute_router.prompts.template import ChatTemplate
from support.agent_cases import ALL_CASES
from support.prompt_cases import (
    ASK,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    SYSTEM,
    TOOL,
    TOOLS_TEMPLATE,
    said,
    texts,
    unpack,
)

ENGINES = ["vllm", "sglang", "trtllm"]
EMBEDDINGS = "/v1/embeddings"
STRINGS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
PARTS = (
    "{% for m in messages %}[{% for part in m.content %}{{ part.text }};{% endfor %}]{% endfor %}"
)
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def text_of(encoder, body, engine="vllm", path=CHAT):
    return encoder.decode(unpack(encoder.encode(path, body, engine)[0].tokens))


def reason_of(encoder, body, engine="vllm", path=CHAT):
    with pytest.raises(PromptError) as caught:
        encoder.encode(path, body, engine)
    return caught.value.reason


@pytest.mark.parametrize(
    ("engine", "joined"), [("vllm", "a\nb"), ("sglang", "a b"), ("trtllm", "a\nb")]
)
def test_each_engine_joins_text_parts_its_own_way(with_template, engine, joined):
    body = {"messages": [said("user", texts("a", "b"))]}
    assert text_of(with_template(STRINGS), body, engine) == f"[user:{joined}]"


@pytest.mark.parametrize(
    ("engine", "keys"),
    [
        ("vllm", ["name", "description", "parameters", "strict"]),
        ("sglang", ["strict", "name", "description", "parameters"]),
        ("trtllm", ["name", "description", "parameters", "strict"]),
    ],
)
def test_each_engine_rebuilds_tools_its_own_way(with_template, engine, keys):
    tool = {"function": {"strict": True, "unknown": 1, "name": "f"}, "type": "function"}
    shown = text_of(
        with_template("{{ tools | tojson }}"), {"messages": [ASK], "tools": [tool]}, engine
    )
    assert list(json.loads(shown)[0]["function"]) == keys


@pytest.mark.parametrize(
    ("engine", "choice", "shown"),
    [
        ("vllm", "none", "weather other "),
        ("trtllm", "none", "weather other "),
        ("sglang", "none", ""),
        ("sglang", {"type": "function", "function": {"name": "other"}}, "other "),
    ],
)
def test_only_sglang_lets_tool_choice_hide_tools(with_template, engine, choice, shown):
    encoder = with_template("{% for t in tools or [] %}{{ t.function.name }} {% endfor %}")
    tools = [TOOL, {"type": "function", "function": {"name": "other"}}]
    body = {"messages": [ASK], "tools": tools, "tool_choice": choice}
    assert text_of(encoder, body, engine) == shown


def test_sglang_retries_with_bare_functions(with_template):
    encoder = with_template("{{ tools[0].name + '!' }}")
    assert text_of(encoder, {"messages": [ASK], "tools": [TOOL]}, "sglang") == "weather!"


def test_sglang_turns_a_last_assistant_message_into_the_users(with_template):
    body = {"messages": [said("assistant", "Hi")]}
    assert text_of(with_template(STRINGS), body, "sglang") == "[user:Hi]"


def test_sglang_tokenizes_a_continued_message_apart(with_template):
    encoder = with_template(STRINGS + "{% if add_generation_prompt %} wat{% endif %}")
    body = {
        "messages": [said("user", "a"), said("assistant", "er")],
        "continue_final_message": True,
    }
    tokens = encoder.encode(CHAT, body, "sglang")[0].tokens
    assert tokens == encoder.encode_text("[user:a] wat") + encoder.encode_text("er")
    assert tokens != encoder.encode_text("[user:a] water")


def test_sglang_derives_both_thinking_switches_from_the_effort(with_template):
    encoder = with_template("{{ reasoning_effort }} {{ thinking }} {{ enable_thinking }}")
    body = {"messages": [ASK], "reasoning_effort": "none", "chat_template_kwargs": {"thinking": 1}}
    assert text_of(encoder, body, "sglang") == "none 1 False"


@pytest.mark.parametrize(
    ("template", "vllm", "sglang"),
    [
        (STRINGS, False, False),
        (PARTS, True, True),
        (STRINGS + "{# revision 2 #}", False, True),
        (
            "{% set a = messages[1:] %}{% for t in a %}{% for p in t['content'] | list %}"
            "{% endfor %}{% endfor %}",
            True,
            False,
        ),
        (
            "{% macro f(c) %}{% for p in c %}{% endfor %}{% endmacro %}"
            "{% for t in messages %}{{ f(t.content) }}{% endfor %}",
            True,
            False,
        ),
        ("{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}", False, False),
        ("{% set n = namespace() %}{% set n.all = messages %}" + PARTS, False, True),
    ],
)
def test_engines_guess_differently_whether_a_template_takes_parts(template, vllm, sglang):
    compiled = ChatTemplate(template, {})
    assert (compiled.vllm_passes_parts, compiled.sglang_passes_parts) == (vllm, sglang)


@pytest.mark.parametrize(
    ("template", "engine", "prefix"),
    [
        (STRINGS, "vllm", "[system:Be brief.][user:"),
        (STRINGS, "trtllm", "[system:Be brief.][user:"),
        (PARTS, "vllm", "[Be brief.;][Look;"),
        (PARTS, "sglang", "[Be brief.;][Look;"),
    ],
)
def test_the_match_ends_where_the_first_image_goes(with_template, template, engine, prefix):
    encoder = with_template(template)
    asking = said("user", [*texts("Look"), IMAGE, *texts("here"), IMAGE])
    body = {"messages": [said("system", texts("Be brief.")), asking]}
    (prompt,) = encoder.encode(CHAT, body, engine)
    assert encoder.decode(unpack(prompt.tokens)) == prefix
    assert prompt.length > 2 * MEDIA_TOKENS
    assert not prompt.exact


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [said("user", [{"type": "input_audio", "input_audio": {}}])]}),
        (RESPONSES, {"input": [said("user", [{"type": "input_image", "image_url": "data:,"}])]}),
        (MESSAGES, {"messages": [said("user", [{"type": "image", "source": {"data": ""}}])]}),
    ],
)
def test_media_end_the_match_on_every_route(with_template, path, body):
    assert text_of(with_template(STRINGS), body, path=path) == "[user:"


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        ("vllm", {"kv_transfer_params": {"prompt_token_ids": [7, 8]}}),
        ("sglang", {"input_ids": [7, 8]}),
        ("trtllm", {"prompt_token_ids": [7, 8]}),
    ],
)
def test_ids_in_a_chat_replace_its_messages_for_that_engine_only(encoder, engine, fields):
    body = {"messages": [ASK], **fields}
    replaced = [e for e in ENGINES if unpack(encoder.encode(CHAT, body, e)[0].tokens) == [7, 8]]
    assert replaced == [engine]


def test_a_batch_gives_one_prompt_each(encoder):
    prompts = encoder.encode(COMPLETIONS, {"prompt": [[1, 2], [3]]}, "vllm")
    assert [unpack(prompt.tokens) for prompt in prompts] == [[1, 2], [3]]


@pytest.mark.parametrize("given", [[" the cache", " a"], [[5, 6], [7]]])
def test_embeddings_have_lengths_and_nothing_to_match(encoder, given):
    assert encoder.encode(EMBEDDINGS, {"input": given}, "vllm") == [(b"", 2, True), (b"", 1, True)]


def test_a_response_that_continues_another_has_nothing_to_match(encoder):
    (prompt,) = encoder.encode(RESPONSES, {"input": "Hi", "previous_response_id": "r"}, "vllm")
    assert (prompt.tokens, prompt.exact) == (b"", False)


def test_late_system_messages_move_to_the_front_if_the_template_insists(with_template):
    strict = "{% if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('') }}"
    body = {"system": "A", "messages": [said("user", "q"), said("system", "B")]}
    assert text_of(with_template(strict + "{% endif %}" + STRINGS), body, path=MESSAGES) == (
        "[system:AB][user:q]"
    )


@pytest.mark.parametrize("needs", ["{{ '' + eos_token }}", "{{ strftime_now('') }}"])
@pytest.mark.parametrize(
    ("engine", "version", "shown"),
    [
        ("vllm", "", "[system:AB][user:q][assistant:a][user:r]"),
        ("sglang", "0.5.23", "[system:A\nB][user:q][assistant:a][user:r]"),
        ("sglang", "1.0.1", "[system:A][user:q][assistant:a][user:<system>B</system>][user:r]"),
        ("trtllm", "", "[system:A][user:q][assistant:a][system:B][user:r]"),
    ],
)
def test_engines_try_a_late_system_message_without_tokens_or_helpers(
    model_folder, needs, engine, version, shown
):
    files = {"chat_template.jinja": needs + STRINGS, "tokenizer_config.json": {"eos_token": ""}}
    turns = [said("user", "q"), said("assistant", "a"), said("system", "B"), said("user", "r")]
    encoder, body = load_encoder(model_folder(files)), {"system": "A", "messages": turns}
    assert text_of(encoder, body, dialect_of(engine, version), MESSAGES) == shown


def test_trtllm_converts_messages_its_own_way(with_template):
    result = {"type": "tool_result", "tool_use_id": "1", "content": "no", "is_error": True}
    body = {
        "system": texts("x-anthropic-billing-header: a=1;", "A", "B"),
        "messages": [said("user", [*texts("q"), result])],
    }
    assert text_of(with_template(STRINGS), body, "trtllm", MESSAGES) == (
        "[system:A\n\nB][user:q][tool:Tool execution failed: no]"
    )


@pytest.mark.parametrize(
    "fields", [{"chat_template": "{{ 1 }}"}, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}]
)
def test_a_requests_own_template_is_never_run(encoder, fields):
    assert reason_of(encoder, {"messages": [ASK], **fields}) == "unsupported"


def test_template_syntax_in_a_message_stays_text(with_template):
    body = {"messages": [said("user", "{{ 7 * 7 }}")]}
    assert text_of(with_template(STRINGS), body) == "[user:{{ 7 * 7 }}]"


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.append(1) }}",
        "{{ messages[0].clear() }}",
        "{{ messages[0].__class__.__name__ }}",
        "{{ ''.__class__.__name__ }}",
        "{{ '{0.__class__.__name__}'.format('') }}",
        "{% for m in messages %}{{ loop._iterable.count(1) }}{% endfor %}",
        "{{ raise_exception.__globals__.keys() }}",
        "{% include 'other' %}",
    ],
)
def test_templates_can_neither_change_the_request_nor_reach_python(with_template, template):
    assert reason_of(with_template(template), {"messages": [ASK]}) == "template"


def test_an_error_never_quotes_the_request(with_template):
    encoder = with_template("{{ raise_exception(messages[0].content) }}")
    with pytest.raises(PromptError) as caught:
        encoder.encode(CHAT, {"messages": [SYSTEM]}, "vllm")
    assert caught.value.reason == "invalid_request"
    assert SYSTEM["content"] not in str(caught.value)


@pytest.mark.parametrize(
    ("engine", "path", "is_left"),
    [
        ("vllm", CHAT, True),
        ("trtllm", CHAT, True),
        ("sglang", CHAT, False),
        ("sglang", RESPONSES, True),
    ],
)
def test_gpt_oss_is_left_to_the_engine_whatever_the_template(model_folder, engine, path, is_left):
    encoder = load_encoder(model_folder({"config.json": {"model_type": "gpt_oss"}}), TOOLS_TEMPLATE)
    body = {"messages": [ASK], "input": "a"}
    if is_left:
        assert reason_of(encoder, body, engine, path) == "unsupported"
    else:
        assert ASK["content"] in text_of(encoder, body, engine, path)
    assert text_of(encoder, {"prompt": "a"}, engine, COMPLETIONS) == "a"


def test_another_model_that_vllm_renders_in_code_may_be_given_a_template(model_folder):
    folder = model_folder(
        {"chat_template.jinja": STRINGS, "config.json": {"model_type": "inkling"}}
    )
    assert reason_of(load_encoder(folder), {"messages": [ASK]}) == "unsupported"
    assert ASK["content"] in text_of(load_encoder(folder, TOOLS_TEMPLATE), {"messages": [ASK]})


@pytest.mark.parametrize(
    "prompt", [None, [], [-1], [2**32], [1, "a"], ["a", 1], [1.5], {}, "\ud800"]
)
def test_an_unusable_prompt_is_an_invalid_request(encoder, prompt):
    assert reason_of(encoder, {"prompt": prompt}, path=COMPLETIONS) == "invalid_request"


def places(value):
    """Every container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@settings(max_examples=600)
@given(
    st.sampled_from(list(ALL_CASES.values())),
    st.sampled_from(ENGINES),
    st.sampled_from([None, True, -1, 0.5, 2**70, "", "x", [], [None], [[]], {}, {"type": "text"}]),
    st.data(),
)
def test_any_damage_gives_prompts_or_a_prompt_error(encoder, case, engine, junk, data):
    path, body = case[0], json.loads(json.dumps(case[1]))
    container, key = data.draw(st.sampled_from(list(places(body))))
    container[key] = junk
    before = copy.deepcopy(body)
    try:
        (prompt,) = encoder.encode(path, body, engine)
    except PromptError:
        pass
    else:
        assert type(prompt.length) is int
        assert len(prompt.tokens) <= 4 * prompt.length
    assert body == before
