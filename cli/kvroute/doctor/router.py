"""Examines a router through its admin port, from what it has already seen."""

from collections import Counter
from typing import Any

import msgspec

from kvroute.doctor.client import Client
from kvroute.doctor.findings import Finding
from kvroute_common.status import PoolStatus

NAMED_WORKERS = 5
# The self-checks that fail when our tokens differ from the engines'.
_TOKEN_CHECKS = ("prompt_length", "blocks_reported")
_TOKEN_REASONS = ("TokenizerMismatch", "TemplateMismatch", "TokensDiffer", "TokenizationFailing")


async def router_status(client: Client) -> PoolStatus | None:
    """None if the server is not a router's admin port."""
    try:
        return msgspec.convert((await client.call("/status")).fields, PoolStatus)
    except msgspec.ValidationError:
        return None


def _names(ranks: list[dict[str, Any]]) -> str:
    names = sorted({rank["worker"] for rank in ranks})
    more = f" and {len(names) - NAMED_WORKERS} more" if len(names) > NAMED_WORKERS else ""
    return ", ".join(names[:NAMED_WORKERS]) + more


def _workers(status: PoolStatus, ranks: list[dict[str, Any]]) -> Finding:
    if not ranks:
        advice = "Check that sidecars run, with the same --nats and --pool as the router."
        return Finding("problem", "workers", f"The router knows no worker. {advice}")
    if unhealthy := [rank for rank in ranks if rank["state"] == "unhealthy"]:
        return Finding("problem", "workers", f"Unhealthy: {_names(unhealthy)}.")
    if not status.ready:
        return Finding("problem", "workers", "The router is not ready. Check --min-workers.")
    ready = sum(worker.state == "ready" for worker in status.workers)
    return Finding("ok", "workers", f"{ready} of {len(status.workers)} are ready.")


def _events(ranks: list[dict[str, Any]]) -> Finding:
    if guessed := [rank for rank in ranks if rank["routing"] != "exact"]:
        text = (
            f"The router guesses the cache of {_names(guessed)}. Check that the engine has "
            "--kv-events-config and the sidecar --events, or run the doctor on the engine."
        )
        return Finding("problem", "events", text)
    if unsynced := [rank for rank in ranks if not rank["synced"]]:
        return Finding("unknown", "events", f"Waiting for a snapshot of {_names(unsynced)}.")
    if blocks := sum(rank["cached_blocks"] for rank in ranks):
        return Finding("ok", "events", f"They arrive: the router knows {blocks:,} cached blocks.")
    return Finding("unknown", "events", "No block is cached yet. Send a long prompt first.")


def _tokens(status: PoolStatus, results: Counter[str]) -> Finding:
    agreed, compared = results["agree"], results.total()
    text = f"Ours agreed with the engines' in {agreed:,} of {compared:,} comparisons."
    if status.cache_routing.reason in _TOKEN_REASONS:
        return Finding("problem", "tokens", f"{status.cache_routing.message} {text}")
    if not compared:
        return Finding("unknown", "tokens", "No request has been compared yet. Send a few first.")
    # A few disagreements are not yet enough for the router to name a cause.
    return Finding("ok" if agreed >= 0.8 * compared else "unknown", "tokens", text)


async def examine_router(client: Client, status: PoolStatus) -> list[Finding]:
    ranks = (await client.call("/workers")).fields.get("workers", [])
    results: Counter[str] = Counter()
    for sample in await client.metrics():
        if sample.name == "kvroute_self_checks_total" and sample.labels["check"] in _TOKEN_CHECKS:
            results[sample.labels["result"]] += int(sample.value)
    findings = [_workers(status, ranks), _events(ranks), _tokens(status, results)]
    health = status.cache_routing
    if not health.ok and health.reason not in _TOKEN_REASONS:
        findings.append(Finding("problem", "routing", health.message))
    if status.cache_room and not status.cache_room.ok:
        findings.append(Finding("problem", "cache", status.cache_room.message))
    return findings
