"""The whole sidecar beside a mocker, over real ZeroMQ and HTTP, feeding a real router core."""

import asyncio
import contextlib
import re
import time

import aiohttp
import pytest
import zmq

from kvroute_common import wire
from kvroute_common.bus import BusError
from kvroute_common.bus.memory import MemoryBus
from kvroute_common.hashing import chain, pack_tokens, root_seed
from kvroute_common.subjects import Subjects
from kvroute_common.wire import Tier
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.server import Mocker
from kvroute_router.base.metrics import Metrics
from kvroute_router.workers.fleet import Fleet
from kvroute_sidecar import drain, sockets
from kvroute_sidecar.app import Sidecar
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.poller import EngineClient
from support.processes import free_port
from support.waiting import until

SUBJECTS = Subjects("p")


def prompt(number, length=64):
    return list(range(100 * number + 100, 100 * number + 100 + length))


class Rig:
    def __init__(self, http):
        self.http, self.bus, self.fleet = http, MemoryBus(), Fleet(Metrics())
        self.messages = []
        self.port = free_port()
        self.events, self.replay = (f"tcp://127.0.0.1:{free_port(2)}" for _ in range(2))
        self.mocker = self.sidecar = None

    async def start_mocker(self, **settings):
        defaults = {"events": self.events, "replay": self.replay, "speedup": 50}
        self.mocker = Mocker(MockerConfig(model="m", port=self.port, **(defaults | settings)))
        await self.mocker.start()

    async def stop_mocker(self):
        if self.mocker:
            await self.mocker.close()
        self.mocker = None

    def start_sidecar(self, **settings):
        defaults = {"events": self.events, "replay": self.replay, "port": 0}
        url = f"http://127.0.0.1:{self.port}"
        config = SidecarConfig(pool="p", worker_id="w", engine_url=url, **(defaults | settings))
        self.sidecar, self._stop = Sidecar(config, self.bus.connect()), asyncio.Event()
        self._task = asyncio.create_task(self.sidecar.run(self._stop))
        self.messages.clear()

    async def stop_sidecar(self):
        if self.sidecar:
            self._stop.set()
            await self._task
        self.sidecar = None

    def on_message(self, payload):
        self.messages.append(wire.decode_worker_message(payload))
        self.fleet.on_message(payload, time.monotonic())

    async def fetch_snapshots(self):
        while True:
            for fetch in self.fleet.snapshots.due(time.monotonic()):
                reply = None
                with contextlib.suppress(BusError):
                    reply = await self.bus.request(SUBJECTS.snapshot("w"), fetch.payload, 1)
                self.fleet.snapshots.on_reply(fetch, reply, time.monotonic())
            await asyncio.sleep(0.01)

    async def complete(self, tokens, headers=None, **fields):
        body = {"model": "m", "prompt": tokens, "max_tokens": 1, **fields}
        url = f"{self.mocker.url}/v1/completions"
        async with self.http.post(url, json=body, headers=headers) as response:
            assert response.status == 200, await response.text()
            await response.read()

    async def get(self, path):
        url = f"http://127.0.0.1:{self.sidecar.core.sidecar_port}{path}"
        async with self.http.get(url) as response:
            return response.status, await response.text()

    async def heartbeat(self, condition=lambda beat: beat.state == "ready"):
        def latest():
            beats = [each for each in self.messages if isinstance(each, wire.Heartbeat)]
            return beats and condition(beats[-1]) and beats[-1]

        return await until(latest, "a heartbeat")

    def cached(self, tokens, rank=0, seed=0):
        target = self.fleet.target("w", rank)
        if target is None or not target.is_synced:
            return None
        size = target.worker.block_size
        matched = self.fleet.index.match(chain(pack_tokens(tokens), size, seed))
        return size * matched[target.copy.holders[Tier.DEVICE]]

    async def sees(self, tokens, cached=None, **where):
        expected = len(tokens) if cached is None else cached
        await until(lambda: self.cached(tokens, **where) == expected, f"a hit of {expected}")

    async def is_exact(self):
        def same():
            targets = list(self.fleet.targets())
            blocks = sum(target.copy.block_count() for target in targets)
            trusted = all(target.is_synced and target.is_complete for target in targets)
            return targets and trusted and blocks == self.mocker.stats().cached_blocks

        await until(same, "the index to equal the cache")


