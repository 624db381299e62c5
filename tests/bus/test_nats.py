"""The NATS bus against real servers that refuse it, restart, freeze and cut it off."""

import asyncio
import base64
import binascii
import contextlib
import json
import logging
import signal
import ssl
import subprocess
import sys
import time
from itertools import groupby
from types import SimpleNamespace

import click
import nacl.signing
import pytest
from click.testing import CliRunner

from kvroute_common import wire
from kvroute_common.bus import BusError, nats
from kvroute_common.bus.nats import NatsBus
from kvroute_common.bus.options import nats_options
from kvroute_common.bus.settings import Security, parse_servers
from kvroute_common.errors import UserError
from kvroute_common.subjects import Subjects
from kvroute_router.models.bus_link import BusLink
from support.pool import Pool
from support.processes import find_program, free_port
from support.waiting import until
from support.wired import Wired, stored

PASSWORD = "s3cret/with:odd@signs"


@pytest.fixture
async def start_bus():
    started = []

    async def start(urls, user=None, password=None, **files):
        started.append(NatsBus(parse_servers(urls, user, password), Security(**files)))
        await started[-1].serve("echo", bytes)
        await started[-1].start()
        return started[-1]

    yield start
    for bus in started:
        await bus.close()


async def answers(bus, subject="echo"):
    async def echoed():
        try:
            return await bus.request(subject, b"hello", 1) == b"hello"
        except BusError:
            return False

    await until(echoed, f"a reply on {subject}")


async def test_it_starts_before_the_server_and_outlives_restarts(processes, start_bus, monkeypatch):
    monkeypatch.setattr(nats, "RETRY_SECONDS", 0.001)
    attempts = []
    monkeypatch.setattr(NatsBus, "_log_failure", lambda *arguments: attempts.append(1))
    port = free_port()
    bus = await start_bus(f"127.0.0.1:{port}")
    await until(lambda: len(attempts) > 100, "more attempts than the library's default allows")
    for _ in range(2):
        with pytest.raises(BusError):
            await bus.publish("echo", b"never buffered")
        server = processes.nats(port=port)
        await answers(bus)
        server.kill()
        await until(lambda: not bus.connected, "the loss to be noticed")
    await until(lambda: len(asyncio.all_tasks()) <= 3, "the old connections' tasks to end")


async def test_a_frozen_server_is_noticed_and_costs_bounded_memory(processes, start_bus):
    server = processes.nats()
    bus = await start_bus(server.url)
    await answers(bus)
    server.popen.send_signal(signal.SIGSTOP)
    accepted_bytes = 0
    with pytest.raises(BusError):
        while accepted_bytes < 4 * nats.MAX_UNSENT_BYTES:
            await bus.publish("void", bytes(2**19))
            await asyncio.sleep(0)
            accepted_bytes += 2**19
    await until(lambda: not bus.connected, "the silence to be noticed")
    server.popen.send_signal(signal.SIGCONT)
    await answers(bus)


async def test_a_password_logs_in_and_is_never_logged(processes, start_bus, caplog):
    caplog.set_level(logging.DEBUG)
    server = processes.nats("--user", "kv", "--pass", PASSWORD)
    address = f"127.0.0.1:{server.port}"
    await answers(await start_bus(address, "kv", PASSWORD))
    await answers(await start_bus(f"nats://kv:s3cret%2Fwith%3Aodd%40signs@{address}"))
    refused = await start_bus(f"nats://kv:s3cret-but-wrong@{address}")
    await until(lambda: "Authorization Violation" in caplog.text, "the cause in the log")
    assert not refused.connected
    assert "s3cret" not in caplog.text


def certificate(folder, name):
    files = folder / f"{name}.pem", folder / f"{name}.key"
    find_program("openssl", "sudo apt-get install openssl")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    options = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    arguments = [*command.split(), *options.split(), "-out", files[0], "-keyout", files[1]]
    subprocess.run(arguments, check=True, capture_output=True)
    return files


async def test_tls_checks_both_sides(processes, start_bus, tmp_path, caplog):
    server_pem, server_key = certificate(tmp_path, "server")
    client_pem, client_key = certificate(tmp_path, "client")
    server = processes.nats(
        "--tlsverify", "--tlscert", server_pem, "--tlskey", server_key, "--tlscacert", client_pem
    )
    ours = {"certificate": client_pem, "key": client_key}
    await answers(await start_bus(server.url, ca=server_pem, **ours))
    distrustful = await start_bus(server.url, ca=client_pem, **ours)
    await until(lambda: "certificate verify failed" in caplog.text, "the cause in the log")
    assert not distrustful.connected


