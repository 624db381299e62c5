"""vLLM: events over ZeroMQ, and everything else from `/metrics`."""

from collections import defaultdict

from kvroute_common.engines import VLLM
from kvroute_common.wire import MEDIA_HASHES, Load
from kvroute_sidecar.engines.base import (
    Dialect,
    Pages,
    RankReading,
    Reading,
    block_size,
    count,
    share,
)
from kvroute_sidecar.engines.batches import decode_batch
from kvroute_sidecar.engines.prometheus import START_TIME, Labels, SeriesPicker, number, rank_label
from kvroute_sidecar.events import Batch, Cleared, Counts

RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
USAGE = "vllm:kv_cache_usage_perc"
OLD_USAGE = "vllm:gpu_cache_usage_perc"
PREEMPTIONS = "vllm:num_preemptions_total"
HITS = "vllm:prefix_cache_hits_total"
QUERIES = "vllm:prefix_cache_queries_total"
FINISHED = "vllm:request_success_total"
CONFIG = "vllm:cache_config_info"
SLEEP = "vllm:engine_sleep_state"

_SERIES = SeriesPicker(
    RUNNING,
    WAITING,
    USAGE,
    OLD_USAGE,
    PREEMPTIONS,
    HITS,
    QUERIES,
    FINISHED,
    CONFIG,
    SLEEP,
    START_TIME,
)


class Vllm(Dialect):
    facts = VLLM
    adapter_routes = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
    events_hint = "start vLLM with --kv-events-config and prefix caching on"
    load_hint = "start vLLM without --disable-log-stats"
    hash_scheme = MEDIA_HASHES
    lists_all_ranks = True

    def decode(self, payload: bytes, counts: Counts) -> Batch:
        # Its offloading connector is reset apart from the device, and announces no reset.
        return decode_batch(payload, counts, Cleared(keeps_lower_tiers=True))

    def read(self, pages: Pages) -> Reading:
        figures: defaultdict[int, dict[str, float]] = defaultdict(dict)
        config: Labels = {}
        started_at, asleep = None, False
        for name, labels, value in _SERIES.samples(pages.get("/metrics", b"")):
            if name == START_TIME:
                started_at = value
            elif name == CONFIG:
                config = labels
            elif name == SLEEP:
                asleep |= labels.get("sleep_state") == "awake" and not value
            elif (rank := rank_label(labels, "engine")) is not None:
                figures[rank][name] = figures[rank].get(name, 0.0) + value
        size = block_size(number(config.get("block_size")))
        # Every rank's series gives the total over all ranks, and each rank reserves one block.
        blocks = (count(number(config.get("num_gpu_blocks"))) or 0) // max(1, len(figures)) - 1
        caching_off = config.get("enable_prefix_caching") == "False"
        return Reading(
            ranks={rank: _rank(figures[rank], max(0, blocks) * size) for rank in figures},
            block_size=size,
            started_at=started_at,
            asleep=asleep,
            problem="prefix caching is off: start vLLM with --enable-prefix-caching" * caching_off,
        )


def _rank(figures: dict[str, float], capacity_tokens: int) -> RankReading:
    hits, queries = count(figures.get(HITS)), count(figures.get(QUERIES))
    return RankReading(
        load=Load(
            running_requests=count(figures.get(RUNNING)),
            waiting_requests=count(figures.get(WAITING)),
            kv_usage=share(figures.get(USAGE, figures.get(OLD_USAGE))),
            preemptions=count(figures.get(PREEMPTIONS)),
            prefix_hit_tokens=hits,
            prefix_query_tokens=queries,
            prefix_hit_rate=share(hits / queries) if queries and hits is not None else None,
        ),
        capacity_tokens=capacity_tokens,
        computed_prompt_tokens=None if queries is None else queries - (hits or 0),
        finished_requests=count(figures.get(FINISHED)),
    )