@pytest.fixture
async def rig():
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http:
        rig = Rig(http)
        await rig.bus.subscribe(SUBJECTS.all_workers, rig.on_message)
        fetching = asyncio.create_task(rig.fetch_snapshots())
        yield rig
        fetching.cancel()
        await rig.stop_sidecar()
        await rig.stop_mocker()


NO_SOCKETS = {"events": None, "replay": None}


@pytest.mark.parametrize(
    "dialect",
    [
        {"engine": "vllm"},
        {"engine": "sglang"},
        {"engine": "trtllm"},
        {"engine": "trtllm", **NO_SOCKETS},
    ],
    ids=["vllm", "sglang", "trtllm over ZeroMQ", "trtllm polled"],
)
async def test_each_dialect_is_mirrored_through_eviction_and_a_restart(rig, dialect):
    rig.start_sidecar(**dialect)
    await rig.heartbeat(lambda beat: beat.state == "unhealthy")
    await rig.start_mocker(cache_tokens=512, **dialect)
    for number in range(12):
        await rig.complete(prompt(number))
    await rig.sees(prompt(11))
    await rig.is_exact()
    assert rig.cached(prompt(0)) == 0
    beat = await rig.heartbeat(lambda beat: beat.state == "ready" and beat.ranks[0].capacity_blocks)
    assert (beat.models, beat.block_size, beat.ranks[0].capacity_blocks) == (("m",), 16, 32)
    assert not beat.problem

    await rig.stop_mocker()
    await rig.heartbeat(lambda beat: beat.state == "unhealthy")
    await rig.start_mocker(**dialect)
    await rig.sees(prompt(11), cached=0)
    await rig.complete(prompt(20))
    await rig.sees(prompt(20))
    await rig.is_exact()


async def test_an_idle_tensorrt_llm_is_not_asked_for_its_load(rig, monkeypatch):
    asked, request = [], EngineClient.request

    async def recorded(client, method, path, *arguments):
        asked.append(path)
        return await request(client, method, path, *arguments)

    monkeypatch.setattr(EngineClient, "request", recorded)
    await rig.start_mocker(engine="trtllm", **NO_SOCKETS)
    rig.start_sidecar(engine="trtllm", **NO_SOCKETS)
    await until(lambda: asked.count("/health") >= 2, "two health checks")
    assert "/metrics" not in asked
    await rig.complete(prompt(0))
    await rig.heartbeat(lambda beat: beat.ranks[0].load.running_requests == 0)
    asked.clear()
    await until(lambda: asked.count("/health") >= 3, "three more")
    assert "/metrics" not in asked


async def test_each_rank_is_followed_on_its_own_host(rig):
    await rig.start_mocker(dp_size=2)
    await rig.complete(prompt(0), {"x-data-parallel-rank": "1"})
    # The engine listens on 127.0.0.1 alone.
    elsewhere = {name: getattr(rig, name).replace(".0.1:", ".0.2:") for name in NO_SOCKETS}
    rig.start_sidecar(rank_hosts=("127.0.0.2", "127.0.0.1"), **elsewhere)
    await rig.sees(prompt(0), rank=1)
    assert [rank.sequencer.answered_at > 0 for rank in rig.sidecar.core.ranks] == [False, True]


async def test_sglangs_pages_of_one_token_reach_routers_as_blocks(rig):
    await rig.start_mocker(engine="sglang", block_size=1)
    rig.start_sidecar(engine="sglang")
    branch = prompt(0)[:21] + prompt(1, 43)
    for tokens in (prompt(0), branch):
        await rig.complete(tokens)
        await rig.sees(tokens)
    assert rig.fleet.target("w", 0).copy.block_count() == 7


