"""What the in-process bus and NATS must do alike."""

import pytest

from kvroute_common.bus import BusError
from kvroute_common.bus.memory import MemoryBus
from kvroute_common.bus.nats import NatsBus
from kvroute_common.bus.settings import parse_servers
from support.waiting import until


@pytest.fixture(params=["memory", "nats"])
async def bus(request, processes):
    if request.param == "memory":
        bus = MemoryBus().connect()
    else:
        bus = NatsBus(parse_servers(processes.nats().url))
    await bus.start()
    await until(lambda: bus.connected, "a connection")
    yield bus
    await bus.close()


async def test_a_wildcard_gets_one_level_in_order(bus):
    seen = []
    await bus.subscribe("pool.worker.*", seen.append)
    await bus.publish("pool.other.a", b"elsewhere")
    await bus.publish("pool.worker.a.b", b"too deep")
    sent = [b"%d" % number for number in range(500)]
    for payload in sent:
        await bus.publish(f"pool.worker.{len(payload)}", payload)
    await until(lambda: len(seen) >= len(sent), "every message")
    assert seen == sent


async def test_a_request_gets_the_handlers_reply(bus):
    await bus.serve("pool.echo", bytes.upper)
    assert await bus.request("pool.echo", b"page", 10) == b"PAGE"
    with pytest.raises(BusError):
        await bus.request("pool.nobody", b"", 10)


async def test_a_failing_handler_does_not_end_its_subscription(bus):
    seen = []
    await bus.subscribe("pool.a", lambda payload: seen.append(int(payload)))
    await bus.publish("pool.a", b"not a number")
    await bus.publish("pool.a", b"7")
    await until(lambda: seen == [7], "the second message")


async def test_an_oversized_message_is_refused_and_the_connection_lives(bus):
    await bus.serve("pool.size", lambda payload: b"%d" % len(payload))
    with pytest.raises(BusError):
        await bus.publish("pool.size", bytes(bus.max_payload + 1))
    assert int(await bus.request("pool.size", bytes(bus.max_payload), 10)) == bus.max_payload


async def test_a_closed_bus_refuses_to_publish(bus):
    await bus.close()
    with pytest.raises(BusError):
        await bus.publish("pool.a", b"")


async def test_closing_a_view_leaves_the_other_users_alone():
    shared, staying, leaving = MemoryBus(), [], []
    view = shared.connect()
    await shared.subscribe("pool.a", staying.append)
    await view.subscribe("pool.a", leaving.append)
    await view.close()
    await shared.close()
    await shared.publish("pool.a", b"x")
    await until(lambda: staying, "the message")
    assert not leaving


async def test_unsubscribing_ends_only_that_handlers_subscription(bus):
    left, stayed = [], []
    await bus.subscribe("pool.news", left.append)
    await bus.subscribe("pool.news", stayed.append)
    await bus.unsubscribe("pool.news", left.append)
    for payload in (b"a", b"b"):
        await bus.publish("pool.news", payload)
    await until(lambda: len(stayed) == 2, "both messages")
    assert not left
