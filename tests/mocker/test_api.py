"""What a client sees, mostly through the official one."""

import asyncio
import json

import openai
import pytest

from kvroute_common.hashing import pack_tokens
from support.mockers import (
    CHAT,
    COMPLETIONS,
    ENGINES,
    builtin_encoder,
    streamed_text,
    user,
    words,
)
from support.waiting import until

# The client marks its completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"days": {"type": "integer"}, "unit": {"enum": ["C", "F"]}},
        "required": ["days", "unit"],
    },
}
ARGUMENTS = {"days": 1, "unit": "C"}


def client_for(mocker, key="none"):
    return openai.AsyncOpenAI(base_url=f"{mocker.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
async def client(start):
    async with client_for(await start()) as opened:
        yield opened


@pytest.mark.parametrize("engine", ENGINES)
async def test_chat_streams_what_it_would_answer_whole(start, engine):
    async with client_for(await start(engine=engine)) as client:
        [model] = (await client.models.list()).data
        ask = {"model": model.id, "messages": user(words(40))}
        whole = await client.chat.completions.create(**ask)
        stream = await client.chat.completions.create(
            **ask, stream=True, stream_options={"include_usage": True}
        )
        *chunks, last = [chunk async for chunk in stream]
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text == whole.choices[0].message.content != ""
    assert last.usage.completion_tokens == len(chunks) - 1
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert (
        last.usage.prompt_tokens_details.cached_tokens == (last.usage.prompt_tokens - 1) // 16 * 16
    )


async def test_tokens_arrive_while_the_request_runs(start):
    mocker = await start(speedup=1)
    async with mocker.open(COMPLETIONS, prompt="hi", max_tokens=100_000, stream=True) as response:
        lines = [await response.content.readline() for _ in range(10)]
        assert sum(line.startswith(b"data: ") for line in lines) == 5
        assert mocker.stats().finished_requests == 0


async def test_a_batch_has_n_different_choices_for_each_prompt(client):
    prompts = [words(5), words(7)]
    reply = await client.completions.create(model="mock", prompt=prompts, n=2)
    alone = await client.completions.create(model="mock", prompt=prompts[1])
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert reply.choices[2].text == alone.choices[0].text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (12, 4 * 16)


async def test_a_stop_string_ends_the_text_before_it(client):
    ask = {"model": "mock", "prompt": words(5), "max_tokens": 30}
    text = (await client.completions.create(**ask)).choices[0].text
    stop = text[20:33]
    [choice] = (await client.completions.create(**ask, stop=["#", stop])).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (text[:20], "stop", stop)


async def test_output_tokenizes_back_to_its_ids(start):
    reply = await (await start()).post(
        COMPLETIONS, prompt="Say:\n", max_tokens=3000, return_token_ids=True
    )
    [choice] = reply["choices"]
    expected = pack_tokens(choice["prompt_token_ids"] + choice["token_ids"])
    assert builtin_encoder().encode_text("Say:\n" + choice["text"]) == expected
    assert len(set(choice["token_ids"])) > 300


async def test_the_next_turn_hits_the_answer_too(client):
    messages = user(words(20))
    first = await client.chat.completions.create(model="mock", messages=messages, max_tokens=70)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *user("go on")]
    second = await client.chat.completions.create(model="mock", messages=messages, max_tokens=1)
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert cached == (first.usage.total_tokens - 1) // 16 * 16


