import io
import json
import logging

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvroute_common.logs import JsonFormatter
from support.proxied import STREAM
from support.scripted import ScriptedEngine, answer

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


async def dies(call):
    call.die()


async def test_logs_carry_the_request_id_and_nothing_of_the_prompt(proxy, caplog):
    await proxy.start(dies, answer, access_log=True)
    caplog.set_level("INFO")
    handler = logging.StreamHandler(output := io.StringIO())
    handler.setFormatter(JsonFormatter())
    logging.root.addHandler(handler)
    proxy.callback(logging.root.removeHandler, handler)
    await proxy.post(STREAM, headers={"x-request-id": "r-1", "authorization": "Bearer hush"})
    await proxy.outcomes()
    failure, access = map(json.loads, output.getvalue().splitlines())
    assert (failure["request_id"], failure["message"][:9]) == ("r-1", "worker w0")
    expected = {"request_id": "r-1", "status": 200, "outcome": "ok", "worker": "w1", "attempts": 2}
    assert expected.items() <= access.items()
    assert "hello" not in output.getvalue()
    assert "hush" not in output.getvalue()


async def test_a_span_joins_the_clients_trace_and_parents_the_engines(proxy):
    async def collects(call):
        call.reply(b"")

    collector = await ScriptedEngine(collects).start()
    proxy.push_async_callback(collector.close)
    await proxy.start(answer, otlp_endpoint=collector.url)
    await proxy.post(STREAM, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    await proxy.server.close()
    (export,) = collector.calls
    spans = ExportTraceServiceRequest.FromString(export.body).resource_spans[0].scope_spans[0].spans
    (span,) = spans
    assert (export.target, span.trace_id.hex(), span.parent_span_id.hex()) == (
        "/v1/traces",
        TRACE,
        PARENT,
    )
    assert {a.key: a.value.string_value for a in span.attributes}["kvroute.worker"] == "w0"
    sent = proxy.engines[0].calls[0].headers.getall("traceparent")
    assert sent == [f"00-{TRACE}-{span.span_id.hex()}-01"]
