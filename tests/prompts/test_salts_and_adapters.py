"""An engine gets a salt or an adapter in a form that it honours, or the request is refused."""

import json

import pytest

from kvroute_router.base.errors import ApiError
from kvroute_router.prompts.request import EMBEDDINGS, POOLING
from kvroute_router.requests.keys import Identity
from support.directed import directed
from support.prompt_cases import ASK, CHAT, COMPLETIONS, MESSAGES, RESPONSES, said

BODIES = {
    CHAT: {"messages": [ASK]},
    COMPLETIONS: {"prompt": "a"},
    MESSAGES: {"messages": [ASK]},
    RESPONSES: {"input": "a"},
    **{path: {"input": "a"} for path in POOLING},
}


def key(salt):
    return Identity(tenant="t", priority=0, salt=salt)


async def sent(engine, path, fields, identity=None, version="", adapters=("sql",), **settings):
    """The body that the engine would get and the request to route, or the code of the refusal."""
    async with directed(**settings) as router:
        router.join("w", engine, version, adapters=adapters)
        try:
            prepared = await router.prepare(path, {"model": "m"} | BODIES[path] | fields, identity)
        except ApiError as error:
            return error.code, None
    assert json.loads(prepared.raw) == prepared.body
    return prepared.body, prepared.request


@pytest.mark.parametrize(
    ("engine", "version", "honoured"),
    [
        ("vllm", "0.32.0", set(BODIES) - {"/v2/embed"}),
        ("sglang", "1.0.1", {CHAT, COMPLETIONS, MESSAGES, RESPONSES}),
        ("sglang", "0.5.23", {CHAT, COMPLETIONS, RESPONSES}),
        ("sglang", "", {CHAT, COMPLETIONS, RESPONSES}),
        ("sglang", "0.0.0.dev1", {CHAT, COMPLETIONS, RESPONSES}),
        ("trtllm", "1.3.0", {CHAT}),
    ],
)
@pytest.mark.parametrize(("fields", "identity"), [({"cache_salt": "s"}, None), ({}, key("s"))])
async def test_a_salt_is_passed_on_or_refused(engine, version, honoured, fields, identity):
    for path in BODIES:
        body, request = await sent(engine, path, fields, identity, version)
        if path in honoured:
            assert body["cache_salt"] == request.cache_salt == "s"
        else:
            assert body == "cache_salt_unsupported"


async def test_trtllm_ignores_the_salt_of_a_gpt_oss_chat(model_folder):
    folder = model_folder({"config.json": {"model_type": "gpt_oss"}})
    code, _ = await sent("trtllm", CHAT, {}, key("s"), tokenizer=folder)
    assert code == "cache_salt_unsupported"


async def test_key_salts_that_vllm_would_refuse_become_distinct_ones_that_it_takes():
    given = ["a/b", "a\\b", "a@b", "a" * 129, "a" * 130, "é"]
    salts = {(await sent("vllm", CHAT, {}, key(salt)))[0]["cache_salt"] for salt in given}
    assert len(salts) == len(given)
    assert all(salt.isalnum() and len(salt) <= 128 for salt in salts)


async def test_sglangs_extra_key_becomes_part_of_the_salt():
    variants = [{"extra_key": "k"}, {"extra_key": "l"}, {"extra_key": "k", "cache_salt": "k"}]
    salts = set()
    for fields in [*variants, {"cache_salt": "k"}]:
        for identity in (None, key("k")):
            body, request = await sent("sglang", CHAT, fields, identity)
            assert "extra_key" not in body
            assert body["cache_salt"] == request.cache_salt
            salts.add(request.cache_salt)
    assert len(salts) == 8


async def test_sglang_takes_a_salt_for_each_prompt_and_none_leaves_the_keys_cache():
    fields = {"prompt": ["a", "b"], "cache_salt": ["x", ""]}
    body, request = await sent("sglang", COMPLETIONS, fields)
    assert (body["cache_salt"], request.cache_salt) == (["x", ""], "x")
    body, request = await sent("sglang", COMPLETIONS, fields, key("s"))
    alone, _ = await sent("sglang", COMPLETIONS, {"cache_salt": "x"}, key("s"))
    assert body["cache_salt"] == [alone["cache_salt"], "s"]
    assert (await sent("vllm", COMPLETIONS, fields))[0] == "invalid_field"
    assert (await sent("sglang", COMPLETIONS, {"cache_salt": [1]}))[0] == "invalid_field"


@pytest.mark.parametrize("fields", [{"model": "sql"}, {"model": "m:sql"}, {"lora_path": "sql"}])
async def test_sglang_gets_an_adapter_in_the_form_that_each_route_reads(fields):
    for path in (CHAT, COMPLETIONS, EMBEDDINGS):
        body, request = await sent("sglang", path, fields)
        assert request.model == "sql"
        assert body["model"] == "m:sql" or body["lora_path"] == "sql"
    body, request = await sent("sglang", MESSAGES, fields)
    assert (body["model"], request.model) == ("m:sql", "sql")
    for path in (RESPONSES, "/v1/score", "/v1/rerank", "/v1/classify"):
        assert (await sent("sglang", path, fields))[0] == "adapter_unsupported"


async def test_sglang_is_left_to_refuse_an_adapter_that_it_lacks_and_cannot_ignore_it():
    assert (await sent("sglang", MESSAGES, {"lora_path": "absent"}))[0]["model"] == "m:absent"
    assert (await sent("sglang", CHAT, {"model": "m:absent"}))[0] == "model_not_found"


async def test_a_colon_in_an_adapters_name_does_not_pick_another():
    body, request = await sent("sglang", CHAT, {"model": "sql:v2"}, adapters=("sql:v2", "v2"))
    assert (body["model"], request.model) == ("m:sql:v2", "sql:v2")


async def test_trtllm_does_not_answer_for_an_adapter_with_the_base_model():
    for path in BODIES:
        assert (await sent("trtllm", path, {"model": "sql"}))[0] == "adapter_unsupported"
    fields = {"model": "sql", "lora_request": {"lora_name": "sql"}}
    assert (await sent("trtllm", CHAT, fields))[1].model == "sql"


@pytest.mark.parametrize(("path", "field"), [(CHAT, "messages"), (RESPONSES, "input")])
async def test_no_client_names_an_image_for_vllms_shared_cache(path, field):
    image = {"type": "image_url", "image_url": {"url": "data:,a"}}
    body, _ = await sent("vllm", path, {field: [ASK, said("user", [image | {"uuid": "logo"}])]})
    assert body[field] == [ASK, said("user", [image])]
