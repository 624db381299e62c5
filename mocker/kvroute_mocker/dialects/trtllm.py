"""TensorRT-LLM's trtllm-serve. Events are polled, unless a ZMQ address is given."""

import asyncio
import base64
import secrets
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import ClassVar, Literal

import msgspec
from aiohttp import web
from prometheus_client.metrics_core import Metric

from kvroute_common.wire import Load
from kvroute_mocker.adapters import Adapter
from kvroute_mocker.api.call import CHAT, COMPLETIONS, Call
from kvroute_mocker.api.replies import constant, json_response
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.core import Handoff, KvEvent, Moved, Removed, Stored
from kvroute_mocker.dialects.base import Dialect, Export, NullFields, TokenIds, local_host, nulls
from kvroute_mocker.errors import ApiError, Json, convert, invalid
from kvroute_mocker.generation import Generation
from kvroute_mocker.metrics import family
from kvroute_mocker.publisher import Publisher
from kvroute_mocker.transfer import Source

VERSION = "1.2.0"
POLL_SECONDS = 2.0
MAX_ITERATION_RECORDS = 1000
DEFAULT_PRIORITY = 35

_SHARED_FIELDS = """
model n best_of echo seed stop stream stream_options temperature top_p top_k top_p_min min_p user
max_tokens min_tokens logit_bias logprobs frequency_penalty presence_penalty repetition_penalty
length_penalty early_stopping use_beam_search stop_token_ids include_stop_str_in_output ignore_eos
skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens add_special_tokens
response_format lora_request disaggregated_params cache_salt
"""
_CHAT_FIELDS = """
messages prompt_token_ids max_completion_tokens top_logprobs tools tool_choice documents
add_generation_prompt chat_template chat_template_kwargs reasoning_effort
"""
KNOWN_FIELDS = {
    CHAT: frozenset(f"{_SHARED_FIELDS} {_CHAT_FIELDS}".split()),
    COMPLETIONS: frozenset(f"{_SHARED_FIELDS} prompt suffix detokenize".split()),
}


class _Handoff(msgspec.Struct):
    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    disagg_request_id: int | None = None
    ctx_request_id: int | None = None
    first_gen_tokens: TokenIds | None = None
    encoded_opaque_state: str | None = None


class _Lora(msgspec.Struct):
    lora_name: str


class _Fields(msgspec.Struct):
    disaggregated_params: _Handoff | None = None
    lora_request: _Lora | None = None
    prompt_token_ids: TokenIds | None = None


class DrainedBuffer:
    """Reading empties it, after waiting a while for something to read. It drops its oldest."""

    def __init__(self, size: int) -> None:
        self._records: deque[Json] = deque(maxlen=size)
        self._filled = asyncio.Event()

    def append(self, record: Json) -> None:
        self._records.append(record)
        self._filled.set()

    async def handle(self, http: web.Request) -> web.Response:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._filled.wait()
        response = json_response(list(self._records))
        self._records.clear()
        self._filled.clear()
        return response


