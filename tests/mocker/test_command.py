"""`kvroute mocker` as a process, and its start-up errors."""

import signal

import aiohttp
import pytest
from click.testing import CliRunner

from kvroute_common.errors import UserError
from kvroute_mocker.command import command
from support.mockers import ANY_PORT, COMPLETIONS, metric_values, replayed_events, words
from support.processes import free_port
from support.waiting import until


async def test_it_loads_serves_publishes_and_stops_on_sigterm(processes):
    port, events, replay = free_port(), free_port(), free_port()
    process = processes.kvroute(
        *("mocker", "--model", "m", "--port", port, "--startup-seconds", 0.5),
        *("--events", f"tcp://127.0.0.1:{events}", "--replay", f"tcp://127.0.0.1:{replay}"),
        env={"KVROUTE_BLOCK_SIZE": "8"},
    )
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:

        async def healthy():
            async with session.get("/health") as response:
                return response.status == 200

        await until(healthy, "the mocker", timeout=60)
        body = {"model": "m", "prompt": words(20), "max_tokens": 100_000, "stream": True}
        async with session.post(COMPLETIONS, json=body) as response:
            await response.content.readline()
            assert (await replayed_events(f"tcp://127.0.0.1:{replay}"))[0]["block_size"] == 8
            process.popen.send_signal(signal.SIGTERM)
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
    assert process.popen.wait(30) == 0
    assert "Traceback" not in process.log


async def test_it_is_unhealthy_while_it_loads(start):
    mocker = await start(startup_seconds=3600)
    await mocker.get("/health", status=503)
    await mocker.post(COMPLETIONS, status=503, prompt="hi")


async def test_a_mocker_restarted_on_the_same_ports_is_a_new_engine(start):
    old = await start(events=ANY_PORT, replay=ANY_PORT)
    await old.cached_tokens(words(40))
    [started] = metric_values(await old.get("/metrics"), "process_start_time_seconds")
    await old.close()
    new = await start(port=old.port, events=old.events, replay=old.replay)
    assert metric_values(await new.get("/metrics"), "process_start_time_seconds") > [started]
    assert await replayed_events(new.replay) == []


async def test_an_address_that_cannot_be_bound_is_named(start):
    first = await start(events=ANY_PORT, role="prefill")
    for config, named in [
        ({"port": first.port, "events": ANY_PORT}, first.port),
        ({"events": first.events}, first.events),
        ({"events": ANY_PORT, "replay": "5557"}, "5557"),
        ({"events": "tcp://127.0.0.1:70000"}, "70000"),
        ({"role": "prefill", "host": "127.0..1"}, "not a host name"),
        ({"role": "prefill", "bootstrap_port": first.bootstrap_port}, first.bootstrap_port),
    ]:
        with pytest.raises(UserError, match=str(named)):
            await start(**config)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--speedup nan", "not a number"),
        ("--speedup 0", "not in the range"),
        ("--cache-tokens 8", "too small"),
        ("--cache-tokens 64 --max-model-len 65", "does not fit"),
        ("--replay tcp://127.0.0.1:0", "need --events"),
        ("--model m --adapter m", "base model"),
    ],
)
def test_bad_flags_name_their_cause(flags, cause):
    result = CliRunner().invoke(command, flags.split())
    assert cause in (str(result.exception) if result.exit_code == 1 else result.output)