async def test_another_mocker_continues_a_completion_exactly(start):
    one, other = await start(), await start(block_size=64)
    events = await one.post(COMPLETIONS, prompt=words(9), max_tokens=20, stream=True)
    head = streamed_text(events[:7])
    rest = await other.post(COMPLETIONS, prompt=words(9) + head, max_tokens=13)
    assert head + rest["choices"][0]["text"] == streamed_text(events)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_another_mocker_continues_a_chat_exactly_from_any_token(start, engine):
    one, other = await start(engine=engine), await start(engine=engine)
    events = await one.post(CHAT, messages=user("tell me a story"), stream=True)
    for cut in (2, len(events) // 2, len(events) - 2):
        head = streamed_text(events[:cut])
        rest = await other.post(
            CHAT,
            messages=[*user("tell me a story"), {"role": "assistant", "content": head}],
            continue_final_message=True,
            add_generation_prompt=False,
        )
        assert head + rest["choices"][0]["message"]["content"] == streamed_text(events)


@pytest.mark.parametrize(
    ("tool_choice", "reason"),
    [("required", "tool_calls"), ({"type": "function", "function": {"name": "weather"}}, "stop")],
)
async def test_a_demanded_tool_is_called(client, tool_choice, reason):
    tools = [{"type": "function", "function": WEATHER}]
    ask = {"model": "mock", "messages": user("rain?"), "tools": tools, "tool_choice": tool_choice}
    whole = await client.chat.completions.create(**ask)
    async with client.chat.completions.stream(**ask) as stream:
        streamed = await stream.get_final_completion()
    for [choice] in (whole.choices, streamed.choices):
        [call] = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
        assert choice.finish_reason == reason


async def test_embeddings_are_unit_vectors_that_depend_on_the_input(client):
    reply = await client.embeddings.create(model="mock", input=["one", "two", "one"])
    floats = await client.embeddings.create(model="mock", input="one", encoding_format="float")
    one, two, again = (entry.embedding for entry in reply.data)
    assert one == again == floats.data[0].embedding != two
    assert sum(value**2 for value in one) == pytest.approx(1)


async def test_a_stored_response_continues_only_on_its_own_engine(start, client):
    async with client.responses.stream(model="mock", input=words(60)) as stream:
        deltas = [e.delta async for e in stream if e.type == "response.output_text.delta"]
        first = await stream.get_final_response()
    assert "".join(deltas) == first.output_text != ""
    assert (await client.responses.retrieve(first.id)).output_text == first.output_text
    ask = {"model": "mock", "input": "go on", "previous_response_id": first.id}
    second = await client.responses.create(**ask, store=False)
    cached = second.usage.input_tokens_details.cached_tokens
    assert cached == (first.usage.total_tokens - 1) // 16 * 16
    with pytest.raises(openai.NotFoundError):
        await client.responses.retrieve(second.id)
    async with client_for(await start()) as stranger:
        with pytest.raises(openai.NotFoundError):
            await stranger.responses.create(**ask)


async def test_responses_call_a_demanded_tool(client):
    tools = [{"type": "function", **WEATHER}]
    async with client.responses.stream(
        model="mock", input="rain?", tools=tools, tool_choice="required"
    ) as stream:
        [call] = (await stream.get_final_response()).output
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)


async def test_messages_answer_as_chat_does_in_anthropics_shape(start):
    mocker = await start()
    ask = {"model": "mock", "messages": user(words(40)), "max_tokens": 5}
    chat = await mocker.post(CHAT, **ask)
    whole = await mocker.post("/v1/messages", **ask)
    events = await mocker.post("/v1/messages", stream=True, **ask)
    text = chat["choices"][0]["message"]["content"]
    assert whole["content"] == [{"type": "text", "text": text}]
    assert sum(whole["usage"].values()) == chat["usage"]["total_tokens"]
    assert whole["usage"]["cache_read_input_tokens"] == 32
    assert "".join(event["delta"]["text"] for event in events[2:-3]) == text
    assert events[-2]["delta"]["stop_reason"] == whole["stop_reason"] == "max_tokens"
    assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
    refused = await mocker.post("/v1/messages", status=400, model="mock", messages=user("hi"))
    assert refused["type"] == "error"


async def test_an_agents_huge_limit_on_messages_is_only_a_ceiling(start):
    mocker = await start()
    whole = await mocker.post("/v1/messages", model="mock", messages=user("hi"), max_tokens=32_000)
    assert whole["stop_reason"] == "end_turn"
    assert whole["usage"]["output_tokens"] < 1000


