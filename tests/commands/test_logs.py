import asyncio
import logging
import os
import re
import shlex

import pytest
from aiohttp import web

from kvroute_common import logs
from kvroute_common.log_writer import LogWriter
from kvroute_common.serving import listen


def record(message, **fields):
    return logging.makeLogRecord({"msg": message, "levelname": "INFO", "fields": fields})


@pytest.mark.parametrize("is_blocking", [True, False])
def test_an_unread_log_stops_nobody_and_accounts_for_every_line(is_blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    writer = LogWriter(writing, max_waiting_bytes=100_000)
    for number in range(5000):
        writer.handle(record(f"{number} {'x' * 100}"))
    kept, dropped = [], 0
    with open(reading) as lines:
        while len(kept) + dropped < 5000:
            if notice := re.match(r"dropped (\d+) log lines", line := lines.readline()):
                dropped += int(notice[1])
            else:
                kept.append(int(line.split()[0]))
    writer.close()
    os.close(writing)
    assert dropped > 1000
    assert kept[:900] == list(range(900))
    assert kept == sorted(kept)


@pytest.mark.parametrize("tenant", ["a status=200 worker=evil", 'a" status="200', "a=b", "a\\", ""])
def test_a_value_cannot_pass_for_other_fields(tenant):
    line = logs.TextFormatter().format(record("request", status=404, tenant=f"{tenant} ."))
    assert shlex.split(line)[3:] == ["status=404", f"tenant={tenant} ."]


@pytest.mark.parametrize(
    "line", [b"Authorization: Bearer hush\x01", b"hush", b"a: " + b"hush" * 9999], ids=len
)
async def test_a_malformed_request_is_not_quoted_in_the_log(capfd, monkeypatch, line):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    logs.configure("debug", "text")
    runner = web.AppRunner(web.Application(), access_log=None)
    reader, writer = await asyncio.open_connection(
        "127.0.0.1", await listen(runner, "127.0.0.1", 0)
    )
    writer.write(b"GET / HTTP/1.1\r\nhost: x\r\n%b\r\n\r\n" % line)
    assert b" 400 " in await reader.readline()
    writer.close()
    await runner.cleanup()
    logs.flush()
    logged = capfd.readouterr().err
    assert "Error handling request" in logged
    assert "hush" not in logged
