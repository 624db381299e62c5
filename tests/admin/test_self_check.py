"""A misconfigured pool says what is wrong, from streams that ask for no usage."""

from itertools import count

import pytest

from support.pool import chat
from support.processes import free_port
from support.waiting import until

TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}{% endfor %}"


def settings(fault, folder):
    (folder / "other.jinja").write_text(TEMPLATE)
    return {
        "TemplateMismatch": {"chat_template": folder / "other.jinja"},
        "TokenizerMismatch": {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "EventsOff": {"sidecar": {"events": None, "replay": None}},
        "EventsStopped": {"sidecar": {"events": f"tcp://127.0.0.1:{free_port()}", "replay": None}},
    }[fault]


@pytest.mark.parametrize(
    "fault", ["TemplateMismatch", "TokenizerMismatch", "EventsOff", "EventsStopped"]
)
async def test_the_cause_is_reported_and_logged_once(start_pool, tmp_path, caplog, fault):
    pool = await start_pool(["w0", "w1"], **settings(fault, tmp_path))
    seeds = count()

    async def reported():
        await pool.send(chat(100, next(seeds), stream=True))
        health = (await pool.admin("/status"))["cache_routing"]
        return health if health["reason"] == fault else None

    health = await until(reported, fault)
    assert not health["ok"]
    points = len((await pool.admin("/dashboard/state"))["timeline"])

    async def checked_again():
        await reported()
        return len((await pool.admin("/dashboard/state"))["timeline"]) > points

    await until(checked_again, "another check")
    assert caplog.text.count(f"degraded ({fault})") == 1
    async with pool.http.get(f"{pool.router.admin_url}/metrics") as reply:
        assert f'kvroute_cache_routing_ok{{reason="{fault}"}} 0.0' in await reply.text()
