"""One request from arrival to end: the proxy's part, without HTTP."""

from collections.abc import Callable

from kvroute_bench.sim.cluster import Cluster
from kvroute_bench.traces import Request
from kvroute_common.hashing import unpack_hashes
from kvroute_mocker import core as engine
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.prompt import Prompt
from kvroute_router.base.refusals import Refusal
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.routed import RoutedRequest


class Flight:
    """A hand-off goes as in vLLM: the prefill call, and when it has returned, the decode call."""

    def __init__(
        self, cluster: Cluster, request: Request, hashes: bytes, on_done: Callable[[], None]
    ) -> None:
        self._cluster = cluster
        self._clock = cluster.clock
        self._router = cluster.random.choice(cluster.routers)
        self._request = request
        self._hashes = hashes
        self._on_done = on_done
        self._held_blocks: engine.Request | None = None
        self.ttft_s: float | None = None
        self.refusal: Refusal | None = None

    def start(self) -> None:
        now, scenario = self._clock.now, self._cluster.scenario
        request = RouteRequest(
            arrived_at=now,
            prompts=[Prompt(b"", self._request.prompt_tokens, True)],
            is_streaming=scenario.is_streaming,
            may_split=True,
        )
        request.use_hashes(scenario.block_size, self._hashes)
        self._routed = self._router.submit(request, now, self._on_decision)

    def on_output(self, request: engine.Request, generated: int) -> None:
        now, routed = self._clock.now, self._routed
        if request.handoff is engine.Handoff.SEND:
            self._held_blocks = request
            routed.end_prefill(Outcome.OK, now)
            self._clock.send(self._submit, engine.Handoff.RECEIVE)
        else:
            if self.ttft_s is None:
                self.ttft_s = now - self._request.arrival_s
            if routed.request.is_streaming:
                routed.first_token(now)
                routed.output(generated, now)
            if generated >= request.output_tokens:
                self._finish(self._held_blocks or request, self.ttft_s)
        self._cluster.share_load(self._router)

    def on_transferred(self) -> None:
        assert self._routed.prefill and self._held_blocks
        self._cluster.workers[self._routed.prefill.worker.id].cancel(self._held_blocks)

    def _on_decision(self, routed: RoutedRequest) -> None:
        if routed.refusal:
            self.refusal = routed.refusal
            self._fail(routed.refusal.message)
            return
        handoff = engine.Handoff.SEND if routed.prefill else engine.Handoff.NONE
        self._clock.send(self._submit, handoff)
        self._cluster.share_load(self._router)

    def _submit(self, handoff: engine.Handoff) -> None:
        lease = self._routed.prefill if handoff is engine.Handoff.SEND else self._routed.lease
        assert lease is not None
        request = engine.Request(
            self._request.prompt_tokens,
            1 if handoff is engine.Handoff.SEND else self._request.output_tokens,
            unpack_hashes(self._hashes),
            handoff=handoff,
            context=self,
        )
        try:
            self._cluster.workers[lease.worker.id].submit(request)
        except ValueError:
            self._routed.end(Outcome.CLIENT_ERROR, self._clock.now)
            if self._held_blocks:
                self.on_transferred()
            self._fail("The request is too long for a worker's cache.")

    def _finish(self, prefilled: engine.Request, ttft_s: float) -> None:
        prompt_tokens, cached_tokens = prefilled.prompt_tokens, prefilled.cached_tokens
        routed, lease = self._routed, self._routed.lease
        assert lease is not None
        routed.usage(lease, prompt_tokens, cached_tokens, self._request.output_tokens)
        routed.end(Outcome.OK, self._clock.now)
        prefiller = (routed.prefill or lease).worker.id
        self._cluster.tally.served(ttft_s, prompt_tokens, cached_tokens, prefiller)
        self._on_done()

    def _fail(self, reason: str) -> None:
        self._cluster.tally.failed(reason)
        self._on_done()
