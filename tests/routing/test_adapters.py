"""Where a request goes while its adapter comes, changes or is left for an engine to find."""

import asyncio

import pytest

from kvroute_router.models.adapters import follow_adapters
from kvroute_router.routing.waiting import ADAPTER_WAIT_SECONDS
from support.pool import Pool, tokens
from support.waiting import until


def report(sidecar, **traits):
    sidecar.traits |= traits
    sidecar.beat()


def test_a_request_waits_for_the_first_worker_to_load_its_adapter():
    pool = Pool(workers=0, core={"adapters": ["sql"]})
    _, second = (pool.add(name, pending_adapters=("sql",)) for name in ("first", "second"))
    routed = pool.submit(tokens(64), model="sql")
    assert routed.entry is not None
    report(second, pending_adapters=(), adapters=("sql",))
    pool.advance(0.1)
    assert routed.lease.worker.id == "second"
    report(second, pending_adapters=("sql",), adapters=())
    late = pool.submit(tokens(64), model="sql")
    pool.advance(ADAPTER_WAIT_SECONDS + 1)
    assert late.refusal.status == 503


@pytest.mark.parametrize(
    ("engine", "is_sent"), [("vllm", True), ("sglang", False), ("trtllm", False)]
)
def test_an_adapter_that_no_worker_lists_goes_to_an_engine_that_may_find_it(engine, is_sent):
    pool = Pool(workers=0, core={"adapters": ["lazy"]})
    pool.add("w", engine=engine)
    assert (pool.submit(tokens(64), model="lazy").lease is not None) == is_sent
    assert pool.submit(tokens(64), model="unnamed").refusal.status == 404


def test_an_adapter_whose_worker_is_down_goes_to_no_other():
    pool = Pool(workers=1, core={"adapters": ["sql"]})
    pool.add("holder", adapters=("sql",), state="unhealthy")
    assert pool.submit(tokens(64), model="sql").refusal.status == 503


async def test_a_router_knows_the_names_in_the_adapters_file(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("kvroute_router.models.adapters.INTERVAL_SECONDS", 0.01)
    fleet, file = Pool(workers=0, core={"models": ["m"]}).fleet, tmp_path / "adapters.yaml"
    following = asyncio.create_task(follow_adapters(fleet, file, ["flag"]))
    file.write_text("- {name: sql, path: a}")
    await until(lambda: list(fleet.model_names) == ["m", "flag", "sql"], "the adapter")
    file.write_text("- {name: sql}")
    await until(lambda: "path" in caplog.text, "a warning")
    assert "sql" in fleet.model_names
    file.unlink()
    await until(lambda: list(fleet.model_names) == ["m", "flag"], "it to go")
    following.cancel()
