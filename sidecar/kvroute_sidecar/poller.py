"""Asks the engine over HTTP for its health, its models, its load and TensorRT-LLM's events."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from math import inf
from pathlib import Path

import aiohttp

from kvroute_common.adapter_file import read_adapters
from kvroute_common.engine_keys import REFUSED_STATUSES, EngineKeys
from kvroute_common.errors import UserError
from kvroute_sidecar.adapters import Change
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.core import SidecarCore
from kvroute_sidecar.engines.base import MODELS_PATH, Reading
from kvroute_sidecar.events import MalformedError

log = logging.getLogger(__name__)

# Rendering /metrics costs a real engine some milliseconds, and routers count their own requests.
BUSY_SECONDS = 0.25
IDLE_SECONDS = 1.0
DESCRIBE_SECONDS = 3.0
# TensorRT-LLM holds a request for up to two seconds, and SGLang's /health for one.
TIMEOUT_SECONDS = 4.0
EVENTS_TIMEOUT_SECONDS = 30.0
# Loading may download an adapter, and SGLang unloads one only once its requests have ended.
ADAPTER_TIMEOUT_SECONDS = 600.0
EVENTS_PAUSE_SECONDS = 0.02
# A busy engine can be slow to answer once. One that refuses, or says it is ill, is believed.
MAX_HEALTH_TIMEOUTS = 2
MAX_BODY_BYTES = 64 * 2**20

UNREACHABLE = (aiohttp.ClientError, OSError, MalformedError)


class EngineClient:
    """Its requests raise one of UNREACHABLE."""

    def __init__(self, url: str, api_key: EngineKeys | str | None = None) -> None:
        self._keys = EngineKeys.of(api_key)
        self._url = url.rstrip("/")
        self._unserved: set[str] = set()
        self.refused_key = False
        self._session = aiohttp.ClientSession(
            # vLLM closes a connection that has been idle for five seconds.
            connector=aiohttp.TCPConnector(keepalive_timeout=4),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )

    async def request(
        self, method: str, path: str, timeout_seconds: float = TIMEOUT_SECONDS, json: object = None
    ) -> tuple[int, bytes]:
        timeout = aiohttp.ClientTimeout(total=timeout_seconds)
        # Redirects stay on: SGLang and older vLLM send /metrics to /metrics/.
        async with await self._keys.request(
            self._session, method, self._url + path, json=json, timeout=timeout
        ) as response:
            self.refused_key |= response.status in REFUSED_STATUSES
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise MalformedError(f"{path} is over {MAX_BODY_BYTES} bytes")
            return response.status, bytes(body)

    async def is_healthy(self, paths: Iterable[str]) -> bool:
        for path in paths:
            if path not in self._unserved:
                status, _ = await self.request("GET", path)
                if status != 404:
                    return status == 200
                self._unserved.add(path)
        return False

    async def pages(self, paths: Iterable[str]) -> dict[str, bytes]:
        """A path that gave 404 is not asked for again until `forget`."""
        pages = {}
        for path in paths:
            if path not in self._unserved:
                status, body = await self.request("GET", path)
                if status == 200:
                    pages[path] = body
                elif status == 404:
                    self._unserved.add(path)
        return pages

    async def timely_pages(self, paths: Iterable[str]) -> dict[str, bytes]:
        """One page that hangs costs only itself. Raises TimeoutError if then there are none."""
        pages: dict[str, bytes] = {}
        timeout = None
        for path in paths:
            try:
                pages |= await self.pages([path])
            except TimeoutError as error:
                timeout = error
        if timeout and not pages:
            raise timeout
        return pages

    def forget(self) -> None:
        self._unserved.clear()
        self.refused_key = False

    async def close(self) -> None:
        await self._session.close()


class Poller:
    """Each `watch_` method runs until it is cancelled."""

    def __init__(self, config: SidecarConfig, core: SidecarCore, wake: Callable[[], None]) -> None:
        keys = EngineKeys(config.engine_api_key, config.engine_api_key_file)
        self.client = EngineClient(config.engine_url, keys)
        self._dialect = core.dialect
        self._core, self._wake = core, wake
        self._described_at = -inf
        self._describing = asyncio.Lock()
        self._activity = asyncio.Event()
        self._has_worked = False

    def on_activity(self) -> None:
        """Ends an idle wait, so that the load is read soon after an engine starts to work."""
        self._has_worked = True
        self._activity.set()

    async def watch_health(self) -> None:
        timeouts, was_healthy = 0, False
        while True:
            try:
                healthy, timeouts = await self.client.is_healthy(self._dialect.health_paths), 0
            except TimeoutError:
                timeouts += 1
                healthy = was_healthy and timeouts < MAX_HEALTH_TIMEOUTS
            except UNREACHABLE:
                healthy = False
            if not healthy:
                self._start_over("")
            elif not timeouts and time.monotonic() - self._described_at >= DESCRIBE_SECONDS:
                await self._describe()
            if healthy and not was_healthy and not self._dialect.reading_stalls_when_idle:
                # The first heartbeat that says ready then has the ranks and the block size.
                await self._read()
            self._core.on_health(healthy, time.monotonic())
            self._wake()
            was_healthy = healthy
            await asyncio.sleep(IDLE_SECONDS if healthy else BUSY_SECONDS)

    async def watch_load(self) -> None:
        while True:
            self._activity.clear()
            await self._read()
            self._wake()
            if self._is_busy:
                self._activity.set()
            timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._activity.set)
            await asyncio.sleep(BUSY_SECONDS)
            await self._activity.wait()
            timer.cancel()

    async def watch_events(self) -> None:
        while True:
            try:
                status, body = await self.client.request(
                    "POST", self._dialect.events_path, EVENTS_TIMEOUT_SECONDS
                )
            except UNREACHABLE:
                status, body = 0, b""
            if status == 200:
                self._core.on_polled_events(body, time.monotonic())
            else:
                # The engine may have drained events into a reply that never came.
                self._core.on_interruption(None, time.monotonic())
            self._wake()
            await asyncio.sleep(EVENTS_PAUSE_SECONDS if status == 200 else BUSY_SECONDS)

    async def watch_adapters(self, file: Path) -> None:
        adapters, routes = self._core.adapters, self._dialect.adapter_routes
        if routes is None:
            raise UserError("--adapters-file: this engine cannot load adapters while it runs")
        try:
            adapters.on_wanted(read_adapters(file))
        except ValueError as error:
            raise UserError(str(error)) from error
        while True:
            change = adapters.next_change(time.monotonic()) if self._core.state == "ready" else None
            self._wake()
            if change:
                failure = await self._change_adapter(change, *routes)
                adapters.on_done(change, failure, time.monotonic())
                await self._describe()
            await asyncio.sleep(EVENTS_PAUSE_SECONDS if change else IDLE_SECONDS)
            try:
                adapters.on_wanted(read_adapters(file))
                adapters.list_problem = ""
            except ValueError as error:
                adapters.list_problem = str(error)

    async def _change_adapter(self, change: Change, load: str, unload: str) -> str:
        """Returns why it failed, or nothing."""
        route = load if change.path else unload
        body = {"lora_name": change.name} | ({"lora_path": change.path} if change.path else {})
        try:
            status, reply = await self.client.request("POST", route, ADAPTER_TIMEOUT_SECONDS, body)
        except UNREACHABLE as error:
            return f"{route} did not answer ({type(error).__name__})"
        if status != 200:
            return f"{route} answered {status}: {reply[:400].decode(errors='replace')!r}"
        log.info("%s the adapter %s", "loaded" if change.path else "unloaded", change.name)
        return ""

    async def _describe(self) -> None:
        try:
            # In turn, or a list of adapters from before a change could come after it.
            async with self._describing:
                pages = await self.client.pages(self._dialect.description_paths)
            self._core.on_description(self._dialect.describe(pages))
        except MalformedError as error:
            self._start_over(f"the engine's {MODELS_PATH} or server info cannot be read: {error}")
        except UNREACHABLE:
            return
        else:
            self._core.access_problem = ""
            self._described_at = time.monotonic()

    def _start_over(self, problem: str) -> None:
        """What comes up next may be another version of the engine."""
        if self.client.refused_key:
            problem = "the engine wants an API key: give the sidecar the right --engine-api-key"
        self._core.access_problem = problem
        self._described_at = -inf
        self.client.forget()

    @property
    def _is_busy(self) -> bool:
        loads = (rank.load for rank in self._core.ranks)
        return bool(self._core.drain) or any(
            load.running_requests or load.waiting_requests for load in loads
        )

    async def _read(self) -> None:
        dialect = self._dialect
        may_ask = self._has_worked or self._is_busy or not dialect.reading_stalls_when_idle
        self._has_worked = False
        try:
            paths = dialect.reading_paths if may_ask else ()
            reading = dialect.read(await self.client.timely_pages(paths))
        except TimeoutError:
            return
        except UNREACHABLE as error:
            self._core.counts["malformed_engine_messages"] += isinstance(error, MalformedError)
            reading = Reading()
        self._core.on_reading(reading, time.monotonic())
