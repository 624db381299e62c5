"""Lets one operator act at a time."""

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from socket import gethostname

from kvroute_common.errors import UserError
from kvroute_operator.kinds import LEASE
from kvroute_operator.runtime.api import Api, ApiError
from kvroute_operator.spec import Object

log = logging.getLogger(__name__)

# The leader stops writing well before anyone else may start.
DURATION_SECONDS = 15
RENEW_DEADLINE_SECONDS = 10
RETRY_SECONDS = 2
REQUEST_TIMEOUT_SECONDS = 2
# No credentials, no rights or no namespace: waiting would only look like standing by.
HOPELESS_STATUSES = (401, 403, 404)


class Lease:
    """Expiry is judged by how long the Lease has looked the same, so clocks need not agree."""

    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._path = LEASE.path(namespace, name)
        self._identity = f"{gethostname()}_{uuid.uuid4().hex[:8]}"
        self._held_until = 0.0
        self._seen: Object = {}
        self._seen_at = 0.0

    def is_held(self) -> bool:
        return time.monotonic() < self._held_until

    async def _claim(self) -> None:
        started = time.monotonic()
        live = await self._api.unless(404, "GET", self._path)
        spec = live.get("spec", {}) if live else {}
        if spec != self._seen:
            self._seen, self._seen_at = spec, time.monotonic()
        taken = spec.get("holderIdentity") not in (None, "", self._identity)
        if taken and time.monotonic() < self._seen_at + DURATION_SECONDS:
            self._held_until = 0.0
            return
        claim = {
            "metadata": live["metadata"] if live else {"name": self._name},
            "spec": {
                "holderIdentity": self._identity,
                "leaseDurationSeconds": DURATION_SECONDS,
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }
        # The resource version in the metadata makes all but one of several claims conflict.
        method, path = ("PUT", self._path) if live else ("POST", LEASE.path(self._namespace))
        if await self._api.unless(409, method, path, claim):
            self._held_until = started + RENEW_DEADLINE_SECONDS

    async def _try_claim(self) -> None:
        try:
            await self._claim()
        except ApiError as error:
            message = f"cannot claim the Lease {self._namespace}/{self._name}: {error}"
            if error.status in HOPELESS_STATUSES and not self.is_held():
                raise UserError(message) from error
            log.warning("%s", message)

    async def acquire(self) -> None:
        log.info("waiting to lead, by the Lease %s/%s", self._namespace, self._name)
        await self._try_claim()
        while not self.is_held():
            await asyncio.sleep(RETRY_SECONDS)
            await self._try_claim()
        log.info("leading as %s", self._identity)

    async def keep(self) -> None:
        while self.is_held():
            await asyncio.sleep(RETRY_SECONDS)
            # After a lapse another may have led, and what this one remembers is out of date.
            if self.is_held():
                await self._try_claim()
        raise UserError(f"lost the Lease {self._namespace}/{self._name}")

    async def release(self) -> None:
        """Spares the next leader its wait."""
        held, self._held_until = self.is_held(), 0.0
        with suppress(ApiError):
            live = await self._api.request("GET", self._path) if held else {}
            if live.get("spec", {}).get("holderIdentity") == self._identity:
                await self._api.request("PUT", self._path, live | {"spec": {}})
