"""Run with `make e2e-vllm`. The figures that the docs quote are printed."""

import json

import pytest

from harness.engine_checks import EngineChecks, cached_tokens, chat, client, sentence
from harness.real_pool import ADAPTER, MODEL, VLLM_ARGS, VLLM_ENV, real_engines, tiny_models
from kvroute_operator.spec import Spec, Worker
from kvroute_router.engines import dialect_of
from kvroute_router.prompts import PromptError, load_encoder
from support import transformers_reference as reference
from support.prompt_cases import CASES, CHAT, SMOL, TOOL, TOOLS_TEMPLATE, said, unpack

pytestmark = pytest.mark.timeout(3600)

BLOCK_TOKENS = 32


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    models = tiny_models("vllm")
    args = [*VLLM_ARGS.split(), "--max-model-len", "4096", "--trust-request-chat-template"]
    args += ["--enable-lora", "--lora-modules", f"{ADAPTER}={models}/adapter"]
    spec = Spec(
        model=f"{models}/text",
        served_model_name=MODEL,
        chat_template=TOOLS_TEMPLATE.read_text(),
        worker=Worker(gpus=0, args=tuple(args)),
    )
    with real_engines(tmp_path_factory.mktemp("vllm"), spec, VLLM_ENV) as pool:
        pool.add_sidecars_and_router()
        yield pool


class TestVllm(EngineChecks):
    block_tokens = BLOCK_TOKENS


def test_a_streamed_tool_call_arrives_as_the_engine_sent_it(pool):
    # Random weights call a tool only when a strict schema leaves it little choice.
    city = {"city": {"type": "string", "enum": ["Zürich", "Oslo"]}}
    schema = {"type": "object", "properties": city, "required": ["city"]}
    schema["additionalProperties"] = False
    function = TOOL["function"] | {"parameters": schema, "strict": True}
    # The schema still allows white space without end.
    encoder = load_encoder(SMOL)
    no_spaces = {str(i): -100 for i in range(encoder.vocab_size) if encoder.decode([i]).isspace()}

    def call(url):
        raw = client(url).chat.completions.with_raw_response.create(
            model="smol",
            messages=[said("user", "Is it raining in Zürich?")],
            tools=[TOOL | {"function": function}],
            tool_choice={"type": "function", "function": {"name": "weather"}},
            max_tokens=60,
            logit_bias=no_spaces,
            temperature=0,
            stream=True,
        )
        deltas = [choice.delta for chunk in raw.parse() for choice in chunk.choices]
        pieces = [call.function for delta in deltas for call in delta.tool_calls or ()]
        assert len(pieces) > 1
        name, arguments = (
            "".join(getattr(piece, field) or "" for piece in pieces)
            for field in ("name", "arguments")
        )
        return raw.headers.get("x-kvroute-worker"), name, arguments

    worker, name, arguments = call(pool.url)
    print(f"\nstreamed {name}({arguments})")
    assert name == "weather"
    assert json.loads(arguments)["city"] in city["city"]["enum"]
    assert call(pool.engine_url(worker)) == (None, name, arguments)


def test_responses_and_messages_find_a_chats_cache(pool):
    system, question = sentence("routes", 100), "Well?"
    home, _, usage = chat(pool.url, [said("system", system), said("user", question)])
    before = pool.self_checks()
    bodies = {
        "responses": {"instructions": system, "input": question, "max_output_tokens": 1},
        "messages": {"system": system, "messages": [said("user", question)], "max_tokens": 1},
    }
    for route, body in bodies.items():
        reply, worker = pool.post(f"{pool.url}/v1/{route}", {"model": "smol", **body})
        cached = cached_tokens(reply["usage"])
        assert (worker, cached) == (
            home,
            (usage["prompt_tokens"] - 1) // BLOCK_TOKENS * BLOCK_TOKENS,
        )
    after = pool.self_checks()
    assert all(after[key] == before[key] for key in after if key[1] == "disagree")


@pytest.mark.parametrize("family", reference.FAMILIES)
def test_model_families_templates_give_vllms_ids(pool, family):
    url, rendered = f"{pool.engine_url('a')}{CHAT}/render", 0
    for template in map(reference.template_path, reference.FAMILIES[family]):
        encoder = load_encoder(SMOL, template)
        for name, (path, body) in CASES.items():
            if path != CHAT:
                continue
            reply, _ = pool.post(url, body | {"chat_template": template.read_text()})
            try:
                ours = unpack(encoder.encode(path, body, dialect_of("vllm", "0.32.0"))[0].tokens)
            except PromptError:
                ours = None
            assert ours == reply.get("token_ids"), f"{template.name}: {name}"
            rendered += ours is not None
    print(f"\n{family}: {rendered} prompts equal")
    assert rendered >= 20


def test_an_engine_restart_heals(pool):
    def cached_on(name, messages):
        route = pool.admin("/route", {"model": "smol", "messages": messages})
        return {c["worker"]: c["cached_tokens"] for c in route["candidates"]}[name]

    messages = [said("user", sentence("restart", 100))]
    home, _, _ = chat(pool.url, messages)
    pool.wait_for(lambda: cached_on(home, messages), "the prompt's blocks")

    pool.kill_engine(home)
    assert chat(pool.url, [said("user", sentence("meanwhile", 40))])[0] != home
    pool.wait_for(lambda: pool.worker(home)["state"] == "unhealthy", "the engine to be missed")
    pool.engines[home].start()
    pool.wait_until_ready(home)
    pool.wait_for(lambda: not pool.worker(home)["cached_blocks"], "the old cache to be forgotten")
    assert cached_on(home, messages) == 0

    for attempt in range(40):
        messages = [said("user", sentence(f"after/{attempt}", 70))]
        if chat(pool.url, messages)[0] == home:
            break
    pool.wait_for(lambda: cached_on(home, messages), "the new engine's events")
    predicted = cached_on(home, messages)
    worker, _, usage = chat(pool.url, messages)
    assert (worker, cached_tokens(usage)) == (home, predicted)
    assert pool.worker(home)["complete"]
    assert pool.admin("/status")["cache_routing"]["ok"]
