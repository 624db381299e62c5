"""SGLang: events over ZeroMQ, load from `/v1/loads` where it exists and `/metrics` otherwise."""

import re
from collections import defaultdict

import msgspec
from msgspec.structs import replace

from kvroute_common.engines import SGLANG
from kvroute_common.wire import MAX_RANKS, MAX_VERSION_LENGTH, Load, Rank
from kvroute_sidecar.engines.base import (
    MODELS_PATH,
    Description,
    Dialect,
    Pages,
    RankReading,
    Reading,
    block_size,
    count,
    read_json,
    share,
)
from kvroute_sidecar.engines.prometheus import START_TIME, SeriesPicker, rank_label

# Earlier releases report a shared prefix as removed while it is cached, or reuse hashes.
OLDEST_VERSION = (0, 5, 7)

RUNNING = "sglang:num_running_reqs"
WAITING = "sglang:num_queue_reqs"
USAGE = "sglang:token_usage"
CAPACITY = "sglang:max_total_num_tokens"
HOST_CAPACITY = "sglang:hicache_host_total_tokens"
PAGE_SIZE = "sglang:page_size"
HIT_RATE = "sglang:cache_hit_rate"
RETRACTED = "sglang:num_retracted_requests_total"
HAND_OFF_QUEUES = (
    "sglang:num_prefill_prealloc_queue_reqs",
    "sglang:num_prefill_bootstrap_queue_reqs",
    "sglang:num_prefill_inflight_queue_reqs",
    "sglang:num_decode_prealloc_queue_reqs",
    "sglang:num_decode_transfer_queue_reqs",
)
PULSE = "timestamp"
# These count over all ranks.
PROMPT_TOKENS = "sglang:prompt_tokens_total"
CACHED_TOKENS = "sglang:cached_tokens_total"
FINISHED = "sglang:num_requests_total"

_PER_RANK = (
    RUNNING,
    WAITING,
    USAGE,
    CAPACITY,
    HOST_CAPACITY,
    HIT_RATE,
    RETRACTED,
    *HAND_OFF_QUEUES,
)
_SERIES = SeriesPicker(*_PER_RANK, PROMPT_TOKENS, CACHED_TOKENS, FINISHED, PAGE_SIZE, START_TIME)


class _EventsInfo(msgspec.Struct):
    block_size: int | None = None
    dp_size: int | None = None


class _ServerInfo(msgspec.Struct):
    version: str = ""
    tokenizer_path: str | None = None
    model_path: str | None = None
    page_size: int | None = None
    dp_size: int | None = None
    attn_dp_size: int | None = None
    disable_radix_cache: bool | None = None
    disaggregation_mode: str | None = None
    kv_events: _EventsInfo | None = None

    @property
    def only_decodes(self) -> bool:
        """A decode worker turns its own radix cache off, unless it is told to keep it."""
        return self.disaggregation_mode == "decode" and bool(self.disable_radix_cache)


class _RankLoad(msgspec.Struct):
    dp_rank: Rank | None = None
    num_running_reqs: float | None = None
    num_waiting_reqs: float | None = None
    max_total_num_tokens: float | None = None
    token_usage: float | None = None
    timestamp: float | None = None


class _Loads(msgspec.Struct):
    loads: list[_RankLoad]
    process_start_time: float | None = None


class Sglang(Dialect):
    facts = SGLANG
    # /health generates a token and takes a second, so it is the second choice.
    health_paths = ("/ready", "/health")
    description_paths = (MODELS_PATH, "/server_info", "/get_server_info")
    reading_paths = ("/metrics", "/v1/loads")
    adapter_routes = ("/load_lora_adapter", "/unload_lora_adapter")
    events_hint = """start SGLang with --kv-events-config '{"publisher":"zmq",...}'"""
    load_hint = "start SGLang with --enable-metrics"

    def describe(self, pages: Pages) -> Description:
        listed = super().describe(pages)
        body = pages.get("/server_info") or pages.get("/get_server_info") or b"{}"
        info = read_json(body, _ServerInfo)
        events = info.kv_events or _EventsInfo()
        ranks = max(info.dp_size or 0, info.attn_dp_size or 0)
        return replace(
            listed,
            model_source=(info.tokenizer_path or info.model_path or listed.model_source)[:4096],
            block_size=block_size(events.block_size or info.page_size),
            dp_size=min(MAX_RANKS, count(events.dp_size or ranks) or 0),
            version=info.version[:MAX_VERSION_LENGTH],
            has_cache=not info.only_decodes,
            problem=_problem(info),
        )

    def read(self, pages: Pages) -> Reading:
        figures: defaultdict[int, dict[str, float]] = defaultdict(dict)
        totals: dict[str, float] = {}
        for name, labels, value in _SERIES.samples(pages.get("/metrics", b"")):
            if name in (PAGE_SIZE, START_TIME):
                totals[name] = value
            elif name not in _PER_RANK:
                totals[name] = totals.get(name, 0.0) + value
            elif not labels.get("priority") and (rank := rank_label(labels, "dp_rank")) is not None:
                # Tensor and pipeline ranks repeat the same figures, so they are not added up.
                figures[rank][name] = max(value, figures[rank].get(name, 0.0))
        for own in figures.values():
            if WAITING in own:
                own[WAITING] += sum(own.get(name, 0.0) for name in HAND_OFF_QUEUES)
        # The gauges can be half a minute old on an idle engine; these are current.
        loads = read_json(pages.get("/v1/loads", b'{"loads": []}'), _Loads)
        for load in loads.loads:
            current = {
                RUNNING: load.num_running_reqs,
                WAITING: load.num_waiting_reqs,
                USAGE: load.token_usage,
                CAPACITY: load.max_total_num_tokens,
                # The health routes never ask the scheduler, but it writes this on every pass.
                PULSE: load.timestamp or None,
            }
            figures[load.dp_rank or 0] |= {k: v for k, v in current.items() if v is not None}
        return Reading(
            ranks={
                rank: _rank(figures[rank], totals if len(figures) == 1 else {}) for rank in figures
            },
            block_size=block_size(totals.get(PAGE_SIZE)),
            started_at=totals.get(START_TIME, loads.process_start_time),
        )


def _problem(info: _ServerInfo) -> str:
    version = tuple(map(int, re.findall(r"[0-9]{1,6}", info.version)[:3]))
    # Builds from source call themselves 0.0.0.
    if (0, 0, 0) < version < OLDEST_VERSION:
        return "this SGLang misreports its cache: use 0.5.7 or later"
    if info.disable_radix_cache and not info.only_decodes:
        return "prefix caching is off: start SGLang without --disable-radix-cache"
    return ""


def _rank(figures: dict[str, float], totals: dict[str, float]) -> RankReading:
    prompt_tokens = count(totals.get(PROMPT_TOKENS))
    cached_tokens = count(totals.get(CACHED_TOKENS)) or 0
    return RankReading(
        load=Load(
            running_requests=count(figures.get(RUNNING)),
            waiting_requests=count(figures.get(WAITING)),
            kv_usage=share(figures.get(USAGE)),
            preemptions=count(figures.get(RETRACTED)),
            prefix_hit_rate=share(figures.get(HIT_RATE)),
        ),
        capacity_tokens=count(figures.get(CAPACITY)) or 0,
        computed_prompt_tokens=None if prompt_tokens is None else prompt_tokens - cached_tokens,
        finished_requests=count(totals.get(FINISHED)),
        host_capacity_tokens=count(figures.get(HOST_CAPACITY)) or 0,
        pulse=figures.get(PULSE),
    )
