"""vLLM 0.32, with prompt token details on, and NixlConnector in a prefill or decode role."""

import secrets
from collections.abc import Iterable, Mapping
from typing import ClassVar

import msgspec
from aiohttp import web
from prometheus_client import Histogram
from prometheus_client.metrics_core import Metric

from kvroute_common.wire import Tier
from kvroute_mocker.adapters import Adapter
from kvroute_mocker.api.call import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Call
from kvroute_mocker.api.replies import constant, json_response
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.core import Handoff, Removed, Stored
from kvroute_mocker.dialects.base import (
    Dialect,
    Export,
    LateError,
    NullFields,
    Port,
    TokenIds,
    local_host,
    nulls,
)
from kvroute_mocker.errors import ApiError, Json, convert
from kvroute_mocker.generation import Generation
from kvroute_mocker.metrics import family, per_rank
from kvroute_mocker.publisher import HIGH_WATER_MARK, Publisher, rank_address
from kvroute_mocker.transfer import Source, failed

VERSION = "0.32.0"
FINGERPRINT = {"system_fingerprint": f"vllm-{VERSION}-mocker"}
TTFT_BUCKETS_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 40, 160)
_WHOLE = nulls("service_tier kv_transfer_params ec_transfer_params metrics") | FINGERPRINT


class _TransferParams(msgspec.Struct):
    do_remote_decode: bool | None = False
    do_remote_prefill: bool | None = False
    remote_block_ids: list[list[int] | int] | None = None
    remote_engine_id: str | None = None
    remote_request_id: str | None = None
    remote_host: str | None = None
    remote_port: Port | None = None
    prompt_token_ids: TokenIds | None = None


def _transfer_params(call: Call) -> _TransferParams:
    return convert(call.body.get("kv_transfer_params") or {}, _TransferParams)