async def test_ranks_adapters_and_the_key_are_learned_and_used(rig):
    await rig.start_mocker(dp_size=2, adapters=("sql",), api_key="k", cache_tokens=1600)
    rig.start_sidecar()
    await rig.heartbeat(lambda beat: "--engine-api-key" in beat.problem)
    await rig.stop_sidecar()
    rig.start_sidecar(engine_api_key="k")
    beat = await rig.heartbeat()
    assert (beat.adapters, [rank.capacity_blocks for rank in beat.ranks]) == (("sql",), [100, 100])
    headers = {"Authorization": "Bearer k", "X-data-parallel-rank": "1"}
    await rig.complete(prompt(0), headers, model="sql", cache_salt="a")
    await rig.sees(prompt(0), rank=1, seed=root_seed("sql", "a"))
    await rig.sees(prompt(0), cached=0, rank=0, seed=root_seed("sql", "a"))
    assert rig.cached(prompt(0), rank=1) == 0


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_replaced_adapter_is_believed_cached_only_where_it_is(rig, tmp_path, engine):
    async def load(path):
        file.write_text(f"- {{name: sql, path: {path}}}")
        await rig.heartbeat(lambda beat: rig.sidecar.core.description.adapter_paths == (path,))
        await rig.heartbeat(lambda beat: beat.adapters == ("sql",))

    file, sql = tmp_path / "adapters.yaml", {"seed": root_seed("sql")}
    naming = {"model": "sql", "lora_path": "sql"}
    await rig.start_mocker(engine=engine)
    rig.start_sidecar(engine=engine, adapters_file=file)
    await load("v1")
    await rig.complete(prompt(0))
    await rig.complete(prompt(0), **naming)
    await rig.sees(prompt(0), **sql)
    await load("v2")
    await rig.sees(prompt(0), cached=0, **sql)
    assert rig.cached(prompt(0)) == 64
    await rig.complete(prompt(0), **naming)
    assert rig.mocker.stats().cached_tokens == 0
    await rig.sees(prompt(0), **sql)
    file.write_text("- {name: m, path: v3}")
    beat = await rig.heartbeat(lambda beat: "the adapter m cannot be loaded" in beat.problem)
    assert beat.adapters == beat.pending_adapters == ()


async def test_an_engine_that_connects_is_listened_for(rig):
    rig.start_sidecar(events=None, events_bind=rig.events)
    await rig.start_mocker(events_connect=True)
    counts, number = rig.sidecar.core.counts, 0
    while counts["batches"] <= counts["replayed_batches"]:
        number += 1
        await rig.complete(prompt(number))
        await rig.sees(prompt(number))
    await rig.is_exact()


async def test_lost_events_are_replayed_even_the_last(rig, monkeypatch):
    await rig.start_mocker()
    rig.start_sidecar()
    await rig.heartbeat()
    core = rig.sidecar.core
    deliver = core.on_event_frames
    monkeypatch.setattr(
        core, "on_event_frames", lambda *message: message[1][1][-1] % 2 and deliver(*message)
    )
    for number in range(5):
        await rig.complete(prompt(number))
    await rig.sees(prompt(4))
    await rig.is_exact()
    assert core.counts["replayed_batches"] >= 3


async def test_a_replay_longer_than_one_turn_is_read_to_its_end(rig, monkeypatch):
    monkeypatch.setattr(sockets, "MESSAGES_PER_TURN", 4)
    await rig.start_mocker()
    for number in range(30):
        await rig.complete(prompt(number))
    rig.start_sidecar()
    await rig.is_exact()


