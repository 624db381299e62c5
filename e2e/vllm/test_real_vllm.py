"""Run with `make e2e-vllm`. The figures that the docs quote are printed."""

import json
import random
import subprocess
import sys

import openai
import pytest

from kvroute_router.base.prompt import PromptError
from kvroute_router.prompts import load_encoder
from kvroute_router.prompts.builtin import WORDS
from support import transformers_reference as reference
from support.prompt_cases import CASES, CHAT, SMOL, TOOL, said, unpack

pytestmark = pytest.mark.timeout(3600)

BLOCK_TOKENS = 32
CHATS, TURNS = 20, 5
ENGLISH = WORDS[:400]


def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def sentence(seed, words):
    return " ".join(random.Random(seed).choices(ENGLISH, k=words))


def chat(pool, messages, stream=False):
    """The worker, the answer's text and its usage."""
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    raw = client(pool.url).chat.completions.with_raw_response.create(
        model="smol", messages=messages, max_tokens=2, temperature=0, **options
    )
    if stream:
        chunks = list(raw.parse())
        text = "".join(choice.delta.content or "" for c in chunks for choice in c.choices)
        return raw.headers["x-kvroute-worker"], text, chunks[-1].usage
    answer = raw.parse()
    return raw.headers["x-kvroute-worker"], answer.choices[0].message.content or "", answer.usage


def test_chats_hit_their_caches_and_the_self_check_agrees(pool):
    before = pool.self_checks()
    histories = [[] for _ in range(CHATS)]
    homes, lengths, hits = {}, {}, []
    for turn in range(TURNS):
        for number, history in enumerate(histories):
            history.append(said("user", sentence(f"{number}/{turn}", 24 if turn else 70)))
            worker, text, usage = chat(pool, history, stream=number % 2)
            history.append(said("assistant", text))
            cached = usage.prompt_tokens_details.cached_tokens
            assert worker == homes.setdefault(number, worker)
            assert cached > lengths.get(number, 0) - BLOCK_TOKENS
            lengths[number] = usage.prompt_tokens
            hits.append((cached, usage.prompt_tokens))
    assert set(homes.values()) == {"a", "b"}

    counts = {key: count - before[key] for key, count in pool.self_checks().items()}
    cached, prompted = map(sum, zip(*hits, strict=True))
    print(f"\n{len(hits)} requests, {cached} of {prompted} prompt tokens cached; {counts}")
    for check in ("prompt_length", "cached_tokens"):
        assert counts[check, "agree"] >= 0.99 * len(hits)
    assert counts["blocks_reported", "disagree"] <= 0.01 * len(hits)
    assert pool.admin("/status")["cache_routing"]["ok"]


def test_a_streamed_tool_call_arrives_as_the_engine_sent_it(pool):
    # A model this small calls a tool well only when a strict schema leaves it little choice.
    city = {"city": {"type": "string", "enum": ["Zürich", "Oslo"]}}
    schema = {"type": "object", "properties": city, "required": ["city"]}
    schema["additionalProperties"] = False
    function = TOOL["function"] | {"parameters": schema, "strict": True}

    def call(url):
        raw = client(url).chat.completions.with_raw_response.create(
            model="smol",
            messages=[said("user", "Is it raining in Zürich?")],
            tools=[TOOL | {"function": function}],
            tool_choice={"type": "function", "function": {"name": "weather"}},
            max_tokens=60,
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
    home, _, usage = chat(pool, [said("system", system), said("user", question)])
    before = pool.self_checks()
    bodies = {
        "responses": {"instructions": system, "input": question, "max_output_tokens": 1},
        "messages": {"system": system, "messages": [said("user", question)], "max_tokens": 1},
    }
    for route, body in bodies.items():
        reply, worker = pool.post(f"{pool.url}/v1/{route}", {"model": "smol", **body})
        counted = reply["usage"].get("input_tokens_details") or reply["usage"]
        cached = counted.get("cached_tokens") or counted["cache_read_input_tokens"]
        assert (worker, cached) == (home, (usage.prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS)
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
                ours = unpack(encoder.encode(path, body, "vllm")[0].tokens)
            except PromptError:
                ours = None
            assert ours == reply.get("token_ids"), f"{template.name}: {name}"
            rendered += ours is not None
    print(f"\n{family}: {rendered} prompts equal")
    assert rendered >= 20


def test_the_doctor_finds_nothing_wrong(pool):
    template = f"{pool.addresses['a'].files_dir}/chat-template.jinja"
    for arguments in ([pool.admin_url], [pool.engine_url("a"), "--chat-template", template]):
        argv = [sys.executable, "-m", "kvroute", "doctor", *arguments]
        done = subprocess.run(argv, capture_output=True, text=True)
        print(f"\n{done.stdout}")
        assert done.returncode == 0, done.stderr
        assert "ok      tokens" in done.stdout


def test_an_engine_restart_heals(pool):
    def cached_on(name, messages):
        route = pool.admin("/route", {"model": "smol", "messages": messages})
        return {c["worker"]: c["cached_tokens"] for c in route["candidates"]}[name]

    messages = [said("user", sentence("restart", 100))]
    home, _, _ = chat(pool, messages)
    pool.wait_for(lambda: cached_on(home, messages), "the prompt's blocks")

    pool.kill_engine(home)
    assert chat(pool, [said("user", sentence("meanwhile", 40))])[0] != home
    pool.wait_for(lambda: pool.worker(home)["state"] == "unhealthy", "the engine to be missed")
    pool.engines[home].start()
    pool.wait_until_ready(home)
    pool.wait_for(lambda: not pool.worker(home)["cached_blocks"], "the old cache to be forgotten")
    assert cached_on(home, messages) == 0

    for attempt in range(40):
        messages = [said("user", sentence(f"after/{attempt}", 70))]
        if chat(pool, messages)[0] == home:
            break
    pool.wait_for(lambda: cached_on(home, messages), "the new engine's events")
    predicted = cached_on(home, messages)
    worker, _, usage = chat(pool, messages)
    assert (worker, usage.prompt_tokens_details.cached_tokens) == (home, predicted)
    assert pool.worker(home)["complete"]
    assert pool.admin("/status")["cache_routing"]["ok"]