class Trtllm(Dialect):
    version = VERSION
    null_fields: ClassVar = {
        path: NullFields(
            whole=nulls("prompt_token_ids"),
            choice=nulls("disaggregated_params"),
            message=nulls("reasoning_content") | {"tool_calls": []},
            chunk_choice=nulls("stop_reason"),
        )
        for path in (CHAT, COMPLETIONS)
    }

    def __init__(self, config: MockerConfig, publisher: Publisher | None) -> None:
        super().__init__(config, publisher)
        self._events = DrainedBuffer(config.buffer_steps)
        self._iterations = DrainedBuffer(MAX_ITERATION_RECORDS)
        self._event_ids = [0] * config.dp_size
        if publisher is None:
            for rank in range(config.dp_size):
                self._buffer_event(rank, self._created())

    def routes(self) -> list[web.RouteDef]:
        card = self.model_cards("tensorrt_llm")[0]
        cards = [{key: card[key] for key in ("id", "object", "created", "owned_by")}]
        return [
            constant("/v1/models", {"object": "list", "data": cards}),
            constant("/version", {"version": VERSION}),
            web.post("/kv_cache_events", self._events.handle),
            web.get("/metrics", self._iterations.handle),
            web.get("/prometheus/metrics", self.exporter.handle),
        ]

    def check(self, call: Call) -> None:
        if call.path in KNOWN_FIELDS and (unknown := call.body.keys() - KNOWN_FIELDS[call.path]):
            raise invalid(f"Extra inputs are not permitted: {min(unknown)}", f"body.{min(unknown)}")

    def adapter(self, call: Call) -> Adapter | None:
        lora = convert(call.body, _Fields).lora_request
        return self.known_adapter(lora.lora_name) if lora else None

    def given_token_ids(self, call: Call) -> list[int] | None:
        return convert(call.body, _Fields).prompt_token_ids

    def handoff(self, call: Call) -> Export | Source | None:
        params = convert(call.body, _Fields).disaggregated_params
        if params is None or params.request_type == "context_and_generation":
            return None
        if self.config.role == "both":
            raise ApiError(400, "This worker has no cache transceiver for disaggregated serving.")
        if params.request_type == "context_only":
            return Export(call.id, first_token_only=True)
        if params.ctx_request_id is None or not params.first_gen_tokens:
            raise ApiError(400, "generation_only needs ctx_request_id and first_gen_tokens.")
        try:
            state = base64.b64decode(params.encoded_opaque_state or "", validate=True)
            return msgspec.json.decode(state, type=Source)
        except (ValueError, msgspec.DecodeError):
            raise ApiError(400, "encoded_opaque_state is not a context worker's.") from None

    def holds_blocks(self, generation: Generation) -> bool:
        return generation.choices[0].answer.finish_reason == "length"

    def finish_body(self, call: Call, generation: Generation, body: Json) -> None:
        params = convert(call.body, _Fields).disaggregated_params
        if params is None or params.request_type != "context_only":
            return
        body["prompt_token_ids"] = generation.choices[0].prompt_token_ids
        source = Source(local_host(call), self.channel.port, call.id)
        request_id = params.disagg_request_id or secrets.randbits(53)
        # A Responses body has no choices, and carries the hand-off itself.
        for slot, choice in zip(body.get("choices", [body]), generation.choices, strict=False):
            pending = choice.request.handoff is Handoff.SEND
            slot["finish_reason"] = choice.answer.finish_reason
            slot["disaggregated_params"] = {
                "request_type": "context_only",
                "first_gen_tokens": choice.answer.token_ids,
                "ctx_request_id": request_id if pending else None,
                "disagg_request_id": request_id if pending else None,
                "encoded_opaque_state": base64.b64encode(msgspec.json.encode(source)).decode(),
                "draft_tokens": None,
            }

    def series(self) -> Iterable[Metric]:
        loads, labels = self.driver.engine.loads, {"model_name": self.config.model}
        running = sum(load.running_requests or 0 for load in loads)
        waiting = sum(load.waiting_requests or 0 for load in loads)
        usage = sum(load.kv_usage or 0 for load in loads) / len(loads)
        yield family("trtllm_num_requests_running", "Requests in the batch.", [(labels, running)])
        yield family("trtllm_num_requests_waiting", "Requests in the queue.", [(labels, waiting)])
        yield family("trtllm_kv_cache_utilization", "Share of blocks in use.", [(labels, usage)])

    def _created(self) -> Json:
        config = self.driver.engine.config
        blocks = [config.capacity_blocks, config.host_capacity_blocks]
        return {"type": "created", "num_blocks_per_cache_level": blocks}

    def on_events(self, rank: int, events: Sequence[KvEvent]) -> None:
        if self.publisher:
            super().on_events(rank, events)
            return
        for event in events:
            if isinstance(event, Stored):
                self._buffer_event(rank, self._stored(event))
            elif isinstance(event, Moved):
                levels = {"type": "event_diff", "old_value": event.source, "new_value": event.tier}
                update = {"type": "updated", "cache_level": levels, "priority": None}
                for block_hash in event.hashes:
                    self._buffer_event(rank, update | {"block_hash": block_hash})
            elif isinstance(event, Removed):
                self._buffer_event(rank, {"type": "removed", "block_hashes": event.hashes})
            else:
                # There is no cleared event: a cache is only ever empty when it is new.
                self._buffer_event(rank, self._created())

    def _buffer_event(self, rank: int, data: Json) -> None:
        event = {
            "event_id": self._event_ids[rank],
            "window_size": self.config.context_tokens,
            # Encoded now, a token takes a few dozen bytes of the buffer and not hundreds.
            "data": msgspec.Raw(msgspec.json.encode(data)),
        }
        if self.config.dp_size > 1:
            event["attention_dp_rank"] = rank
        self._event_ids[rank] += 1
        self._events.append(event)

    def _stored(self, event: Stored) -> Json:
        size, salt = self.config.block_size, event.request.context.generation.salt
        tokens = [
            {"type": "unique_token", "token_id": token_id, "token_extra_id": 0}
            for token_id in self.stored_token_ids(event)
        ]
        blocks = [
            {
                "type": "stored_block",
                "block_hash": block_hash,
                "tokens": tokens[number * size : (number + 1) * size],
                "cache_level": 0,
                "priority": DEFAULT_PRIORITY,
                **({"cache_salt": salt} if salt else {}),
            }
            for number, block_hash in enumerate(event.hashes)
        ]
        return {"type": "stored", "parent_hash": event.parent, "blocks": blocks}

    def on_load(self, rank: int, load: Load) -> None:
        totals, size = self.driver.totals[rank], self.config.block_size
        last, capacity = totals.last_pass, self.driver.engine.config.capacity_blocks
        hit_tokens, query_tokens = load.prefix_hit_tokens or 0, load.prefix_query_tokens or 0
        decoding = last.decode_tokens // (last.passes or 1)
        record = {
            "iter": totals.passes,
            "timestamp": time.strftime("%m-%d-%Y %H:%M:%S"),
            "iterLatencyMS": last.seconds * 1000 / (last.passes or 1),
            "numActiveRequests": load.running_requests,
            "numQueuedRequests": load.waiting_requests,
            "maxNumActiveRequests": self.config.max_num_seqs,
            "kvCacheStats": {
                "maxNumBlocks": capacity,
                "freeNumBlocks": capacity - (load.used_blocks or 0),
                "usedNumBlocks": load.used_blocks,
                "tokensPerBlock": size,
                "reusedBlocks": hit_tokens // size,
                "missedBlocks": (query_tokens - hit_tokens) // size,
                "cacheHitRate": hit_tokens / (query_tokens or 1),
            },
            "inflightBatchingStats": {
                "numScheduledRequests": last.batch_size,
                "numContextRequests": last.batch_size - decoding,
                "numGenRequests": decoding,
                "numPausedRequests": 0,
                "numCtxTokens": last.prefill_tokens,
            },
        }
        if self.config.dp_size > 1:
            record["attentionDpRank"] = rank
        self._iterations.append(record)
