"""Request bodies to prompts, with a local tokenizer and chat template."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path

from kvroute_common.hashing import TOKEN_BYTES
from kvroute_common.wire import Engine
from kvroute_router.base.prompt import Gap, Prompt, PromptError
from kvroute_router.prompts import chain, request
from kvroute_router.prompts.chat import MEDIA_MARK, Json, has_media
from kvroute_router.prompts.model_files import BOM, ModelFiles, read_model_files
from kvroute_router.prompts.renderer import Renderer
from kvroute_router.prompts.sharing import shared_cache, shared_tokenizer
from kvroute_router.prompts.template import ChatTemplate
from kvroute_router.prompts.token_cache import choose_marker
from kvroute_router.prompts.tokenizer import rebuild_choices

_SAMPLE_ROLES = ("user", "assistant", "user", "assistant", "user")


class PromptEncoder:
    """Safe to share between threads.

    `rebuild` says whether the tokenizer's class replaces the steps in its file. With None, each
    engine gets the reading that it is known to take.
    """

    def __init__(self, files: ModelFiles, *, rebuild: bool | None, keep_bom: bool = False) -> None:
        self._keep_bom = keep_bom
        self._follows_engine = rebuild is None and rebuild_choices(files)[0]
        self._tokenizer = shared_tokenizer(files, rebuild or self._follows_engine)
        self.files = replace(files, tokenizer_json=self._tokenizer.json)
        self._templates = {
            name: ChatTemplate(text if keep_bom else text.removeprefix(BOM), files.special_tokens)
            for name, text in files.templates.items()
        }
        default = self._templates.get("default")
        sample = default.try_render(_SAMPLE_ROLES) if default else ""
        self.cache = shared_cache(self._tokenizer, choose_marker(self._tokenizer, sample))
        self.vocab_size = self._tokenizer.compiled.get_vocab_size()

    def encode_text(self, text: str) -> bytes:
        """Packed ids, with no start or end token added."""
        return self._tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.compiled.decode(ids, skip_special_tokens=False)

    def encode(self, path: str, body: Json, engine: Renderer | Engine) -> list[Prompt]:
        """One prompt for each in the request. Raises PromptError, and never changes `body`."""
        renderer = _named(engine) if isinstance(engine, str) else engine
        if self._follows_engine and not renderer.rebuilds_tokenizer:
            return self._as_written.encode(path, body, renderer)
        try:
            if given := request.prompts_from_ids(path, body, renderer):
                return given
            if request.is_chat(path, body):
                prompts = [self._encode_chat(path, body, renderer)]
            else:
                prompts = [self._encode_plain(t, body, renderer) for t in request.batch(path, body)]
            return [request.for_route(prompt, path, body) for prompt in prompts]
        except request.WRONG_SHAPE as error:
            raise request.invalid() from error

    @cached_property
    def _as_written(self) -> "PromptEncoder":
        return PromptEncoder(self.files, rebuild=False, keep_bom=self._keep_bom)

    def _encode_plain(self, text: str, body: Json, renderer: Renderer) -> Prompt:
        tokens = self.cache.encode(text)
        if renderer.adds_special_tokens(body, is_chat=False):
            return self._framed(request.whole(tokens), body, renderer)
        return renderer.truncate(request.whole(tokens), body)

    def _encode_chat(self, path: str, body: Json, renderer: Renderer) -> Prompt:
        template = self._template_for(path, body, renderer)
        chat = renderer.as_chat(path, body, template)
        parts: list[Json] = []
        if any(map(has_media, chat["messages"])):
            messages, parts = chain.mark_gaps(chat["messages"])
            chat = chat | {"messages": messages}
        text, continuation = renderer.render(chat, template)
        ending = self.encode_text(continuation) if continuation else b""
        if parts and MEDIA_MARK in text:
            return self._around_gaps(text, parts, ending, renderer.adds_special_tokens(chat, True))
        prompt = request.whole(self.cache.encode(text) + ending)
        if renderer.adds_special_tokens(chat, is_chat=True):
            return self._framed(prompt, chat, renderer)
        return renderer.truncate(prompt, chat)

    def _template_for(self, path: str, body: Json, renderer: Renderer) -> ChatTemplate:
        if body.get("chat_template") or "chat_template" in (body.get("chat_template_kwargs") or ()):
            raise PromptError("unsupported", "the request brings its own chat template")
        if not renderer.uses_template(path, self.files):
            raise PromptError("unsupported", "the engine renders this model's chats in code")
        for_tools = self._templates.get("tool_use") if body.get("tools") else None
        if template := for_tools or self._templates.get("default"):
            return template
        raise PromptError("template", "the model has no chat template: pass --chat-template")

    def _around_gaps(self, text: str, parts: list[Json], ending: bytes, is_framed: bool) -> Prompt:
        opening, closing = self._tokenizer.opening * is_framed, self._tokenizer.closing * is_framed
        pieces = text.split(MEDIA_MARK)
        before, *after = map(self.cache.encode, pieces[::2])
        after[-1] += ending + closing
        shown = (parts[int(number)] for number in pieces[1::2])
        gaps = [Gap(p, chain.stand_ins(p), tokens) for p, tokens in zip(shown, after, strict=True)]
        return chain.with_gaps(opening + before, gaps)

    def _framed(self, prompt: Prompt, body: Json, renderer: Renderer) -> Prompt:
        """Adds the tokenizer's start and end tokens, and truncates."""
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        added = (len(opening) + len(closing)) // TOKEN_BYTES
        limit = body.get("truncate_prompt_tokens") or 0
        if limit > added and not body.get("truncation_side"):
            # With no side named the tokenizer truncates, and it spares the tokens that it adds.
            body = {"truncate_prompt_tokens": limit - added}
            prompt, body = renderer.truncate(prompt, body), {}
        tokens = opening + prompt.tokens + closing
        return renderer.truncate(Prompt(tokens, prompt.length + added, prompt.exact), body)


def _named(engine: Engine) -> Renderer:
    """For callers outside the router. The engines' classes are built on this package."""
    from kvroute_router.engines import dialect_of

    return dialect_of(engine)


def readings(files: ModelFiles) -> Iterator[PromptEncoder]:
    """The ways in which engines read these files, the likeliest first."""
    has_bom = any(text.startswith(BOM) for text in files.templates.values())
    for rebuild, keep_bom in product(rebuild_choices(files), (False, True)[: 1 + has_bom]):
        yield PromptEncoder(files, rebuild=rebuild, keep_bom=keep_bom)


def load_encoder(tokenizer: str, chat_template: Path | None = None) -> PromptEncoder:
    """Blocks. `tokenizer` is "builtin", a folder or a hub id. Raises UserError."""
    return PromptEncoder(read_model_files(tokenizer, chat_template), rebuild=None)