async def test_messages_call_a_demanded_tool(start):
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    reply = await (await start()).post(
        "/v1/messages",
        messages=user("rain?"),
        max_tokens=99,
        tools=tools,
        tool_choice={"type": "any"},
    )
    assert (reply["content"][0]["input"], reply["stop_reason"]) == (ARGUMENTS, "tool_use")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_aborts_the_request(start, stream):
    mocker = await start(speedup=1)
    asking = asyncio.create_task(
        mocker.post(COMPLETIONS, prompt=words(50), max_tokens=50_000, n=2, stream=stream)
    )
    await until(lambda: mocker.stats().used_blocks, "the request to start")
    asking.cancel()
    await mocker.until_empty()
    assert mocker.stats().finished_requests == 0


async def test_preempted_requests_give_the_same_text(start):
    roomy, tight = await start(), await start(cache_tokens=256)
    ask = {"prompt": [words(20, start=number) for number in range(6)], "max_tokens": 150}
    expected, reply = await roomy.post(COMPLETIONS, **ask), await tight.post(COMPLETIONS, **ask)
    assert reply["choices"] == expected["choices"]
    assert tight.stats().preemptions > 0


async def test_samples_give_the_engines_own_hits_and_ttft(start):
    mocker = await start(speedup=10)
    for _ in range(2):
        await mocker.cached_tokens(words(2000))
    cold, warm = mocker.take_samples()
    assert (cold[:2], warm[:2]) == ((2000, 0), (2000, 1984))
    assert cold.ttft_seconds == pytest.approx((6 + 44 + 1.9) / 10_000, rel=1e-3)
    assert mocker.take_samples() == []


@pytest.mark.parametrize("engine", ENGINES)
async def test_an_api_key_guards_inference_and_not_health(start, engine):
    mocker = await start(engine=engine, api_key="sesame")
    await mocker.get("/health")
    for headers in (None, {"Authorization": "Bearer sésame"}, {"Authorization": "sesame"}):
        await mocker.post(COMPLETIONS, headers, status=401, prompt="hi")
    await mocker.post(COMPLETIONS, {"Authorization": "Bearer sesame"}, prompt="hi")


@pytest.mark.parametrize("engine", ENGINES)
async def test_bad_bodies_get_400_and_leave_nothing(start, engine):
    mocker = await start(engine=engine, max_model_len=1000)
    chat = {"messages": user("hi")}
    for path, body in [
        (COMPLETIONS, {"prompt": ""}),
        (COMPLETIONS, {"prompt": []}),
        (COMPLETIONS, {"prompt": [-1]}),
        (COMPLETIONS, {"prompt": [2**40]}),
        (COMPLETIONS, {"prompt": {"a": 1}}),
        (COMPLETIONS, {"prompt": "hi", "max_tokens": 0}),
        (COMPLETIONS, {"prompt": "hi", "max_tokens": 10**30}),
        (COMPLETIONS, {"prompt": words(990), "max_tokens": 11}),
        (COMPLETIONS, {"prompt": ["hi"] * 100, "n": 100}),
        (COMPLETIONS, {"prompt": "hi", "stop": [""]}),
        (CHAT, {"messages": "hi"}),
        (CHAT, {"messages": [7]}),
        (CHAT, chat | {"n": 10**9}),
        (CHAT, chat | {"tool_choice": "required"}),
        (CHAT, chat | {"tool_choice": "required", "tools": [{"function": 3}]}),
        ("/v1/responses", {"input": 3}),
        ("/v1/embeddings", {"input": []}),
    ]:
        await mocker.post(path, status=400, **body)
    for raw in (b"[]", b"\xff", b"[" * 100_000, b""):
        async with mocker.session.post(mocker.url + CHAT, data=raw) as response:
            assert response.status == 400
    assert mocker.stats().requests_in_flight == 0
