import time

import pytest

from kvroute_common.engine_keys import REPORT_SECONDS, EngineKeys
from kvroute_common.errors import UserError
from kvroute_sidecar.poller import EngineClient
from support.scripted import ScriptedEngine


async def test_a_client_follows_its_engine_from_key_to_key(tmp_path):
    async def guards(call):
        call.reply(b"{}", 200 if call.headers["authorization"] == f"Bearer {wanted}" else 401)

    (path := tmp_path / "keys").write_text("old\n")
    engine, keys = await ScriptedEngine(guards).start(), EngineKeys(path=path)
    client = EngineClient(engine.url, keys)
    # The engine's key, the file, and how many calls the first request then takes.
    steps = [("old", "old", 1), ("old", "new", 1), ("new", "new", 2), ("old", "new", 2)]
    for wanted, text, calls in steps:
        path.write_text(text)
        engine.calls.clear()
        assert [(await client.request("GET", "/"))[0] for _ in "ab"] == [200, 200], wanted
        assert len(engine.calls) == calls + 1
    assert keys.refusing_engine(time.monotonic()) is None
    wanted = "unknown"
    assert (await client.request("GET", "/"))[0] == 401
    assert keys.refusing_engine(time.monotonic()) == engine.url.removeprefix("http://")
    assert keys.refusing_engine(time.monotonic() + REPORT_SECONDS) is None
    await client.close()
    await engine.close()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_come_from_a_file_or_a_mounted_secret(tmp_path, encoding):
    (tmp_path / "..2026").mkdir()
    (tmp_path / "a").write_bytes("# since May\r\n\r\n #new key \r\n".encode(encoding))
    (tmp_path / "b").write_text("old")
    keys = EngineKeys(path=tmp_path)
    assert (keys.first("e"), keys.another("e", ["#new key"])) == ("#new key", "old")
    assert (keys.first("e"), keys.first("other")) == ("old", "#new key")
    assert EngineKeys(path=tmp_path / "a").another("e", ["#new key"]) is None


def test_a_file_without_a_key_stops_the_start(tmp_path):
    (tmp_path / "empty").write_text("# none\n")
    with pytest.raises(UserError, match="it has no key"):
        EngineKeys(path=tmp_path / "empty")
