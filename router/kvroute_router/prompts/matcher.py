"""Gives each request something to match caches by: our tokens, the engine's, or a chain."""

import contextlib
import logging
import time
from functools import partial
from typing import NamedTuple

from kvroute_router.base.prompt import ChainedPrompt, Diagnosis, Prompt, PromptError, Reason
from kvroute_router.base.shapes import Matching, Shape, Shapes, Way
from kvroute_router.prompts import chain, request
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.comparison import SAMPLE_CHAT
from kvroute_router.prompts.features import shape_of
from kvroute_router.prompts.media import InseparableError, MediaTokens
from kvroute_router.prompts.renderer import Renderer
from kvroute_router.prompts.request import CHAT
from kvroute_router.prompts.service import PromptService

log = logging.getLogger(__name__)

# Of the requests that the engines tokenize in our place, one in this many is also tried here.
RETRY_OWN_EVERY = 8
# Engines that fail to tokenize this many times in a row are left alone for a while.
FAILURES_BEFORE_PAUSE = 3
PAUSE_SECONDS = 60.0

_PLAIN_CHAT = {"messages": [{"role": "system", "content": "Be brief."}, *SAMPLE_CHAT]}


class Job(NamedTuple):
    path: str
    body: Json
    raw: bytes
    renderer: Renderer
    # The client's own credentials, for an engine that wants some.
    authorization: str | None = None
    priority: int = 0


class Match(NamedTuple):
    prompts: list[Prompt]
    matching: Matching
    # Why nobody could tokenize the request, so that all of it is a chain.
    reason: Reason | None = None


class Matcher:
    def __init__(self, service: PromptService) -> None:
        self.shapes = Shapes()
        self._service = service
        self._media = MediaTokens(service.engines)
        self._logged_reasons: set[Reason] = {"no_tokenizer"}
        self._asked = self._failures = 0
        self._paused_until = float("-inf")

    async def match(self, job: Job) -> Match:
        """Raises PromptError for a request with nothing to chain."""
        shape = shape_of(job.path, job.body, job.renderer)
        intended = self.shapes.way(shape)
        reason: Reason | None = None
        if intended == "engine" and (prompts := await self._theirs_instead(job, shape)):
            way: Way = "engine"
        else:
            try:
                prompts, way = await self._ours_first(job, shape)
            except PromptError as error:
                prompts, way, reason = [await self._chain(job, error)], "chain", error.reason
            if intended != "router":
                way = "chain"
        if isinstance(prompts[0], ChainedPrompt):
            way = "chain"
        return Match(prompts, Matching(self.shapes, shape, intended, way), reason)

    def doubts_plain_chats(self, renderer: Renderer) -> bool:
        if not self.shapes.demotions:
            return False
        return self.shapes.way(shape_of(CHAT, _PLAIN_CHAT, renderer)) != "router"

    async def diagnose(self, renderer: Renderer) -> Diagnosis:
        before = self._service.encoder
        diagnosis = await self._service.diagnose(renderer)
        if self._service.encoder is not before:
            self.shapes.clear()
        return diagnosis

    async def _ours(self, job: Job) -> list[Prompt]:
        return await self._service.encode(
            job.path, job.body, len(job.raw), job.renderer, job.priority
        )

    async def _theirs(self, job: Job) -> list[Prompt]:
        return await self._service.engines.prompts(
            job.path, job.body, job.raw, job.renderer, job.authorization
        )

    async def _ours_first(self, job: Job, shape: Shape) -> tuple[list[Prompt], Way]:
        try:
            prompts = await self._ours(job)
        except PromptError as error:
            if error.reason not in ("no_tokenizer", "template", "unsupported"):
                raise
            if error.reason not in self._logged_reasons:
                self._logged_reasons.add(error.reason)
                log.warning("the engines will tokenize some requests: %s", error)
            try:
                return await self._theirs(job), "engine"
            except PromptError as failure:
                # While we can render other chats, the fault lies with this one.
                encoder = self._service.encoder
                raise (error if encoder and encoder.files.templates else failure) from None
        if isinstance(first := prompts[0], ChainedPrompt) and job.renderer.has_render_routes:
            return await self._past_gaps(job, shape, first)
        return prompts, "router"

    async def _past_gaps(
        self, job: Job, shape: Shape, prompt: ChainedPrompt
    ) -> tuple[list[Prompt], Way]:
        """Asks about each image alone, and about anything else with the whole request."""
        encoder, renderer = self._service.encoder, job.renderer
        are_media = [chain.is_attachment(gap.part) for gap in prompt.gaps]
        if any(are_media) and not renderer.names_media:
            return [prompt], "chain"
        if all(are_media) and encoder is not None:
            try:
                fill = self._media.fill(prompt, job.body, encoder, renderer, job.authorization)
                return [await fill], "router"
            except InseparableError:
                if self.shapes.way(shape) == "router":
                    self.shapes.demote(shape)
        with contextlib.suppress(PromptError):
            engines = self._service.engines
            tokens = await engines.rendered(job.path, job.body, renderer, job.authorization)
            return [request.whole(tokens)], "engine"
        return [prompt], "chain"

    async def _theirs_instead(self, job: Job, shape: Shape) -> list[Prompt]:
        """For a shape that we got wrong. Empty if the engines do not tell."""
        if time.monotonic() < self._paused_until:
            return []
        try:
            prompts = await self._theirs(job)
        except PromptError as error:
            self._failures += error.reason == "engine"
            # Many calls that were already under way may fail together.
            if self._failures >= FAILURES_BEFORE_PAUSE and time.monotonic() >= self._paused_until:
                log.warning("requests that we tokenize wrongly are chained for now: %s", error)
                self._paused_until = time.monotonic() + PAUSE_SECONDS
            return []
        self._asked, self._failures = self._asked + 1, 0
        if self._asked % RETRY_OWN_EVERY == 0 and prompts[0].exact:
            with contextlib.suppress(PromptError):
                self.shapes.judge_own(shape, await self._ours(job) == prompts)
        return prompts

    async def _chain(self, job: Job, failure: PromptError) -> Prompt:
        if job.body.get("previous_response_id") or not chain.has_conversation(job.path, job.body):
            raise failure
        first_turn = None
        with contextlib.suppress(PromptError, *request.WRONG_SHAPE):
            if opening := chain.opening(job.path, job.body):
                (first_turn,) = await self._ours(job._replace(body=opening))
        if first_turn is not None and not first_turn.exact:
            first_turn = None
        work = partial(chain.whole_request, job.path, job.body, first_turn)
        return await self._service.run(work, job.body, len(job.raw), job.priority)