@pytest.mark.parametrize("state", ["whole", "torn"])
async def test_a_restarted_sidecar_resumes_from_its_checkpoint_or_says_it_cannot(
    rig, tmp_path, state, caplog
):
    await rig.start_mocker(buffer_steps=4)
    rig.start_sidecar(state_dir=tmp_path)
    for number in range(8):
        await rig.complete(prompt(number))
        await rig.sees(prompt(number))
    await rig.stop_sidecar()
    [file] = tmp_path.iterdir()
    assert file.stat().st_mode & 0o077 == 0
    if state == "torn":
        file.write_bytes(file.read_bytes()[:-10])
    await rig.complete(prompt(0, 96))
    rig.start_sidecar(state_dir=tmp_path)
    await rig.complete(prompt(9))
    await rig.sees(prompt(9))
    if state == "whole":
        await rig.is_exact()
        assert rig.cached(prompt(0, 96)) == 96
    else:
        await rig.heartbeat(lambda beat: not beat.ranks[0].complete)
        assert rig.cached(prompt(0)) == 0
        assert "ignoring the checkpoint" in caplog.text


async def test_junk_and_an_oversized_message_do_not_deafen_the_sidecar(rig, monkeypatch):
    monkeypatch.setattr(sockets, "MAX_MESSAGE_BYTES", 1000)
    monkeypatch.setattr(sockets, "REOPEN_SECONDS", 0.1)
    with zmq.Context() as context, context.socket(zmq.PUB) as publisher:
        publisher.linger = 0
        publisher.bind(rig.events)
        rig.start_sidecar(replay=None)
        counts = rig.sidecar.core.counts

        def junk_is_counted(times):
            publisher.send(b"junk")
            return counts["malformed_engine_messages"] >= times

        await until(lambda: junk_is_counted(1), "the junk to be counted")
        publisher.send(bytes(2000))
        await until(lambda: junk_is_counted(20), "the subscription to come back")
    _, page = await rig.get("/metrics")
    assert re.search(r"^kvroute_sidecar_malformed_engine_messages_total [1-9]\d", page, re.M)


async def test_an_engine_with_no_event_source_is_labelled_and_still_reports_load(rig):
    await rig.start_mocker(speedup=1, **NO_SOCKETS)
    rig.start_sidecar(**NO_SOCKETS)
    running = asyncio.create_task(rig.complete(prompt(0), max_tokens=10_000))
    beat = await rig.heartbeat(lambda beat: beat.ranks[0].load.running_requests == 1)
    running.cancel()
    assert not beat.has_events and beat.ranks[0].load.used_blocks >= 4


async def test_a_drain_outlasts_its_requests_and_only_a_file_starts_it(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(drain, "NOTICE_SECONDS", 0.1)
    await rig.start_mocker(speedup=1)
    rig.start_sidecar(drain_dir=tmp_path)
    await rig.heartbeat()
    assert (await rig.get("/drain"))[0] == 404
    assert await rig.get("/readyz") == (200, '{"state": "ready"}')
    running = asyncio.create_task(rig.complete(prompt(0), max_tokens=10_000))
    await until(lambda: rig.mocker.stats().requests_in_flight, "the request to start")

    (tmp_path / "drain").touch()
    await rig.heartbeat(lambda beat: beat.state == "draining")
    assert await rig.get("/readyz") == (503, '{"state": "draining"}')
    await rig.stop_sidecar()
    rig.start_sidecar(drain_dir=tmp_path)
    await until(lambda: sum(isinstance(m, wire.Heartbeat) for m in rig.messages) > 2, "two seconds")
    assert {m.state for m in rig.messages if isinstance(m, wire.Heartbeat)} == {"draining"}
    assert not (tmp_path / "done").exists()

    running.cancel()
    await until((tmp_path / "done").exists, "the drain to end")
    await until(lambda: not rig.fleet.workers, "a goodbye")
    for name in ("drain", "done"):
        (tmp_path / name).unlink()
    await until(lambda: rig.fleet.workers, "the worker to return")


async def test_a_sidecar_that_merely_stops_says_no_goodbye(rig):
    await rig.start_mocker()
    rig.start_sidecar()
    await rig.heartbeat()
    await rig.stop_sidecar()
    await asyncio.sleep(0)
    assert list(rig.fleet.workers) == ["w"]
