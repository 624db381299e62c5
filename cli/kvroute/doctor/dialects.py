"""One class per engine: what to ask it, and which of its flags mends each problem."""

import json
from typing import Any

from prometheus_client.samples import Sample

from kvroute.doctor.client import Client
from kvroute.doctor.events import Publisher
from kvroute.doctor.findings import Finding
from kvroute_common.engines import SGLANG, TRTLLM, VLLM, EngineFacts
from kvroute_common.wire import Engine


class Dialect:
    facts: EngineFacts
    load_gauge: str
    metrics_advice: str
    report_advice: str
    caching_advice: str

    def __init__(self, client: Client) -> None:
        self.client = client

    async def tokenizer(self, model: dict[str, Any]) -> str:
        """Where the engine loaded its own from."""
        return str(model.get("root") or model["id"])

    async def publisher(self) -> Publisher | None:
        """None for releases that do not tell."""
        return None

    async def metrics(self) -> list[Sample]:
        return await self.client.metrics()

    def block_size(self, metrics: list[Sample]) -> int:
        """0 if it does not tell."""
        return 0

    def load(self, metrics: list[Sample]) -> Finding:
        if any(sample.name == self.load_gauge for sample in metrics):
            return Finding("ok", "load", "The engine reports its load.")
        return Finding("problem", "load", f"/metrics has no load figures. {self.metrics_advice}")


def _is_wildcard(endpoint: str) -> bool:
    return "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://")


class Vllm(Dialect):
    facts = VLLM
    load_gauge = "vllm:num_requests_running"
    metrics_advice = "Remove --disable-log-stats."
    report_advice = "Add --enable-prompt-tokens-details."
    caching_advice = "Add --enable-prefix-caching."

    async def publisher(self) -> Publisher | None:
        reply = await self.client.call("/kv_event_sources")
        if reply.status != 200:
            return None
        first = reply.fields.get("0") or {}
        endpoint = first["endpoint"] if first.get("enable_kv_cache_events") else ""
        return Publisher(endpoint, _is_wildcard(endpoint))

    def block_size(self, metrics: list[Sample]) -> int:
        configs = (each.labels for each in metrics if each.name == "vllm:cache_config_info")
        sizes = (labels.get("block_size", "") for labels in configs)
        return max((int(size) for size in sizes if size.isdigit()), default=0)


class Sglang(Dialect):
    facts = SGLANG
    load_gauge = "sglang:num_running_reqs"
    metrics_advice = "Add --enable-metrics."
    report_advice = "Add --enable-cache-report."
    caching_advice = "Remove --disable-radix-cache."

    async def tokenizer(self, model: dict[str, Any]) -> str:
        # Its list of models gives only the served name.
        info = (await self.client.call("/server_info")).fields
        source = info.get("tokenizer_path") or info.get("model_path")
        return str(source or await super().tokenizer(model))

    async def publisher(self) -> Publisher | None:
        info = (await self.client.call("/server_info")).fields
        if not (given := info.get("kv_events")):
            return Publisher("", binds=False) if "kv_events" in info else None
        host = given.get("endpoint_host") or "*"
        endpoint = f"tcp://{host}:{given['endpoint_port_base']}"
        binds = json.loads(info.get("kv_events_config") or "{}").get("bind")
        if binds is None:
            binds = _is_wildcard(endpoint) or host == "0.0.0.0"
        return Publisher(endpoint, binds)


class Trtllm(Dialect):
    facts = TRTLLM
    report_advice = "Only newer releases report them."
    caching_advice = "Set kv_cache_config.enable_block_reuse."

    async def metrics(self) -> list[Sample]:
        return []

    def load(self, metrics: list[Sample]) -> Finding:
        return Finding("unknown", "load", "Not read, since reading takes it from the sidecar.")


DIALECTS: dict[Engine, type[Dialect]] = {each.facts.name: each for each in (Vllm, Sglang, Trtllm)}
