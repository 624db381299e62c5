"""HTTP calls to the server under examination."""

import json
from typing import Any, NamedTuple, Self

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kvroute_common.errors import UserError

MAX_REPLY_BYTES = 32 * 2**20


class Reply(NamedTuple):
    status: int
    text: str

    @property
    def fields(self) -> dict[str, Any]:
        """Empty unless the answer is a successful JSON object."""
        try:
            value = json.loads(self.text)
        except (ValueError, RecursionError):
            return {}
        return value if self.status == 200 and isinstance(value, dict) else {}


class Client:
    def __init__(self, url: str, api_key: str | None, timeout_seconds: float) -> None:
        self.url = url
        # Each data-parallel rank has its own cache and event socket. The doctor examines the first.
        headers = {"X-data-parallel-rank": "0"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        self._session = aiohttp.ClientSession(
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=timeout_seconds),
            connector=aiohttp.TCPConnector(force_close=True),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, path: str, body: dict[str, Any] | None = None) -> Reply:
        """A POST if there is a body. Raises UserError if there is no answer."""
        method, data = "POST" if body else "GET", bytearray()
        try:
            async with self._session.request(
                method, self.url + path, json=body, allow_redirects=False
            ) as response:
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES:
                        raise UserError(f"the answer to {method} {path} is too large")
                return Reply(response.status, data.decode(errors="replace"))
        except TimeoutError as error:
            raise UserError(f"no answer to {method} {path} within --timeout-seconds") from error
        except (aiohttp.ClientError, ValueError) as error:
            raise UserError(f"{method} {path} failed: {error}") from error

    async def metrics(self) -> list[Sample]:
        reply = await self.call("/metrics")
        try:
            families = list(text_string_to_metric_families(reply.text))
        except ValueError:
            return []
        return [sample for family in families for sample in family.samples]
