"""Examines an engine by sending it a few short prompts."""

import asyncio
import contextlib
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvroute.doctor.client import Client, Reply
from kvroute.doctor.dialects import DIALECTS, Dialect
from kvroute.doctor.events import Publisher, Subscriber
from kvroute.doctor.findings import Finding
from kvroute_common.engines import BY_OWNER, ENGINES, EngineFacts
from kvroute_common.errors import UserError
from kvroute_common.wire import Engine
from kvroute_router.base.prompt import PromptError
from kvroute_router.engines import dialect_of
from kvroute_router.prompts import PromptEncoder, load_encoder
from kvroute_router.prompts.comparison import SAMPLE_CHAT, compare
from kvroute_router.prompts.remote import EngineTokenizer
from kvroute_router.prompts.request import CHAT, COMPLETIONS

# Two blocks at any default block size.
PROBE_TOKENS = 260
# Ordinary tokens in every vocabulary.
PROBE_IDS = range(300, 1000)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    engine: Engine | None
    events: str | None
    events_bind: str | None
    tokenizer: str | None
    chat_template: Path | None
    api_key: str | None
    timeout_seconds: float
    events_seconds: float


async def _served_model(client: Client) -> dict[str, Any]:
    reply = await client.call("/v1/models")
    if reply.status in (401, 403):
        raise UserError(f"the server wants an API key ({reply.status}): check --engine-api-key")
    if not (models := reply.fields.get("data")):
        raise UserError(
            f"the server is not a router's admin port, nor an engine that is ready: /v1/models "
            f"answered {reply.status} with no model"
        )
    if models[0].get("owned_by") == "kvroute":
        raise UserError("this is a router's public port: give its admin port")
    return dict(models[0])


def _probe(model: dict[str, Any], block_size: int) -> dict[str, Any]:
    """A prompt that the engine has never seen, long enough to fill blocks."""
    length = max(PROBE_TOKENS, 2 * block_size + 1)
    length = min(length, (model.get("max_model_len") or 2**16) - 2)
    return {"model": model["id"], "prompt": random.choices(PROBE_IDS, k=length), "max_tokens": 1}


def _caching(dialect: Dialect, repeat: Reply) -> Finding:
    if repeat.status != 200:
        text = f"The engine refused a test prompt with {repeat.status}: {repeat.text[:300]}"
        return Finding("problem", "cache", text)
    usage = repeat.fields.get("usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if cached is None:
        text = "The engine reports no cached tokens, so the router cannot check its predictions."
        return Finding("problem", "cache", f"{text} {dialect.report_advice}")
    if not cached:
        return Finding("problem", "cache", f"A repeated prompt missed. {dialect.caching_advice}")
    return Finding("ok", "cache", f"A repeated prompt hit {cached} cached tokens.")


def _subscriber(url: str, options: EngineOptions, publisher: Publisher | None) -> Subscriber | None:
    if options.events_bind:
        return Subscriber(options.events_bind, binds=True)
    address = options.events or (publisher and publisher.address_from(url))
    return Subscriber(address, binds=False) if address else None


async def _events(
    facts: EngineFacts, publisher: Publisher | None, subscriber: Subscriber | None, seconds: float
) -> Finding:
    if subscriber and await subscriber.sees_stored_block(seconds):
        flag = "--events-bind" if subscriber.binds else "--events"
        return Finding("ok", "events", f"They arrive with {flag} {subscriber.address}.")
    enable = f"Start the engine with {facts.events_flag()}"
    if publisher and not publisher.endpoint:
        return Finding("problem", "events", f"They are switched off. {enable}")
    if not (facts.publishes_events or subscriber):
        text = "Not read, since reading takes them from the sidecar. Run the doctor on the router."
        return Finding("unknown", "events", text)
    if publisher is None:
        advice = "Pass --events, or --events-bind for an engine that connects."
    elif publisher.binds:
        advice = f"The engine listens on {publisher.endpoint}: connect to it with --events."
    else:
        advice = f"The engine connects to {publisher.endpoint}: listen there with --events-bind."
    if subscriber is None:
        return Finding("unknown", "events", f"Not checked. {advice}")
    if subscriber.is_connected:
        text = f"{subscriber.address} is connected, but no block was stored. Is it this engine's?"
        return Finding("problem", "events", text)
    advice = advice if publisher else f"Check the address. {enable}"
    return Finding("problem", "events", f"None arrive on {subscriber.address}. {advice}")


async def _lengths(client: Client, encoder: PromptEncoder, engine: Engine, model: str) -> Finding:
    """For an engine that will not show its ids."""
    body = {"model": model, "messages": SAMPLE_CHAT, "max_tokens": 1}
    theirs = ((await client.call(CHAT, body)).fields.get("usage") or {}).get("prompt_tokens")
    if theirs is None:
        return Finding("unknown", "tokens", "The engine neither tokenized nor answered a chat.")
    try:
        ours = encoder.encode(CHAT, body, engine)[0].length
    except PromptError as error:
        return Finding("problem", "tokens", f"We cannot render a chat: {error}.")
    if ours == theirs:
        return Finding("ok", "tokens", "The engine shows no ids, but a chat's length equals ours.")
    text = f"A chat has {ours} tokens for us and {theirs} for the engine."
    return Finding("problem", "tokens", f"{text} Check --tokenizer and --chat-template.")


async def _tokens(
    client: Client, options: EngineOptions, dialect: Dialect, model: dict[str, Any]
) -> Finding:
    engine = dialect.facts.name
    source = options.tokenizer or await dialect.tokenizer(model)
    try:
        encoder = await asyncio.to_thread(load_encoder, source, options.chat_template)
    except UserError as error:
        if options.tokenizer or options.chat_template:
            raise
        return Finding("problem", "tokens", f"Pass --tokenizer, here and to the router: {error}.")
    engines = EngineTokenizer(lambda: [client.url], options.api_key, options.timeout_seconds)
    try:
        comparison = await compare(encoder, engines, dialect_of(engine))
    finally:
        await engines.close()
    match comparison.diagnosis:
        case "agree":
            return Finding("ok", "tokens", f"Ours, from {source}, equal the engine's.")
        case "tokenizer":
            text = f"The tokenizer {source} is not the engine's. Give both the same --tokenizer."
        case "template":
            text = f"The templates differ: {comparison.detail}. Give both the same --chat-template."
        case "unknown":
            return await _lengths(client, encoder, engine, model["id"])
    return Finding("problem", "tokens", text)


async def examine_engine(client: Client, options: EngineOptions) -> list[Finding]:
    model = await _served_model(client)
    facts = ENGINES[options.engine] if options.engine else BY_OWNER.get(model.get("owned_by", ""))
    if facts is None:
        raise UserError("cannot tell which engine this is: pass --engine")
    dialect = DIALECTS[facts.name](client)
    tokens = await _tokens(client, options, dialect, model)
    metrics = await dialect.metrics()
    publisher = await dialect.publisher()
    probe = _probe(model, dialect.block_size(metrics))
    async with (
        _subscriber(client.url, options, publisher) or contextlib.nullcontext() as subscriber
    ):
        await client.call(COMPLETIONS, probe)
        events = await _events(facts, publisher, subscriber, options.events_seconds)
    caching = _caching(dialect, await client.call(COMPLETIONS, probe))
    found = Finding("ok", "engine", f"{facts.title} serves {model['id']}.")
    return [found, events, tokens, caching, dialect.load(metrics)]
