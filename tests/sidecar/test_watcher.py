"""Engines that DNS lists are followed from outside, as they come and go."""

import asyncio
import contextlib
import socket

import aiohttp
import pytest
from click.testing import CliRunner

from kvroute.local_pool import local_pool
from kvroute.main import load_command
from kvroute_common import dns
from kvroute_common.errors import UserError
from kvroute_router.config import RouterConfig
from kvroute_sidecar import core, roster
from kvroute_sidecar.roster import Roster
from kvroute_sidecar.watch_command import watcher_config
from support.mockers import mocker_starter
from support.pool import chat
from support.processes import free_port
from support.waiting import until

A, B = "127.0.0.2", "127.0.0.3"


def states(roster):
    return {host: "withdrawn" if m.is_withdrawn else "in" for host, m in roster.members.items()}


def test_an_engine_is_withdrawn_once_it_stops_being_ready_and_not_before():
    found, seen = Roster(), []
    for ready, up in [([], []), ([], [A]), ([A], [A]), ([], [A]), ([A], [A]), ([], []), ([], [A])]:
        found.update([A], ready, up, 0)
        seen.append(states(found)[A])
    assert seen == ["in", "in", "in", "withdrawn", "in", "in", "in"]


def test_an_unlisted_engine_is_followed_while_it_runs_but_not_for_ever():
    found = Roster()
    found.update([A, B, "fd00::2"], [], [], 0)
    for now in (1, 10):
        found.update([], [], [A], now)
    assert states(found) == {A: "withdrawn"}
    found.update([], [], [A], 1 + roster.LINGER_SECONDS)
    assert not found.members


def test_only_so_many_engines_are_followed():
    found = Roster()
    found.update([f"10.0.{n // 200}.{n % 200}" for n in range(300)], [], [], 0)
    assert (len(found.members), found.left_out) == (roster.MAX_ENGINES, 300 - roster.MAX_ENGINES)


class Rig:
    """Each engine has a loopback address of its own, and the same ports as the others."""

    def __init__(self, start, http):
        self._start, self.http = start, http
        self.port, self.events_port, self.replay_port = (free_port() for _ in range(3))
        self.names = {"all.test": set(), "ready.test": set()}

    async def add(self, host, publishes=True, **settings):
        if publishes:
            settings["events"] = f"tcp://{host}:{self.events_port}"
            settings["replay"] = f"tcp://{host}:{self.replay_port}"
        mocker = await self._start(model="m", host=host, port=self.port, **settings)
        for hosts in self.names.values():
            hosts.add(host)
        return mocker

    @contextlib.asynccontextmanager
    async def serving(self, **shared):
        names = (dns.DnsName(name, self.port) for name in self.names)
        found = watcher_config(*names, self.events_port, self.replay_port, pool="p", **shared)
        config = RouterConfig(pool="p", port=0, admin_port=0, tokenizer="builtin")
        async with local_pool(config, [], found) as self.router:
            yield

    async def admin(self, path, body=None):
        url = self.router.admin_url + path
        async with self.http.request("POST" if body else "GET", url, json=body) as response:
            return await response.json()

    async def has(self, **by_state):
        async def same():
            ranks = (await self.admin("/workers"))["workers"]
            now = {(r["state"], r["worker"].partition(":")[0]) for r in ranks if r["synced"]}
            return now == {(state, host) for state, hosts in by_state.items() for host in hosts}

        await until(same, by_state)

    async def send(self, body):
        async with self.http.post(f"{self.router.url}/v1/chat/completions", json=body) as response:
            assert response.status == 200, await response.text()
            return response.headers["x-kvroute-worker"].partition(":")[0]

    async def condition(self, text):
        async def named():
            health = (await self.admin("/status"))["cache_routing"]
            return text in health["message"] and health

        return await until(named, text)


@pytest.fixture
async def rig(monkeypatch):
    def resolve(name, port, *arguments):
        if name not in rig.names:
            return real(name, port, *arguments)
        if not rig.names[name]:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, 0, 0, "", (host, port)) for host in list(rig.names[name])]

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(dns, "INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(roster, "MIN_LINGER_SECONDS", 0.1)
    monkeypatch.setattr(core, "CONNECT_SECONDS", 0.5)
    async with mocker_starter() as start, aiohttp.ClientSession() as http:
        rig = Rig(start, http)
        yield rig


async def test_engines_are_routed_to_exactly_as_they_come_and_go(rig, tmp_path):
    first, body = await rig.add(A), chat(200, max_tokens=1)
    await first.post("/v1/chat/completions", **body)
    async with rig.serving(state_dir=tmp_path):
        await rig.add(B)
        await rig.has(ready=[A, B])
        # No router saw that prompt: only the engine's replay buffer knows of it.
        route = await rig.admin("/route", body)
        held = {
            each["worker"].partition(":")[0]: each["cached_tokens"] for each in route["candidates"]
        }
        assert held[A] > 190 and held[B] == 0
        assert await rig.send(body) == A

        await asyncio.sleep(2 * dns.INTERVAL_SECONDS)
        rig.names["ready.test"].remove(A)
        await rig.has(ready=[B], draining=[A])
        assert await rig.send(body) == B

        await first.close()
        rig.names["all.test"].remove(A)
        await rig.has(ready=[B])
        await until(lambda: len(list(tmp_path.iterdir())) == 1, "its checkpoint to go")
        assert (await rig.admin("/status"))["cache_routing"]["reason"] == "Exact"


async def test_engines_with_no_events_go_by_history_and_the_flag_is_named(rig):
    for host in (A, B):
        await rig.add(host, publishes=False)
    async with rig.serving():
        sockets = f'"tcp://*:{rig.events_port}","replay_endpoint":"tcp://*:{rig.replay_port}"'
        config = f'{{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":{sockets}}}'
        health = await rig.condition(f"--kv-events-config '{config}'")
        assert health["reason"] == "EventsOff" and "carry prompts" in health["message"]
        await rig.has(ready=[A, B])
        chats = [chat(200, seed, max_tokens=1) for seed in range(6)]
        homes = [await rig.send(each) for each in chats]
        assert set(homes) == {A, B}
        assert [await rig.send(each) for each in reversed(chats)] == homes[::-1]


async def test_the_flag_for_an_engine_with_several_ranks_has_ports_that_do_not_clash(rig):
    rig.replay_port = rig.events_port + 1
    await rig.add(A, publishes=False, dp_size=2)
    async with rig.serving():
        apart = rig.events_port + 2
        await rig.condition(f"""*:{apart}"}}', and set --replay-port, or existing.replayPort, to""")


async def test_another_kind_of_engine_is_named(rig):
    await rig.add(A, engine="sglang")
    async with rig.serving():
        await rig.condition("the engine is SGLang: set --engine, or spec.engine, to sglang")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve", "either --worker or --discover-dns"),
        ("serve --worker http://127.0.0.1:1 --discover-dns a.test:1", "either"),
        ("serve --discover-dns a.test", "NAME:PORT"),
        ("watch", "--discover-dns"),
        ("watch --discover-dns a.test:1 --events-port 9 --replay-port 9", "apart"),
    ],
)
def test_flags_that_cannot_work_are_refused_at_once(command, cause):
    name, *arguments = command.split()
    result = CliRunner().invoke(load_command(name), arguments)
    error = result.exception if isinstance(result.exception, UserError) else result.output
    assert result.exit_code and cause in str(error)
