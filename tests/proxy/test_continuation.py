import json

import pytest

from kvroute_router.prompts import load_encoder
from kvroute_router.requests import sse
from support.prompt_cases import unpack
from support.proxied import CHAT, STREAM
from support.scripted import DONE, chat_event, event

ROLE = chat_event("", role="assistant")


def breaking(*events):
    async def script(call):
        call.begin(*events)
        call.die()

    return script


def ending(*events):
    async def script(call):
        call.begin()
        call.end(*events, DONE)

    return script


def text_event(text, finish=None):
    return event({"id": "c", "choices": [{"index": 0, "text": text, "finish_reason": finish}]})


def usage_event(id, prompt, output, cached):
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    details = {"prompt_tokens_details": {"cached_tokens": cached}}
    return event({"id": id, "choices": [], "usage": {**usage, **details}})


def parsed(stream):
    return [json.loads(data) for data in sse.payloads(stream.replace(DONE, b""))]


@pytest.mark.parametrize(
    "last_words", [b"data: {", event({"error": {"message": "died", "code": 500}}) + DONE]
)
async def test_a_chat_goes_on_over_several_workers_as_one_stream(proxy, last_words):
    await proxy.start(
        breaking(ROLE, chat_event(" the"), chat_event(" and") + last_words),
        breaking(chat_event("", role="assistant", id="2"), chat_event(" for", id="2")),
        ending(chat_event(" with", "stop", id="3", role="assistant"), usage_event("3", 23, 1, 22)),
        continue_streams=True,
    )
    response = await proxy.post({**STREAM, "max_tokens": 10, "min_tokens": 1})
    words = [
        chat_event(" the"),
        chat_event(" and"),
        chat_event(" for"),
        chat_event(" with", "stop"),
    ]
    expected = parsed(b"".join([ROLE, *words, usage_event("chat-1", 20, 4, 20)]))
    expected[-1]["created"] = 1
    assert parsed(response.data) == expected
    assert response.data.count(DONE) == 1
    assert proxy.engines[2].calls[0].json == {
        **STREAM,
        "messages": [*STREAM["messages"], {"role": "assistant", "content": " the and for"}],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 7,
        "min_tokens": 0,
    }
    assert await proxy.outcomes() == {"ok": 1}
    assert proxy.metric("ttft_seconds_count") == 1


async def test_a_message_that_the_client_began_is_extended(proxy):
    await proxy.start(breaking(chat_event(" and")), ending(), continue_streams=True)
    begun = [*STREAM["messages"], {"role": "assistant", "content": "the"}]
    await proxy.post({**STREAM, "messages": begun, "continue_final_message": True})
    assert proxy.engines[1].calls[0].json["messages"][1:] == [{**begun[1], "content": "the and"}]


@pytest.mark.parametrize("prompt", ["for", [5, 6]])
async def test_a_completion_goes_on_with_the_tokens_that_are_left(proxy, prompt):
    first, rest = text_event(" the and"), text_event(" with", "stop")
    await proxy.start(breaking(first), ending(rest), continue_streams=True)
    body = {"prompt": prompt, "stream": True, "stream_options": STREAM["stream_options"]}
    response = await proxy.post(body, "/v1/completions")
    assert response.data == first + rest + DONE
    ids = unpack(load_encoder("builtin").encode_text(" the and"))
    longer = prompt + (" the and" if isinstance(prompt, str) else ids)
    assert proxy.engines[1].calls[0].json == {**body, "prompt": longer, "max_tokens": 14}


async def test_no_start_token_lands_inside_a_continued_sglang_prompt(proxy, monkeypatch):
    await proxy.start(continue_streams=True)
    encoder = proxy.prompts.encoder
    monkeypatch.setattr(encoder._tokenizer, "opening", encoder.encode_text("<|pad|>"))
    await proxy.add(breaking(text_event(" the")), engine="sglang")
    second = await proxy.add(ending(), engine="sglang")
    await proxy.post({"prompt": [5, 6], "stream": True}, "/v1/completions")
    assert second.calls[0].json["prompt"] == [5, 6, *unpack(encoder.encode_text(" the"))]


async def test_a_long_stream_loses_no_text(proxy):
    pieces = [f' "{number}"\n' for number in range(2000)]
    await proxy.start(breaking(*map(chat_event, pieces)), ending(), continue_streams=True)
    await proxy.post(STREAM)
    assert proxy.engines[1].calls[0].json["messages"][-1]["content"] == "".join(pieces)


@pytest.mark.parametrize(("finish", "reason"), [("stop", "stop"), (None, "length")])
async def test_a_stream_with_nothing_left_to_say_is_just_ended(proxy, finish, reason):
    await proxy.start(breaking(chat_event(" the", finish)), ending(), continue_streams=True)
    response = await proxy.post({**STREAM, "max_tokens": 1})
    assert response.data.endswith(DONE)
    assert parsed(response.data)[-1]["choices"][0]["finish_reason"] == reason
    assert proxy.engines[1].calls == []
    assert await proxy.outcomes() == {"ok": 1}


@pytest.mark.parametrize(
    ("path", "fields", "sent"),
    [
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, chat_event("a")),
        (CHAT, {"response_format": {"type": "json_object"}}, chat_event("a")),
        (CHAT, {"structured_outputs": {"regex": "a+"}}, chat_event("a")),
        (CHAT, {"n": 2}, chat_event("a")),
        (CHAT, {}, chat_event(reasoning="hmm")),
        ("/v1/completions", {"prompt": ["a", "b"]}, text_event("a")),
        ("/v1/completions", {"prompt": "a", "echo": True}, text_event("a")),
        ("/v1/messages", {}, event({"type": "content_block_delta"})),
    ],
)
async def test_anything_but_plain_text_gets_the_error(proxy, path, fields, sent):
    await proxy.start(breaking(sent), ending(), continue_streams=True)
    response = await proxy.post({**STREAM, **fields}, path)
    assert parsed(response.data)[-1]["error"]["code"] == "engine_failed"
    assert proxy.engines[1].calls == []


async def test_a_refusal_to_continue_ends_the_stream_with_its_cause(proxy):
    async def refuses(call):
        call.reply({"error": {"message": "too long"}}, 400)

    await proxy.start(breaking(chat_event("a")), refuses, continue_streams=True)
    assert parsed((await proxy.post(STREAM)).data)[-1]["error"]["message"] == "too long"
