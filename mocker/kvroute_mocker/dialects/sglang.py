"""SGLang 1.0.1, with metrics and cache reports on, and a passive health check."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Annotated, ClassVar

import msgspec
from aiohttp import web
from prometheus_client.metrics_core import Metric

from kvroute_common.wire import Tier
from kvroute_mocker.adapters import Adapter
from kvroute_mocker.api.call import CHAT, COMPLETIONS, RESPONSES, Call
from kvroute_mocker.api.replies import constant, json_response
from kvroute_mocker.config import SGLANG_BOOTSTRAP_PORT, MockerConfig
from kvroute_mocker.core import Stored
from kvroute_mocker.dialects.base import Dialect, Export, NullFields, Port, TokenIds, nulls
from kvroute_mocker.errors import ApiError, Json, convert
from kvroute_mocker.generation import Generation
from kvroute_mocker.metrics import per_rank
from kvroute_mocker.publisher import Publisher
from kvroute_mocker.transfer import Source, failed

VERSION = "1.0.1"
Room = Annotated[int, msgspec.Meta(ge=0)]


class _Fields(msgspec.Struct):
    input_ids: TokenIds | None = None
    return_prompt_token_ids: bool | None = False
    lora_path: str | None = None
    routed_dp_rank: int | None = None
    disagg_prefill_dp_rank: int | None = None
    # A batch of prompts may give one of each per prompt.
    bootstrap_host: str | list[str] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: Room | list[Room] | None = None

    def __post_init__(self) -> None:
        for name in ("bootstrap_host", "bootstrap_port", "bootstrap_room"):
            if isinstance(values := getattr(self, name), list):
                setattr(self, name, values[0] if values else None)


def _fields(call: Call) -> _Fields:
    if call.path in (CHAT, COMPLETIONS):
        return convert(call.body, _Fields)
    # The other routes' schemas have only the fields for ranks and hand-offs.
    return convert(call.body | nulls("input_ids lora_path return_prompt_token_ids"), _Fields)


def _tcp_port(address: str | None) -> int | None:
    return int(address.rpartition(":")[2]) if address and address.startswith("tcp://") else None


class Sglang(Dialect):
    version = VERSION
    media: ClassVar = {Tier.DEVICE: "GPU", Tier.HOST: "CPU_PINNED"}
    null_fields: ClassVar = {
        CHAT: NullFields(
            message=nulls("reasoning_content tool_calls"), chunk_choice=nulls("matched_stop")
        ),
        COMPLETIONS: NullFields(chunk_choice=nulls("matched_stop")),
    }
    stop_string_field = "matched_stop"
    health_paths = (*Dialect.health_paths, "/ready")
    tokenize_paths = ("/tokenize", "/v1/tokenize")
    detokenized_field = "text"
    score_paths: ClassVar[Mapping[str, str]] = {
        "/v1/score": "score rows",
        "/v1/rerank": "bare ranking",
        "/v1/classify": "classes",
        "/v1/audio/transcriptions": "transcript",
    }
    drains_on_sigterm = True

    def __init__(self, config: MockerConfig, publisher: Publisher | None) -> None:
        super().__init__(config, publisher)
        # Its radix tree starts with a reset.
        self.driver.reset_cache()

    def routes(self) -> list[web.RouteDef]:
        async def flush(http: web.Request) -> web.Response:
            if self.driver.reset_cache():
                return web.Response(text="Cache flushed.\n")
            return web.Response(text="Flush cache failed.\n", status=400)

        async def models(http: web.Request) -> web.Response:
            return json_response({"object": "list", "data": self.model_cards("sglang")})

        info = self._server_info()
        return [
            web.get("/v1/models", models),
            *(self.adapters.routes("") if self.config.dp_size == 1 else ()),
            constant("/server_info", info),
            constant("/get_server_info", info),
            constant("/model_info", self._model_info()),
            web.get("/v1/loads", self._loads),
            web.get("/metrics", self.exporter.handle),
            web.get("/flush_cache", flush),
            web.post("/flush_cache", flush),
        ]

    def needs_key(self, path: str) -> bool:
        return not path.startswith(("/health", "/ready", "/metrics", "/mocker/"))

    def adapter(self, call: Call) -> Adapter | None:
        """Any model name is served. An adapter is named as `model:adapter`, or in `lora_path`."""
        if call.path == RESPONSES:
            return None
        _, _, name = (call.options.model or "").removeprefix(self.config.model).partition(":")
        return self.known_adapter(name or _fields(call).lora_path)

    def rank(self, call: Call) -> int | None:
        fields, dp_size = _fields(call), self.config.dp_size
        rank = fields.routed_dp_rank
        if (header := call.http.headers.get("X-Data-Parallel-Rank")) is not None:
            try:
                rank = int(header)
            except ValueError:
                raise ApiError(400, "X-Data-Parallel-Rank must be an integer.") from None
        if rank is not None and not 0 <= rank < dp_size:
            raise ApiError(400, f"routed_dp_rank={rank} out of range [0, {dp_size})")
        if self.config.role != "prefill" or not isinstance(fields.bootstrap_room, int):
            return rank
        implied = fields.bootstrap_room % dp_size
        if rank not in (None, implied) and fields.disagg_prefill_dp_rank is None:
            raise failed(f"sent to dp_rank {rank}, but bootstrap_room implies dp_rank {implied}")
        return implied if rank is None else rank

    def given_token_ids(self, call: Call) -> list[int] | None:
        return _fields(call).input_ids if call.path == CHAT else None

    def handoff(self, call: Call) -> Export | Source | None:
        if self.config.role == "both":
            return None
        fields = _fields(call)
        if fields.bootstrap_room is None:
            cause = "Disaggregated request received without bootstrap room id."
            raise ApiError(400, f"Invalid request: {cause}")
        room = str(fields.bootstrap_room)
        if self.config.role == "prefill":
            return Export(room, first_token_only=True, rendezvous=True)
        if not isinstance(fields.bootstrap_host, str):
            raise failed("the request has no bootstrap_host")
        port = fields.bootstrap_port
        port = port if isinstance(port, int) else SGLANG_BOOTSTRAP_PORT
        return Source(fields.bootstrap_host, port, room, fields.disagg_prefill_dp_rank)

    def finish_body(self, call: Call, generation: Generation, body: Json) -> None:
        if _fields(call).return_prompt_token_ids:
            for entry, choice in zip(body["choices"], generation.choices, strict=True):
                entry["prompt_token_ids"] = choice.prompt_token_ids

    def stored_event(self, event: Stored) -> Json:
        generation: Generation = event.request.context.generation
        optional = {"cache_salt": generation.salt, "lora_name": generation.adapter_name}
        return super().stored_event(event) | {k: v for k, v in optional.items() if v}

    def series(self) -> Iterable[Metric]:
        config = self.config
        shared = {
            "model_name": config.model,
            "engine_type": "unified" if config.role == "both" else config.role,
            **dict.fromkeys(("tp_rank", "pp_rank", "moe_ep_rank"), "0"),
        }
        labels = [shared | {"dp_rank": str(rank)} for rank in range(config.dp_size)]
        return per_rank(labels if config.dp_size > 1 else [shared], self._rank_series)

    def _rank_series(self, rank: int) -> dict[str, tuple[str, float | None]]:
        engine, page_size = self.driver.engine, self.config.block_size
        load, scheduler, totals = engine.loads[rank], engine.ranks[rank], self.driver.totals[rank]
        unmet = sum(
            not offer.joined and offer.generation.choices[0].request.rank == rank
            for offer in self.channel.offers.values()
        )
        series = {
            "num_running_reqs": ("Requests in the batch.", load.running_requests),
            "num_queue_reqs": ("Requests in the queue.", load.waiting_requests),
            "token_usage": ("Share of the cache in use.", load.kv_usage),
            "num_used_tokens": ("Tokens in use.", (load.used_blocks or 0) * page_size),
            "max_total_num_tokens": ("The cache's size.", self.config.usable_tokens),
            "page_size": ("Tokens in a page.", page_size),
            "num_pages": ("Pages in the cache.", engine.config.capacity_blocks),
            "cache_hit_rate": ("Hit rate of the latest prefill.", load.prefix_hit_rate),
            "num_retracted_requests_total": ("Preemptions.", load.preemptions),
            "prompt_tokens_total": ("Prompt tokens.", totals.prompt_tokens),
            "cached_tokens_total": ("Prompt tokens found in the cache.", load.prefix_hit_tokens),
            "generation_tokens_total": ("Output tokens.", totals.generated_tokens),
            "num_prefill_bootstrap_queue_reqs": ("Waiting for a decode worker.", unmet),
            "num_prefill_inflight_queue_reqs": ("Being sent.", len(scheduler.held)),
        }
        if host_tokens := engine.config.host_capacity_blocks * page_size:
            held_tokens = len(scheduler.cache.host.blocks) * page_size
            series |= {
                "hicache_host_total_tokens": ("The host tier's size.", host_tokens),
                "hicache_host_used_tokens": ("Tokens in the host tier.", held_tokens),
            }
        if self.config.role == "decode":
            series |= {
                "num_queue_reqs": ("Requests in the queue.", 0),
                "num_decode_prealloc_queue_reqs": ("Waiting for blocks.", len(scheduler.waiting)),
                "num_decode_transfer_queue_reqs": ("Being received.", len(scheduler.receiving)),
            }
        return {f"sglang:{name}": entry for name, entry in series.items()}

    async def _loads(self, http: web.Request) -> web.Response:
        loads = [
            {
                "dp_rank": rank,
                "num_running_reqs": load.running_requests,
                "num_waiting_reqs": load.waiting_requests,
                "num_waiting_uncached_tokens": load.active_prefill_tokens,
                "num_used_tokens": (load.used_blocks or 0) * self.config.block_size,
                "max_total_num_tokens": self.config.usable_tokens,
                "max_running_requests": self.config.max_num_seqs,
                "token_usage": load.kv_usage,
                "cache_hit_rate": load.prefix_hit_rate or 0.0,
            }
            for rank, load in enumerate(self.driver.engine.loads)
        ]
        return json_response(
            {
                "timestamp": datetime.now(UTC).isoformat(),
                "version": VERSION,
                "process_start_time": self.exporter.started_at,
                "loads": loads,
            }
        )

    def _model_info(self) -> Json:
        return {
            "model_path": self.config.tokenizer,
            "tokenizer_path": self.config.tokenizer,
            "served_model_name": self.config.model,
            "disaggregation_mode": "null" if self.config.role == "both" else self.config.role,
        }

    def _server_info(self) -> Json:
        config, publisher = self.config, self.publisher
        events = None
        if publisher and (port := _tcp_port(publisher.events)):
            events = {
                "publisher": "zmq",
                "endpoint_host": publisher.events.removeprefix("tcp://").rpartition(":")[0],
                "endpoint_port_base": port,
                "topic": "",
                "block_size": config.block_size,
                "dp_size": config.dp_size,
            }
            if replay_port := _tcp_port(publisher.replay):
                events["replay_endpoint_port_base"] = replay_port
        return self._model_info() | {
            "version": VERSION,
            "page_size": config.block_size,
            "dp_size": config.dp_size,
            "context_length": config.context_tokens,
            "max_total_num_tokens": config.usable_tokens,
            "enable_metrics": True,
            "enable_cache_report": True,
            "disaggregation_bootstrap_port": self.channel.port or SGLANG_BOOTSTRAP_PORT,
            "kv_events": events,
        }
