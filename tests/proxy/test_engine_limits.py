"""What the proxy does where an engine, or a release of it, differs by route."""

import pytest

from kvroute_router.routing.settings import RoutingSettings
from support.prompt_cases import MESSAGES, RESPONSES
from support.proxied import HELLO, STREAM
from support.scripted import DONE, answer, chat_event

TRANSFER = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]]}
THINKING = {"type": "enabled", "budget_tokens": 1024}
BODIES = {
    MESSAGES: {**HELLO, "max_tokens": 2000, "thinking": THINKING},
    RESPONSES: {"model": "m", "input": "hello", "max_output_tokens": 2000},
}


async def prefills(call):
    call.reply({"kv_transfer_params": TRANSFER})


async def dying(call):
    call.die()


async def split(proxy, engine):
    await proxy.start(routing=RoutingSettings(local_prefill_tokens=0))
    prefill = await proxy.add(prefills, engine=engine, role="prefill")
    return prefill, await proxy.add(answer, engine=engine, role="decode")


@pytest.mark.parametrize(
    ("path", "prefilled"),
    [
        (MESSAGES, {**HELLO, "max_tokens": 1}),
        (RESPONSES, {**BODIES[RESPONSES], "max_output_tokens": 1, "store": False}),
    ],
)
async def test_vllm_hands_off_messages_and_responses(proxy, path, prefilled):
    prefill, decode = await split(proxy, "vllm")
    assert (await proxy.post(BODIES[path], path)).status == 200
    asked = {"do_remote_decode": True, "do_remote_prefill": False}
    assert prefill.calls[0].json == {**prefilled, "stream": False, "kv_transfer_params": asked}
    assert decode.calls[0].json == {**BODIES[path], "kv_transfer_params": TRANSFER}


@pytest.mark.parametrize("path", BODIES)
async def test_sglang_hands_off_messages_and_responses(proxy, path):
    prefill, decode = await split(proxy, "sglang")
    assert (await proxy.post(BODIES[path], path)).status == 200
    await proxy.outcomes()
    assert prefill.calls[0].json["bootstrap_room"] == decode.calls[0].json["bootstrap_room"]


@pytest.mark.parametrize(
    ("engine", "path", "fields"),
    [
        ("trtllm", MESSAGES, {}),
        ("trtllm", RESPONSES, {}),
        ("vllm", RESPONSES, {"background": True}),
    ],
)
async def test_what_cannot_be_handed_off_is_served_whole(proxy, engine, path, fields):
    prefill, decode = await split(proxy, engine)
    await proxy.post(BODIES[path] | fields, path)
    assert (prefill.calls, decode.calls[0].json) == ([], BODIES[path] | fields)


@pytest.mark.parametrize(
    ("version", "path", "is_expected"),
    [("0.32.0", RESPONSES, False), ("0.32.0", MESSAGES, True), ("0.35.0", RESPONSES, True)],
)
async def test_no_events_are_expected_of_a_rank_that_vllm_ignores(
    proxy, monkeypatch, version, path, is_expected
):
    monkeypatch.setattr("kvroute_router.workers.worker.Target.reports_blocks", True)
    expected = []

    async def script(call):
        expected.extend(routed.lease.expects_report for routed in proxy.core.trials.running)
        await answer(call)

    await proxy.start()
    await proxy.add(script, ranks=2, engine_version=version)
    await proxy.post(BODIES[path], path)
    assert expected == [is_expected]


@pytest.mark.parametrize(("engine", "is_continued"), [("vllm", True), ("trtllm", False)])
async def test_a_chat_is_continued_only_by_an_engine_that_can(proxy, engine, is_continued):
    async def breaks(call):
        call.begin(chat_event("the"))
        call.die()

    await proxy.start(continue_streams=True)
    await proxy.add(breaks, engine=engine)
    second = await proxy.add(answer, engine=engine)
    response = await proxy.post(STREAM)
    assert bool(second.calls) == response.data.endswith(DONE) == is_continued


@pytest.mark.parametrize("versions", [("0.5.23", "1.0.1"), ("1.0.1", "0.5.23")])
@pytest.mark.parametrize(("script", "status"), [(answer, 200), (dying, 502)])
async def test_in_a_rollout_a_salt_goes_only_to_the_release_that_keeps_it(
    proxy, versions, script, status
):
    await proxy.start()
    engines = {v: await proxy.add(script, engine="sglang", engine_version=v) for v in versions}
    for number in range(6 if status == 200 else 1):
        response = await proxy.post(BODIES[MESSAGES] | {"cache_salt": f"s{number}"}, MESSAGES)
        assert response.status == status
    assert engines["1.0.1"].calls and not engines["0.5.23"].calls
