"""One OpenTelemetry span for each request. Imported only when an endpoint is set."""

from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_EXPORT_TIMEOUT_SECONDS = 3
_propagator = TraceContextTextMapPropagator()


class RequestSpan:
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        carrier: dict[str, str] = {}
        _propagator.inject(carrier, trace.set_span_in_context(span))
        # Makes the engine's span a child of this one.
        self.traceparent = carrier.get("traceparent", "")

    def end(self, status: int, failed: bool, details: Mapping[str, str | int | float]) -> None:
        self._span.set_attribute("http.response.status_code", status)
        self._span.set_attributes({f"kvroute.{name}": value for name, value in details.items()})
        if failed:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Tracing:
    def __init__(self, endpoint: str) -> None:
        # The OTEL_* variables may rename the service, add attributes and choose a sampler.
        named = Resource.create({"service.name": "kvroute-router"})
        self._provider = TracerProvider(resource=named.merge(OTELResourceDetector().detect()))
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        exporter = OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("kvroute")

    def start(self, method: str, route: str, headers: Mapping[str, str]) -> RequestSpan:
        span = self._tracer.start_span(
            f"{method} {route}",
            context=_propagator.extract(headers),
            kind=trace.SpanKind.SERVER,
            attributes={"http.request.method": method, "http.route": route},
        )
        return RequestSpan(span)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()