class Vllm(Dialect):
    version = VERSION
    null_fields: ClassVar = {
        CHAT: NullFields(
            whole=_WHOLE | nulls("prompt_logprobs prompt_token_ids prompt_text"),
            choice=nulls("token_ids routed_experts"),
            message=nulls("refusal annotations audio function_call reasoning"),
            opening_chunk=nulls("prompt_token_ids prompt_text"),
            chunk_choice=nulls("token_ids"),
            running_usage=nulls("completion_tokens_details"),
        ),
        COMPLETIONS: NullFields(
            whole=_WHOLE,
            choice=nulls("token_ids prompt_logprobs prompt_token_ids routed_experts"),
            chunk_choice=nulls("stop_reason prompt_token_ids token_ids"),
        ),
    }
    signature: ClassVar = FINGERPRINT
    tokenize_paths = ("/tokenize",)
    render_paths = tuple(f"{path}/render" for path in (CHAT, COMPLETIONS, MESSAGES, RESPONSES))
    score_paths: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("/score", "/v1/score"), "scores"),
        **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), "ranking"),
        **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), "transcript"),
        "/classify": "classes",
    }
    signed_hashes = False

    def __init__(self, config: MockerConfig, publisher: Publisher | None) -> None:
        super().__init__(config, publisher)
        self._engine_id = secrets.token_hex(16)
        self._labels = [
            {"engine": str(rank), "model_name": config.model} for rank in range(config.dp_size)
        ]
        ttft = Histogram(
            "vllm:time_to_first_token_seconds",
            "Time to first token.",
            ("engine", "model_name"),
            registry=self.exporter.registry,
            buckets=TTFT_BUCKETS_SECONDS,
        )
        self._ttft = [ttft.labels(**labels) for labels in self._labels]

    def on_first_token(self, rank: int, seconds: float) -> None:
        self._ttft[rank].observe(seconds)

    def routes(self) -> list[web.RouteDef]:
        async def reset(http: web.Request) -> web.Response:
            keeps_host = http.query.get("reset_external", "").lower() not in ("1", "true")
            return json_response({"success": self.driver.reset_cache(keeps_host)})

        async def models(http: web.Request) -> web.Response:
            cards: list[Json] = [card | {"permission": []} for card in self.model_cards("vllm")]
            return json_response({"object": "list", "data": cards})

        return [
            web.get("/v1/models", models),
            *self.adapters.routes("/v1"),
            constant("/version", {"version": VERSION}),
            constant("/load", {"server_load": 0}),
            constant("/kv_event_sources", self._event_sources()),
            web.get("/metrics", self.exporter.handle),
            web.post("/reset_prefix_cache", reset),
        ]

    def error_body(self, error: ApiError) -> Json:
        return {"error": error.fields()}

    def check(self, call: Call) -> None:
        body = call.body
        if call.options.cache_salt == "":
            message = "Parameter 'cache_salt' must be a non-empty string if provided."
            raise ApiError(400, f"{message} (parameter=cache_salt)", "cache_salt")
        if call.path != CHAT:
            return
        if call.options.tools == []:
            raise ApiError(400, "`tools` must not be an empty array. (parameter=tools)", "tools")
        if body.get("chat_template") is not None:
            raise ApiError(400, "Refused request with untrusted chat template.")
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            raise ApiError(
                400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True."
            )

    def adapter(self, call: Call) -> Adapter | None:
        model = call.options.model
        if not model or model == self.config.model:
            return None
        if model not in self.adapters.loaded:
            message = f"The model `{model}` does not exist. Valid aliases: {self.config.model}."
            raise ApiError(404, message, "model")
        return self.adapters.loaded[model]

    def adapter_cache_key(self, name: str, path: str, number: int) -> str:
        return f"{name}\0{path}"

    def rank(self, call: Call) -> int | None:
        try:
            rank = int(call.http.headers.get("X-data-parallel-rank", ""))
        except ValueError:
            return None
        if not 0 <= rank < self.config.dp_size:
            message = f"data_parallel_rank {rank} is out of range [0, {self.config.dp_size})."
            raise LateError(400, message)
        return rank

    def returns_token_ids(self, call: Call) -> bool:
        return bool(call.options.return_token_ids)

    def given_token_ids(self, call: Call) -> list[int] | None:
        return _transfer_params(call).prompt_token_ids if call.path == CHAT else None

    def handoff(self, call: Call) -> Export | Source | None:
        params = _transfer_params(call)
        if self.config.role == "both":
            return None  # With no connector, the parameters are ignored.
        if params.do_remote_prefill:
            host, port, key = params.remote_host, params.remote_port, params.remote_request_id
            if not (host and port and key and params.remote_engine_id and params.remote_block_ids):
                raise failed("kv_transfer_params are not those that a prefill worker returned")
            return Source(host, port, key)
        return Export(call.id, first_token_only=False) if params.do_remote_decode else None

    def cached_tokens(self, generation: Generation) -> int:
        if generation.remote_cached_tokens is None:
            return generation.cached_tokens
        # Fetched tokens count as cached, and the last of each prompt is recomputed.
        return generation.prompt_tokens - len(generation.prompts)

    def prompt_details(self, call: Call, generation: Generation) -> Json:
        details = {} if call.options.stream else nulls("created_cache_tokens multimodal_tokens")
        details["cached_tokens"] = cached_tokens = self.cached_tokens(generation)
        if call.path == CHAT:
            details["created_cache_tokens"] = generation.newly_cached_tokens(cached_tokens)
        return details

    def finish_body(self, call: Call, generation: Generation, body: Json) -> None:
        if call.path in (CHAT, COMPLETIONS):
            body["usage"]["completion_tokens_details"] = None
        request = generation.choices[0].request
        if request.handoff is Handoff.SEND:
            body["kv_transfer_params"] = {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "remote_block_ids": [list(range(1, request.allocated_blocks + 1))],
                "remote_engine_id": self._engine_id,
                "remote_request_id": call.id,
                "remote_host": local_host(call),
                "remote_port": self.channel.port,
                "remote_num_tokens": request.length - 1,
                "tp_size": 1,
            }

    def stored_events(self, event: Stored) -> list[Json]:
        if event.tier is Tier.DEVICE:
            return super().stored_events(event)
        # Its offloading connector announces them in no order.
        bare = self.bare_stored_events(sorted(event.hashes), event.tier)
        return [each | {"lora_name": None, "group_idx": 0} for each in bare]

    def stored_event(self, event: Stored) -> Json:
        generation: Generation = event.request.context.generation
        adapter = generation.adapter
        keys = [adapter.name] if adapter else []
        extra_keys = [keys or None] * len(event.hashes)
        if generation.salt and event.first == 0:
            extra_keys[0] = [*keys, generation.salt]
        return super().stored_event(event) | {
            "lora_id": adapter.number if adapter else None,
            "lora_name": generation.adapter_name,
            "extra_keys": extra_keys,
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }

    def removed_events(self, event: Removed) -> list[Json]:
        if event.tier is Tier.HOST:
            return [each | {"group_idx": 0} for each in super().removed_events(event)]
        return [
            {"type": "BlockRemoved", "block_hashes": [block_hash], "medium": "GPU", "group_idx": 0}
            for block_hash in event.hashes
        ]

    def series(self) -> Iterable[Metric]:
        yield from per_rank(self._labels, self._rank_series)
        yield family(
            "vllm:request_success_total",
            "Finished requests.",
            [
                (labels | {"finished_reason": reason}, totals.finish_reasons[reason])
                for labels, totals in zip(self._labels, self.driver.totals, strict=True)
                for reason in ("stop", "length", "abort", "error")
            ],
        )
        cache = {
            "block_size": str(self.config.block_size),
            "enable_prefix_caching": "True",
            # The total over all ranks, each with a reserved block that no request can use.
            "num_gpu_blocks": str(
                (self.driver.engine.config.capacity_blocks + 1) * self.config.dp_size
            ),
        }
        rows = [(cache | {"engine": labels["engine"]}, 1) for labels in self._labels]
        yield family("vllm:cache_config_info", "The cache's settings.", rows)

    def _rank_series(self, rank: int) -> dict[str, tuple[str, float | None]]:
        load, totals = self.driver.engine.loads[rank], self.driver.totals[rank]
        return {
            "vllm:num_requests_running": ("Requests in the batch.", load.running_requests),
            "vllm:num_requests_waiting": ("Requests in the queue.", load.waiting_requests),
            "vllm:kv_cache_usage_perc": ("Share of blocks in use.", load.kv_usage),
            "vllm:prefix_cache_queries_total": ("Tokens looked up.", load.prefix_query_tokens),
            "vllm:prefix_cache_hits_total": ("Tokens found.", load.prefix_hit_tokens),
            "vllm:num_preemptions_total": ("Preemptions.", load.preemptions),
            "vllm:prompt_tokens_total": ("Prompt tokens.", totals.prompt_tokens),
            "vllm:generation_tokens_total": ("Output tokens.", totals.generated_tokens),
        }

    def _event_sources(self) -> Json:
        if (publisher := self.publisher) is None:
            return {}
        return {
            str(rank): {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": rank_address(publisher.events, rank),
                "replay_endpoint": publisher.replay and rank_address(publisher.replay, rank),
                "buffer_steps": self.config.buffer_steps,
                "hwm": HIGH_WATER_MARK,
                "max_queue_size": HIGH_WATER_MARK,
                "topic": "",
            }
            for rank in range(self.config.dp_size)
        }
