"""One request from arrival to end: the proxy's part, without HTTP."""

from collections.abc import Callable

from kvroute_bench.sim.cluster import Cluster
from kvroute_bench.traces import Request
from kvroute_common.hashing import unpack_hashes
from kvroute_mocker import core as engine
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.prompt import Prompt
from kvroute_router.base.refusals import Refusal
from kvroute_router.routing.core import Decision
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.queue import Held
from kvroute_router.routing.request import RouteRequest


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
        self._ttft_s: float | None = None

    def start(self) -> None:
        now, scenario = self._clock.now, self._cluster.scenario
        routed = RouteRequest(
            arrived_at=now,
            prompts=[Prompt(b"", self._request.prompt_tokens, True)],
            is_streaming=scenario.is_streaming,
            may_split=True,
        )
        routed.use_hashes(scenario.block_size, self._hashes)
        decision = self._router.core.submit(routed, now, self._on_decision)
        if not isinstance(decision, Held):
            self._on_decision(decision)

    def on_output(self, request: engine.Request, generated: int) -> None:
        now = self._clock.now
        if self._prefill and request.handoff is engine.Handoff.SEND:
            self._held_blocks = request
            self._prefill.end(Outcome.OK, now)
            self._clock.send(self._submit, self._lease, engine.Handoff.RECEIVE)
        else:
            if self._ttft_s is None:
                self._ttft_s = now - self._request.arrival_s
            if self._cluster.scenario.is_streaming:
                self._lease.accepted(now)
                self._lease.first_token(now)
                self._lease.output(generated, now)
            if generated >= request.output_tokens:
                self._finish(self._held_blocks or request, self._ttft_s)
        self._cluster.share_load(self._router)

    def on_transferred(self) -> None:
        assert self._prefill and self._held_blocks
        self._cluster.workers[self._prefill.worker.id].cancel(self._held_blocks)

    def _on_decision(self, decision: Decision) -> None:
        if isinstance(decision, Refusal):
            self._fail(decision.message)
            return
        self._lease, self._prefill = decision
        handoff = engine.Handoff.SEND if self._prefill else engine.Handoff.NONE
        self._clock.send(self._submit, self._prefill or self._lease, handoff)
        self._cluster.share_load(self._router)

    def _submit(self, lease: Lease, handoff: engine.Handoff) -> None:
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
            for each in filter(None, (self._lease, self._prefill)):
                each.end(Outcome.CLIENT_ERROR, self._clock.now)
            if self._held_blocks:
                self.on_transferred()
            self._fail("The request is too long for a worker's cache.")

    def _finish(self, prefilled: engine.Request, ttft_s: float) -> None:
        prompt_tokens, cached_tokens = prefilled.prompt_tokens, prefilled.cached_tokens
        self._lease.usage(prompt_tokens, cached_tokens, self._request.output_tokens)
        self._lease.end(Outcome.OK, self._clock.now)
        prefiller = (self._prefill or self._lease).worker.id
        self._cluster.tally.served(ttft_s, prompt_tokens, cached_tokens, prefiller)
        self._on_done()

    def _fail(self, reason: str) -> None:
        self._cluster.tally.failed(reason)
        self._on_done()
