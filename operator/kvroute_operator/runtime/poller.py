"""Asks for what no watch shows: the routers' status, and why a pod's volumes do not mount."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import msgspec
from yarl import URL

from kvroute_common.status import PoolStatus, RoutingHealth
from kvroute_operator.kinds import EVENT, POD
from kvroute_operator.manifests.model import COMPONENT_LABEL, pool_name
from kvroute_operator.manifests.pods import ADMIN_PORT
from kvroute_operator.planning.problems import POOL_NOT_RUNNING, waits_for_volumes
from kvroute_operator.runtime.api import Api, ApiError
from kvroute_operator.runtime.store import Key, Store
from kvroute_operator.spec import Object

log = logging.getLogger(__name__)

POLL_SECONDS = 2
MOUNT_POLL_SECONDS = 10
# A router's last report stands until it has missed this many polls.
MISSES_TOLERATED = 2
MAX_REPORT_BYTES = 8 << 20


class Answer(NamedTuple):
    report: PoolStatus | None = None
    misses: int = 0


class _Error(msgspec.Struct):
    message: str


class _Refusal(msgspec.Struct):
    error: _Error


async def _ask(session: aiohttp.ClientSession, url: URL, last: Answer) -> Answer | None:
    """None from an endpoint's router that has not read of the pool yet."""
    try:
        async with session.get(url, allow_redirects=False) as response:
            if response.status == 404 and url.query:
                return None
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_REPORT_BYTES:
                    raise ValueError("the report is too long")
        if response.status == 503 and url.query:
            cause = msgspec.json.decode(body, type=_Refusal).error.message
            health = RoutingHealth(False, POOL_NOT_RUNNING, cause)
            return Answer(PoolStatus(router="", ready=False, cache_routing=health))
        response.raise_for_status()
        return Answer(msgspec.json.decode(body, type=PoolStatus))
    except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
        log.debug("no report from %s: %r", url, error)
        return Answer(last.report if last.misses < MISSES_TOLERATED else None, last.misses + 1)


class Poller:
    def __init__(self, api: Api, store: Store, changed: Callable[[Key], None]) -> None:
        self._api, self._store, self._changed = api, store, changed
        self._answers: dict[Key, dict[str, Answer]] = {}
        self.mount_failures: dict[Key, dict[str, str]] = {}

    def reports(self, key: Key) -> dict[str, PoolStatus | None]:
        return {pod: answer.report for pod, answer in self._answers.get(key, {}).items()}

    def _status_urls(self, owner: Key) -> dict[str, URL]:
        return {
            pod["metadata"]["name"]: URL.build(
                scheme="http", host=pod["status"]["podIP"], port=ADMIN_PORT, path="/status"
            )
            for pod in self._store.objects(POD, owner)
            if pod["metadata"]["labels"].get(COMPONENT_LABEL) == "router"
            and pod["status"].get("phase") == "Running"
            and "podIP" in pod["status"]
        }

    async def _poll_routers(self, session: aiohttp.ClientSession, key: Key) -> None:
        urls, front = self._status_urls(key), self._store.front(key)
        if front != key and (live := self._store.owner(key)):
            query = {"pool": pool_name(key.namespace, live["metadata"]["name"])}
            urls |= {pod: url % query for pod, url in self._status_urls(front).items()}
        before, last = self.reports(key), self._answers.get(key, {})
        answers = await asyncio.gather(
            *(_ask(session, urls[p], last.get(p, Answer())) for p in urls)
        )
        self._answers[key] = {pod: each for pod, each in zip(urls, answers, strict=True) if each}
        # Time passes for the autoscaler even when a report repeats.
        if self.reports(key) != before or any(before.values()):
            self._changed(key)

    async def keep_polling_routers(self) -> None:
        timeout = aiohttp.ClientTimeout(total=POLL_SECONDS)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
            while True:
                keys = self._store.models()
                self._answers = {key: self._answers.get(key, {}) for key in keys}
                polls = [self._poll_routers(session, key) for key in keys]
                await asyncio.gather(asyncio.sleep(POLL_SECONDS), *polls)

    async def _mount_failure(self, pod: Object) -> str:
        metadata = pod["metadata"]
        selector = f"involvedObject.uid={metadata['uid']},reason=FailedMount"
        try:
            events, _ = await self._api.list_all(
                EVENT, metadata["namespace"], dict, fieldSelector=selector
            )
        except ApiError as error:
            log.debug("cannot read Events: %s", error)
            return ""
        return min((event.get("message", "") for event in events), default="")

    async def keep_polling_mounts(self) -> None:
        while True:
            found: dict[Key, dict[str, str]] = {}
            for key in self._store.owners():
                waiting = filter(waits_for_volumes, self._store.objects(POD, key))
                for pod in itertools.islice(waiting, 5):
                    if failure := await self._mount_failure(pod):
                        found.setdefault(key, {})[pod["metadata"]["name"]] = failure
            before, self.mount_failures = self.mount_failures, found
            for key in before.keys() | found.keys():
                self._changed(key)
            await asyncio.sleep(MOUNT_POLL_SECONDS)