async def test_a_server_that_waits_for_the_handshake(processes, start_bus, tmp_path):
    """Debian's server is too old for `handshake_first`, so a TLS front stands before it."""
    pem, key = certificate(tmp_path, "server")
    context, port = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), processes.nats().port
    context.load_cert_chain(pem, key)

    async def pipe(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(65_536):
                writer.write(data)

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        greeting = await answers.readline()
        writer.write(greeting.replace(b"{", b'{"tls_required":true,', 1))
        await asyncio.gather(pipe(reader, requests), pipe(answers, writer), return_exceptions=True)

    with contextlib.closing(await asyncio.start_server(relay, "127.0.0.1", ssl=context)) as front:
        url = f"tls://127.0.0.1:{front.sockets[0].getsockname()[1]}"
        await answers(await start_bus(url, ca=pem, tls_first=True))


async def test_tls_that_was_asked_for_is_never_done_without(processes, start_bus, caplog):
    bus = await start_bus(f"tls://127.0.0.1:{processes.nats().port}")
    await until(lambda: "secure connection" in caplog.text, "the cause in the log")
    assert not bus.connected


class NKey:
    PREFIXES = {"operator": 14 << 3, "account": 0, "user": 20 << 3}  # noqa: RUF012
    SEED_PREFIX = 18 << 3

    def __init__(self, kind):
        self.kind, self.key, prefix = kind, nacl.signing.SigningKey.generate(), self.PREFIXES[kind]
        self.public = self._text(bytes([prefix]) + bytes(self.key.verify_key))
        seed_prefix = bytes([self.SEED_PREFIX | prefix >> 5, (prefix & 31) << 3])
        self.seed = self._text(seed_prefix + bytes(self.key))

    @staticmethod
    def _text(raw):
        checksum = binascii.crc_hqx(raw, 0).to_bytes(2, "little")
        return base64.b32encode(raw + checksum).decode().rstrip("=")

    def issue(self, subject, **claims):
        def encode(raw):
            return base64.urlsafe_b64encode(raw).decode().rstrip("=")

        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        body = {"iat": int(time.time()), "iss": self.public, "sub": subject.public}
        body["nats"] = {"type": subject.kind, "version": 2, **claims}
        signed = ".".join(encode(json.dumps(part).encode()) for part in (header, body))
        return f"{signed}.{encode(self.key.sign(signed.encode()).signature)}"


async def test_a_credentials_file_saved_on_windows_logs_in(processes, start_bus, tmp_path):
    operator, account, user = NKey("operator"), NKey("account"), NKey("user")
    unlimited = {"subs": -1, "data": -1, "payload": -1}
    account_jwt = operator.issue(account, limits={**unlimited, "conn": -1})
    (tmp_path / "nats.conf").write_text(
        f'operator: "{operator.issue(operator)}"\nresolver: MEMORY\n'
        f'resolver_preload: {{ {account.public}: "{account_jwt}" }}\n'
    )
    (tmp_path / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{account.issue(user, **unlimited)}\n"
        f"------END NATS USER JWT------\n\n-----BEGIN USER NKEY SEED-----\n{user.seed}\n"
        "------END USER NKEY SEED------\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    server = processes.nats("-c", tmp_path / "nats.conf")
    await answers(await start_bus(server.url, credentials=tmp_path / "user.creds"))


async def test_a_cluster_of_three_survives_losing_any_one(processes, start_bus):
    routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(3)]
    servers = [
        processes.nats("--cluster_name", "c", "--cluster", route, "--routes", ",".join(routes))
        for route in routes
    ]
    urls = ",".join(server.url for server in servers)
    asking, answering = await start_bus(urls), await start_bus(urls)
    await answering.serve("across", bytes)
    for server in servers:
        await answers(asking, "across")
        server.kill()
        await answers(asking, "across")
        server.start()


async def test_several_times_the_pending_limit_at_an_easy_pace_drops_nothing(
    processes, start_bus, monkeypatch
):
    monkeypatch.setattr(nats, "MAX_UNREAD_BYTES", 2**20)
    bus, sizes = await start_bus(processes.nats().url), []
    await bus.subscribe("data", lambda payload: sizes.append(len(payload)))
    await answers(bus)
    for _ in range(40):
        for _ in range(16):
            await bus.publish("data", bytes(2**14))
        await answers(bus)
    await until(lambda: sum(sizes) == 10 * 2**20, "every byte")
    assert bus.dropped_messages == 0


async def test_an_overflowing_subscription_counts_what_it_drops(processes, start_bus, monkeypatch):
    monkeypatch.setattr(nats, "MAX_UNREAD_MESSAGES", 10)
    bus, seen = await start_bus(processes.nats().url), []
    await bus.subscribe("data", seen.append)
    await answers(bus)
    for _ in range(2000):
        await bus.publish("data", b"x")
    await until(lambda: len(seen) + bus.dropped_messages == 2000, "every message to be counted")
    assert bus.dropped_messages > 0


async def test_a_router_repairs_what_its_overflowing_subscription_dropped(
    processes, start_bus, monkeypatch
):
    monkeypatch.setattr(nats, "MAX_UNREAD_MESSAGES", 10)
    server, subjects = processes.nats(), Subjects("p")
    sending, receiving = await start_bus(server.url), await start_bus(server.url)
    wired, core = Wired(), Pool(0).core
    link, fleet = BusLink(receiving, "p", core, shares_load=False), core.fleet
    await link.start()
    await sending.serve(
        subjects.snapshot("w"), lambda payload: wired.core.answer_snapshot(payload, wired.now)
    )
    for bus in (sending, receiving):
        await answers(bus)

    async def send_news():
        news, wired.sent = wired.sent, []
        for message in news:
            await sending.publish(subjects.worker("w"), wire.encode(message))

    async def has_all(blocks):
        wired.advance(wire.HEARTBEAT_SECONDS)
        await send_news()
        link.fetch_snapshots(time.monotonic())
        target = fleet.target("w", 0)
        return target and target.is_synced and target.copy.block_count() == blocks

    await until(lambda: has_all(0), "the first snapshot")
    for number in range(500):
        wired.publish(stored([number], [number] * 4), wait=0.05)
    await send_news()
    await until(lambda: has_all(500), "the index to be repaired")
    assert receiving.dropped_messages > 0
    assert fleet.metrics.registry.get_sample_value("kvroute_resyncs_total", {"reason": "gap"})
    await link.close()


@pytest.mark.parametrize(
    ("backlogs", "other_work_turns", "longest_runs"),
    [(1, 0, {1}), (1, 10, {10}), (3, 0, range(1, 10))],
)
async def test_backlogs_and_other_work_take_turns_of_like_length(
    processes, start_bus, monkeypatch, backlogs, other_work_turns, longest_runs
):
    bus, order, clock = await start_bus(processes.nats().url), [], [time.monotonic()]
    monkeypatch.setattr(nats, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def other_work():
        order.append("other work")
        clock[0] += other_work_turns * nats.TURN_SECONDS

    def handle(payload):
        if order[-1:] != ["message"]:
            asyncio.get_running_loop().call_soon(other_work)
        order.append("message")
        clock[0] += 1.001 * nats.TURN_SECONDS

    for _ in range(backlogs):
        await bus.subscribe("data", handle)
    await answers(bus)
    for _ in range(100):
        await bus.publish("data", b"x")
    await until(lambda: order.count("message") == 100 * backlogs, "every message")
    assert max(len(list(run)) for _, run in groupby(order)) in longest_runs


SUBSCRIBER = """
import asyncio, sys
from kvroute_common.bus.nats import NatsBus
from kvroute_common.bus.settings import parse_servers

async def main():
    bus = NatsBus(parse_servers(sys.argv[1]))
    await bus.subscribe("data", len)
    await bus.serve("paused.echo", bytes)
    await bus.serve("paused.dropped", lambda _: b"%d" % bus.dropped_messages)
    await bus.start()
    await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_a_paused_process_that_the_server_cuts_off_counts_the_loss_and_returns(
    processes, start_bus, tmp_path
):
    (tmp_path / "nats.conf").write_text('write_deadline: "3500ms"\n')
    server = processes.nats("-c", tmp_path / "nats.conf")
    paused = processes.spawn("paused", [sys.executable, "-c", SUBSCRIBER, server.url])
    bus = await start_bus(server.url)
    await answers(bus, "paused.echo")
    paused.popen.send_signal(signal.SIGSTOP)

    async def cut_off():
        try:
            await bus.publish("data", bytes(2**18))
            await bus.request("paused.echo", b"", 0.05)
        except BusError as error:
            return "no responders" in str(error)

    await until(cut_off, "the server to give up on the subscriber")
    paused.popen.send_signal(signal.SIGCONT)
    await answers(bus, "paused.echo")
    assert int(await bus.request("paused.dropped", b"", 10)) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--nats", "nats://kv:s3cret@host:port"], "address 1"),
        (["--nats", "nats://a,http://kv:s3cret@b"], "address 2"),
        (["--nats", " , "], "names no server"),
        (["--nats-password", "s3cret"], "go together"),
        (["--nats-creds", __file__], "does not hold a user JWT"),
        (["--nats-ca", __file__], "cannot load --nats-ca"),
        (["--nats-cert", __file__], "cannot load --nats-cert"),
        (["--nats-key", __file__], "needs --nats-cert"),
    ],
)
def test_bad_flags_name_the_cause_and_no_secret(arguments, cause):
    command = click.command("join")(nats_options(lambda bus: None))
    error = CliRunner().invoke(command, arguments).exception
    assert isinstance(error, UserError)
    assert cause in str(error)
    assert "s3cret" not in str(error)
