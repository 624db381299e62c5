"""Routes, limits, keys and TLS."""

import json
import ssl
import subprocess
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from kvroute_common.errors import UserError
from kvroute_router.base.limits import MAX_MESSAGES
from kvroute_router.proxy import credentials
from kvroute_router.proxy.options import proxy_options
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.requests.keys import ApiKeys, Identity
from support.processes import find_program
from support.proxied import CHAT, HELLO, STREAM, raw_post
from support.scripted import DONE, answer
from support.waiting import until


def refusal(reply):
    """The status and code of a raw reply, which must have OpenAI's shape."""
    head, _, body = reply.partition(b"\r\n\r\n")
    error = json.loads(body)["error"]
    assert error.keys() == {"message", "type", "code"}
    return int(head.split()[1]), error["code"]


def with_header(line):
    return raw_post(HELLO, headers=b"connection: close\r\n%b\r\n" % line)


BAD_REQUESTS = {
    "empty": (raw_post(b""), 400, "invalid_json"),
    "cut short": (raw_post(b'{"model": '), 400, "invalid_json"),
    "an array": (raw_post(b"[]"), 400, "invalid_json"),
    "not utf-8": (raw_post(b'{"a":"\xff"}'), 400, "invalid_json"),
    "deep": (raw_post(b'{"a":' + b"[" * 50_000), 400, "json_too_deep"),
    "model not text": (raw_post({"model": ["m"]}), 400, "invalid_field"),
    "unknown model": (raw_post({**HELLO, "model": "x"}), 404, "model_not_found"),
    "messages": (raw_post({"messages": [0] * (MAX_MESSAGES + 1)}), 400, "too_many_messages"),
    "prompts": (raw_post({"prompt": [""] * 3000}, "/v1/completions"), 400, "too_many_prompts"),
    "large": (raw_post(b" " * 100_001), 413, "body_too_large"),
    "priority": (with_header(b"x-kvroute-priority: 1e99"), 400, "invalid_header"),
    "expected": (with_header(b"x-kvroute-expected-tokens: -1"), 400, "invalid_header"),
    "tenant": (with_header(b"x-kvroute-tenant: " + b"t" * 300), 400, "invalid_header"),
    "compressed": (with_header(b"content-encoding: gzip"), 415, "unsupported_encoding"),
    "long header": (with_header(b"a: " + b"b" * 20_000), 431, "headers_too_large"),
    "many headers": (with_header(b"a: b\r\n" * 200 + b"a: b"), 431, "headers_too_large"),
    "two lengths": (with_header(b"transfer-encoding: chunked"), 400, "invalid_http"),
    "not http": (b"\x16\x03\x01 secret\r\n\r\n", 400, "invalid_http"),
    "method": (raw_post(HELLO).replace(b"POST", b"PUT"), 405, "method_not_allowed"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
async def test_a_bad_request_is_refused_with_its_cause(proxy, caplog, name):
    await proxy.start(answer, max_body_bytes=100_000)
    request, status, code = BAD_REQUESTS[name]
    assert refusal(await proxy.exchange(request)) == (status, code)
    assert proxy.engines[0].calls == []
    assert "secret" not in caplog.text
    assert (await proxy.post(HELLO)).status == 200


async def test_an_empty_pool_says_when_to_come_back(proxy):
    await proxy.start()
    response = await proxy.post(HELLO)
    assert (response.status, response.headers["retry-after"]) == (503, "1")
    assert await proxy.outcomes() == {"failed": 1}


async def test_no_spelling_reaches_another_route_of_the_engine(proxy):
    await proxy.start(answer)
    for path in (
        *("/reset_prefix_cache", "/metrics", "/v1/load_lora_adapter", "/V1/completions"),
        *(f"{CHAT}/../../../sleep", f"{CHAT}/%2e%2e/x", f"{CHAT}/", f"{CHAT};x", f"/{CHAT}"),
        *("/v1%2fcompletions", "/v1/./completions", "/v1/responses/resp_1/../../../sleep"),
        *("/v1/responses/resp_%2f..%2fsleep/cancel", "/v1/responses/../cancel"),
        f"{proxy.engines[0].url}/sleep",
    ):
        assert refusal(await proxy.exchange(raw_post(HELLO, path))) == (404, "unknown_route"), path
    assert proxy.engines[0].calls == []


async def test_a_body_of_unknown_length_is_cut_off_at_the_limit(proxy):
    await proxy.start(answer, max_body_bytes=1000)
    assert (await proxy.post(b" " * 1001, chunked=True)).status == 413
    assert (await proxy.post(json.dumps(HELLO).encode().ljust(1000), chunked=True)).status == 200


@pytest.mark.parametrize("sent_bytes", [20, -5], ids=["head", "body"])
async def test_a_slow_upload_is_refused(proxy, sent_bytes):
    await proxy.start(answer, upload_timeout_seconds=0.01)
    assert refusal(await proxy.exchange(raw_post(HELLO)[:sent_bytes])) == (408, "upload_timeout")
    behind_another = await proxy.exchange(raw_post(HELLO, headers=b"") + raw_post(HELLO)[:-5])
    assert b"upload_timeout" in behind_another
    assert await proxy.exchange(b"") == b""
    assert proxy.metric("refusals_total", code="upload_timeout") == 2


async def test_connections_beyond_the_limit_are_refused_until_one_closes(proxy):
    await proxy.start(answer, max_connections=2)
    (_, first), _ = await proxy.connect(), await proxy.connect()
    assert refusal(await proxy.exchange(b"")) == (503, "too_many_connections")
    reader, writer = await proxy.connect()
    writer.write(raw_post({**HELLO, "padding": "x" * 3_000_000}))
    await writer.drain()
    assert refusal(await reader.read()) == (503, "too_many_connections")
    first.close()

    async def served():
        return (await proxy.post(HELLO)).status == 200

    await until(served, "room for a connection")


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "RELOAD_SECONDS", 0.01)
    path = tmp_path / "keys"
    path.write_text("plain\ngold tenant=acme priority=7 salt=pepper\n")
    return path


def bearer(key):
    return {"headers": {"Authorization": f"Bearer {key}"}}


async def test_with_keys_on_only_their_holders_get_in(proxy, keys_file):
    await proxy.start(answer, api_keys_file=keys_file)
    for options in ({}, bearer(""), bearer("plai"), bearer("plainer"), bearer("tenant=acme")):
        assert (await proxy.post(HELLO, **options)).status == 401
    assert (await proxy.http.get("/v1/models")).status == 401
    assert (await proxy.post(HELLO, **bearer("plain"))).status == 200
    assert (await proxy.post(HELLO, headers={"x-api-key": "plain"})).status == 200
    assert not any("plain" in str(call.headers) for call in proxy.engines[0].calls)


async def test_tenant_priority_and_salt_come_from_the_key(proxy, keys_file, monkeypatch):
    await proxy.start(answer, api_keys_file=keys_file, engine_api_key="inner")
    routes, submit = [], proxy.core.submit
    monkeypatch.setattr(proxy.core, "submit", lambda r, *a: routes.append(r) or submit(r, *a))
    claims = {"x-kvroute-tenant": "other", "x-kvroute-priority": "99", "x-api-key": "gold"}
    await proxy.post(HELLO, headers=claims)
    await proxy.post({**HELLO, "cache_salt": "mine"}, headers=claims)
    calls = proxy.engines[0].calls
    assert [(route.tenant, route.priority) for route in routes] == [("acme", 7)] * 2
    assert [route.cache_salt for route in routes] == [call.json["cache_salt"] for call in calls]
    assert routes[0].cache_salt == "pepper"
    assert routes[1].cache_salt not in ("pepper", "mine")
    assert calls[0].headers.getall("authorization") == ["Bearer inner"]


async def test_a_key_is_revoked_even_if_another_line_is_bad(proxy, keys_file, caplog):
    await proxy.start(answer, api_keys_file=keys_file)
    health = proxy.server.credentials.health

    async def statuses():
        return [(await proxy.post(HELLO, **bearer(k))).status for k in ("new", "plain", "hush-1")]

    keys_file.write_bytes(b"new # caf\xe9\nhush-1 hush-2\n")
    await until(lambda: health().reason == "BadKeyLines", "the reload")
    assert await statuses() == [200, 401, 401]
    assert "line 2" in health().message
    assert "line 2" in caplog.text
    keys_file.unlink()
    await until(lambda: health().reason == "ReloadFailed", "the file to be missed")
    assert await statuses() == [200, 401, 401]
    keys_file.write_text("plain")
    await until(lambda: health().ok, "the mended file")
    assert await statuses() == [401, 200, 401]
    assert "hush" not in caplog.text


async def test_each_engine_gets_the_key_that_it_takes(proxy, keys_file):
    def wants(key):
        async def script(call):
            if call.headers.getall("authorization") == [f"Bearer {key}"]:
                return await answer(call)
            return call.reply({"error": "Unauthorized"}, 401)

        return script

    keys_file.write_text("old")
    await proxy.start(
        wants("old"), engine_api_key_file=keys_file, policy="round-robin", max_retries=0
    )
    await proxy.add(wants("new"))
    keys_file.write_text("new")
    for body in (STREAM, HELLO) * 4:
        assert b"Hello" in (await proxy.post(body, **bearer("own"))).data
    assert [len(engine.calls) for engine in proxy.engines] == [5, 5]
    assert proxy.server.credentials.health().ok


async def test_an_engine_that_takes_no_key_is_passed_over_and_reported(proxy):
    async def refuses(call):
        call.reply({"error": "Unauthorized"}, 401)

    await proxy.start(refuses, answer, engine_api_key="hush")
    assert (await proxy.post(HELLO)).status == 200
    health = proxy.server.credentials.health()
    assert (health.reason, "hush" in health.message) == ("EngineKeyRefused", False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_key_files_read_the_same_however_they_were_saved(encoding, line_end):
    lines = ["a=b==", "# retired", "", " c\ttenant=é  priority=-3 # a note "]
    keys = ApiKeys(line_end.join(lines).encode(encoding))
    assert (len(keys), keys.identify("c")) == (2, Identity("é", -3))
    assert keys.identify("a=b==").tenant.startswith("key-")


BAD_ATTRIBUTES = ["priority=high", "colour=red", "salt=", "rpm=0", "tpm=1e6", "models=a, b"]


@pytest.mark.parametrize("line", [*(f"k {text}" for text in BAD_ATTRIBUTES), "a tenant=b", "\xff"])
def test_a_bad_line_is_left_out_and_named(line):
    keys = ApiKeys(f"a tenant=a\n{line}\nb".encode("latin-1"))
    assert (len(keys), keys.identify("a").tenant) == (2, "a")
    assert [problem[:7] for problem in keys.problems] == ["line 2:"]


async def test_only_a_file_with_nothing_usable_stops_the_start(proxy, keys_file):
    keys_file.write_text("k colour=red")
    for path, cause in ((keys_file, "line 1"), (Path("/dev/zero"), "not a regular file")):
        with pytest.raises(UserError, match=cause):
            await proxy.start(api_keys_file=path)
    keys_file.write_text("k colour=red\ngood")
    await proxy.start(answer, api_keys_file=keys_file)
    assert (await proxy.post(HELLO, **bearer("good"))).status == 200


def make_certificate(folder):
    """One file that holds a key and its self-signed certificate."""
    command = [find_program("openssl", "sudo apt-get install openssl"), "req", "-x509", "-nodes"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    path = folder / "both.pem"
    path.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return path


async def test_tls_is_served_and_a_renewed_certificate_taken_up(proxy, tmp_path, keys_file, caplog):
    caplog.set_level("INFO")
    await proxy.start(answer, tls_cert=(pem := make_certificate(tmp_path)))
    for _ in range(2):
        response = await proxy.post(STREAM, ssl=ssl.create_default_context(cafile=pem))
        assert response.data.endswith(DONE)
        caplog.clear()
        make_certificate(tmp_path)
        await until(lambda: "reloaded the certificate" in caplog.text, "the reload")


@pytest.mark.parametrize("is_trusted", [True, False])
async def test_an_engine_may_speak_tls_if_its_certificate_is_trusted(proxy, tmp_path, is_trusted):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem := make_certificate(tmp_path))
    await proxy.start(engine_ca=pem if is_trusted else None)
    await proxy.add(tls=tls)
    for _ in range(2):
        assert (DONE if is_trusted else b"TLS handshake") in (await proxy.post(STREAM)).data


async def test_a_file_that_is_no_certificate_stops_the_start(proxy, keys_file):
    with pytest.raises(UserError, match="expected a PEM certificate"):
        await proxy.start(tls_cert=keys_file)


def test_flags_become_settings_and_nonsense_is_refused():
    @click.command()
    @proxy_options
    def command(proxy_settings):
        seen.append(proxy_settings)

    seen, run = [], CliRunner().invoke
    run(command, ["--continue-streams", "--idle-timeout-seconds", "inf"])
    assert seen == [ProxySettings(continue_streams=True, idle_timeout_seconds=float("inf"))]
    for flags in ("--drain-seconds=nan", "--max-buffered-bytes=5", f"--tls-key={__file__}"):
        assert run(command, [flags]).exit_code == 2
    assert "http://" in run(command, ["--otlp-endpoint=collector:4318"]).stderr
