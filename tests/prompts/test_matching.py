"""Conversations that the router cannot tokenize, or tokenizes wrongly, still find their cache."""

import asyncio

import pytest

from kvroute_router.engines.vllm import Vllm
from support.mockers import words
from support.prompt_cases import CHAT, MESSAGES, RESPONSES, TOOLS_TEMPLATE, said, texts
from support.three_workers import three_workers
from support.waiting import until

CONVERSATIONS, TURNS = 8, 4
NOVEL_TOOL = {"type": "abacus", "name": "count"}


def image(path, name):
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "data": name}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": f"data:,{name}"}
    return {"type": "image_url", "image_url": {"url": f"data:,{name}"}}


def plain_turn(path, number, turn):
    question = said("user", words(30 if turn else 200, 300 * number + turn))
    return [said("assistant", words(9, turn)), question] if turn else [question]


def turn_with_image(path, number, turn):
    """Every conversation has the same words, so only its images tell it from the others."""
    kind = "input_text" if path == RESPONSES else "text"
    question = said("user", [image(path, f"{number}-{turn}"), *texts(words(99), kind=kind)])
    return [said("assistant", "Yes."), question] if turn else [question]


def turn_with_novel_call(path, number, turn):
    call = {"type": "abacus_call", "beads": words(20, turn)}
    return [call] * bool(turn) + plain_turn(path, number, turn)


def cached_and_total(usage):
    if "cache_read_input_tokens" in usage:
        cached = usage["cache_read_input_tokens"]
        return cached, cached + usage["input_tokens"] + usage.get("cache_creation_input_tokens", 0)
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return details.get("cached_tokens", 0), usage.get("prompt_tokens") or usage["input_tokens"]


async def share_found(pool, path, make_turn, first=0, **fields):
    """Of the later turns, the share that hit nearly all of the turn before."""
    field, limit = (
        ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    )

    async def converse(number):
        history, found, before = [], 0, None
        for turn in range(TURNS):
            history += make_turn(path, number, turn)
            _, usage = await pool.send({"model": "mock", field: history, limit: 1, **fields}, path)
            cached, total = cached_and_total(usage)
            found += before is not None and cached > 0.8 * before
            before = total
            await until(
                lambda: not pool.core.in_flight.awaited, "events to come, or be given up on"
            )
        return found

    found = await asyncio.gather(*map(converse, range(first, first + CONVERSATIONS)))
    return sum(found) / (CONVERSATIONS * (TURNS - 1))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("kvroute_router.routing.routed.REPORT_GRACE_SECONDS", 0.3)
    monkeypatch.setattr("kvroute_router.models.monitor.INTERVAL_SECONDS", 0.05)
    # A router gives up on a prompt's events only after a later heartbeat.
    monkeypatch.setattr("kvroute_common.wire.HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr("kvroute_router.models.readiness.ROLL_CALL_SECONDS", 0.0)


@pytest.mark.parametrize(
    ("engine", "path", "way", "reason"),
    [
        ("vllm", MESSAGES, "engine", "TemplateMismatch"),
        ("sglang", CHAT, "engine", "TemplateMismatch"),
        ("trtllm", CHAT, "chain", "TokensDiffer"),
    ],
)
async def test_with_a_wrong_template(engine, path, way, reason):
    async with three_workers(chat_template=TOOLS_TEMPLATE, engine=engine) as pool:
        assert await share_found(pool, path, plain_turn) >= 0.95
        assert (await pool.admin("/status"))["matched_by"][way] >= 0.45

        async def is_reported():
            return (await pool.admin("/status"))["cache_routing"]["reason"] == reason

        await until(is_reported, "the cause")


@pytest.mark.parametrize(
    ("engine", "path", "way"),
    [
        ("vllm", CHAT, "router"),
        ("vllm", MESSAGES, "router"),
        ("vllm", RESPONSES, "router"),
        ("trtllm", CHAT, "chain"),
    ],
)
async def test_with_images(engine, path, way):
    async with three_workers(engine=engine) as pool:
        assert await share_found(pool, path, turn_with_image) >= 0.95
        status = await pool.admin("/status")
        assert (status["matched_by"][way], status["cache_routing"]["ok"]) == (1, True)


class LaterVllm(Vllm):
    """A release that shows the template a type of tool which the router has never seen."""

    def as_chat(self, path, body, template):
        tools = [tool | {"type": "function"} for tool in body.get("tools") or ()]
        return super().as_chat(
            path, body | {"tools": tools} if path == RESPONSES else body, template
        )


@pytest.mark.parametrize("renders", [True, False], ids=["render", "no render"])
async def test_with_an_unknown_tool_type_which_leaves_other_requests_exact(monkeypatch, renders):
    monkeypatch.setattr("kvroute_mocker.api.runner.dialect_of", lambda *_: LaterVllm())
    if not renders:
        monkeypatch.setattr("kvroute_mocker.dialects.vllm.Vllm.render_paths", ())
    async with three_workers() as pool:
        assert await share_found(pool, RESPONSES, turn_with_novel_call, tools=[NOVEL_TOOL]) >= 0.95
        ways = await pool.requests_by_way()
        assert ways["engine" if renders else "chain"] >= CONVERSATIONS * (TURNS - 1)
        assert await share_found(pool, RESPONSES, plain_turn, first=CONVERSATIONS) == 1
        assert await pool.requests_by_way() == ways | {
            "router": ways["router"] + CONVERSATIONS * TURNS
        }
        assert (await pool.admin("/status"))["cache_routing"]["ok"]


async def test_with_no_tokenizer_on_either_side(model_folder):
    remote_only = model_folder({"tokenizer.json": None, "config.json": {"model_type": "x"}})
    async with three_workers(remote_only, engine="trtllm") as pool:
        assert await share_found(pool, CHAT, plain_turn) >= 0.95
        assert (await pool.admin("/status"))["matched_by"]["chain"] == 1
