"""A relay on loopback between an operator and the API server. It can fail, and it sees writes."""

import asyncio
import ssl
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from aiohttp import web
from kubernetes import client, config

from kvroute_common.serving import listen


class Write(NamedTuple):
    time: float
    method: str
    path: str


class Relay:
    """It adds no credentials: the operator's own token decides what is allowed."""

    def __init__(self):
        self._upstream = client.Configuration()
        config.load_kube_config(client_configuration=self._upstream)
        # Every request but reads and the leader's lease.
        self.writes = []
        # Answer with this status. The lease is spared, or losing it would hide the rest.
        self.status = None
        self.mutes_watches = False
        self._connections, self._silent = set(), set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{self._call(self._start())}"

    def silence_open_connections(self):
        """They stay open and carry nothing more. New ones work."""
        self._silent |= set(self._connections)

    def fail_with(self, status):
        self.status = status
        for transport in set(self._connections):
            self._loop.call_soon_threadsafe(transport.close)

    def close(self):
        self._call(self._runner.cleanup())
        self._call(self._session.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        tls = ssl.create_default_context(cafile=self._upstream.ssl_ca_cert)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=0), timeout=aiohttp.ClientTimeout()
        )
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        return await listen(self._runner, "127.0.0.1", 0)

    async def _hang_if_silent(self, request):
        if request.transport in self._silent or (self.mutes_watches and "watch" in request.query):
            await asyncio.Event().wait()

    async def _handle(self, request):
        self._connections.add(request.transport)
        await self._hang_if_silent(request)
        is_lease = "/leases" in request.path
        if self.status and not is_lease:
            failure = {"kind": "Status", "code": self.status, "message": "the relay refuses"}
            return web.json_response(failure, status=self.status)
        if request.method != "GET" and not is_lease:
            self.writes.append(Write(time.monotonic(), request.method, request.path))
        passed = ("Authorization", "Content-Type", "Accept")
        headers = {name: request.headers[name] for name in passed if name in request.headers}
        url, body = self._upstream.host + request.raw_path, await request.read() or None
        async with self._session.request(request.method, url, headers=headers, data=body) as answer:
            headers = {"Content-Type": answer.content_type}
            response = web.StreamResponse(status=answer.status, headers=headers)
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await self._hang_if_silent(request)
                    await response.write(chunk)
            return response
