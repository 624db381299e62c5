"""Examines a router through its admin port, from what it has already seen."""

from collections import Counter
from typing import Any
from urllib.parse import urlencode

import msgspec
from prometheus_client.samples import Sample

from kvroute.doctor.client import Client
from kvroute.doctor.findings import Finding
from kvroute_common.status import PoolStatus
from kvroute_router.base.names import listed

# The self-checks that fail when our tokens differ from the engines'.
_TOKEN_CHECKS = ("prompt_length", "blocks_reported")
_TOKEN_REASONS = ("TokenizerMismatch", "TemplateMismatch", "TokensDiffer", "TokenizationFailing")


def _names(ranks: list[dict[str, Any]]) -> str:
    return listed({rank["worker"] for rank in ranks})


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


async def examine_router(client: Client) -> list[Finding] | None:
    """None if the server is not a router's admin port."""
    listing = (await client.call("/pools")).fields
    if "pools" not in listing:
        # An earlier release has one pool, and no list.
        if (status := await _status(client, "")) is None:
            return None
        return await _examine_pool(client, "", status, await client.metrics())
    metrics, pools = await client.metrics(), listing["pools"]
    findings = [Finding("problem", "file", text) for text in listing["problems"]]
    if not pools:
        findings.append(Finding("problem", "file", "The models file lists no pool."))
    for pool in pools:
        name, found = pool["pool"], []
        query = f"?{urlencode({'pool': name})}"
        if (status := await _status(client, query)) is None:
            found.append(
                Finding("problem", "pool", f"Not running: {pool['problem'] or 'starting'}.")
            )
        else:
            own = [sample for sample in metrics if sample.labels.get("pool", name) == name]
            found += await _examine_pool(client, query, status, own)
        prefix = f"{name}: " if len(pools) > 1 else ""
        findings += [each._replace(text=prefix + each.text) for each in found]
    return findings


async def _status(client: Client, query: str) -> PoolStatus | None:
    try:
        return msgspec.convert((await client.call(f"/status{query}")).fields, PoolStatus)
    except msgspec.ValidationError:
        return None


async def _examine_pool(
    client: Client, query: str, status: PoolStatus, metrics: list[Sample]
) -> list[Finding]:
    ranks = (await client.call(f"/workers{query}")).fields.get("workers", [])
    results: Counter[str] = Counter()
    for sample in metrics:
        if sample.name == "kvroute_self_checks_total" and sample.labels["check"] in _TOKEN_CHECKS:
            results[sample.labels["result"]] += int(sample.value)
    findings = [_workers(status, ranks), _events(ranks), _tokens(status, results)]
    health = status.cache_routing
    if not health.ok and health.reason not in _TOKEN_REASONS:
        findings.append(Finding("problem", "routing", health.message))
    if status.cache_room and not status.cache_room.ok:
        findings.append(Finding("problem", "cache", status.cache_room.message))
    if status.credentials and not status.credentials.ok:
        findings.append(Finding("problem", "keys", f"Check them: {status.credentials.message}."))
    return findings
