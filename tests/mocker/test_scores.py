import aiohttp
import pytest

from support.mockers import ENGINES, user

PAIRS = {"query": "fruit", "documents": ["pear", "oak", "fig"]}


@pytest.fixture
async def post():
    async with aiohttp.ClientSession(raise_for_status=True) as http:

        async def send(mocker, path, body):
            return await (await http.post(mocker.url + path, json=body)).json()

        yield send


@pytest.mark.parametrize("engine", ENGINES)
async def test_counted_tokens_are_those_that_a_message_then_uses(start, post, engine):
    mocker, body = await start(engine=engine), {"messages": user("one two three")}
    counted = await post(mocker, "/v1/messages/count_tokens", body)
    usage = (await post(mocker, "/v1/messages", {**body, "max_tokens": 1}))["usage"]
    assert counted["input_tokens"] == sum(usage.values()) - usage["output_tokens"] > 3


async def test_a_ranking_is_the_scores_in_order_in_each_engines_shape(start, post):
    vllm, sglang = await start(), await start(engine="sglang")
    scored = await post(vllm, "/score", {"text_1": "fruit", "text_2": PAIRS["documents"]})
    best = sorted(((entry["score"], entry["index"]) for entry in scored["data"]), reverse=True)
    ranked = await post(vllm, "/v1/rerank", {**PAIRS, "top_n": 2})
    assert [(r["relevance_score"], r["index"]) for r in ranked["results"]] == best[:2]
    assert [(r["score"], r["index"]) for r in await post(sglang, "/v1/rerank", PAIRS)] == best
    with pytest.raises(aiohttp.ClientResponseError, match="400"):
        await post(vllm, "/rerank", {"query": "fruit"})


async def test_tokens_turn_back_into_their_text(start, post):
    mocker, asked = await start(), {"prompt": "héllo there", "add_special_tokens": False}
    tokens = await post(mocker, "/tokenize", asked)
    assert await post(mocker, "/detokenize", tokens) == {"prompt": "héllo there"}
