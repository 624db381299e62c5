"""The few calls that the operator makes to the API server."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import urllib3
from kubernetes import client, config

from kvroute_common.errors import UserError
from kvroute_operator.kinds import Kind
from kvroute_operator.planning.drift import FIELD_MANAGER
from kvroute_operator.spec import Object

PAGE_SIZE = 200


class ApiError(Exception):
    """`status` is 0 when the server did not answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def load_configuration() -> client.Configuration:
    """The pod's service account, or else the kubeconfig: the order in which kopf looks."""
    configuration = client.Configuration()
    try:
        config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    except config.ConfigException:
        try:
            config.load_kube_config(client_configuration=configuration)  # type: ignore[no-untyped-call]
        except Exception as error:  # A damaged file raises whatever its parser does.
            raise UserError(f"not in a cluster, and no usable kubeconfig: {error}") from error
    configuration.retries = 0
    return configuration


class Api:
    """Runs the blocking client in its own threads. Writes stop once `may_write` is false."""

    def __init__(
        self,
        configuration: client.Configuration,
        threads: int,
        timeout_seconds: float,
        may_write: Callable[[], bool] = lambda: True,
    ) -> None:
        configuration.connection_pool_maxsize = threads
        self._client = client.ApiClient(configuration)
        self._threads = ThreadPoolExecutor(threads)
        self._timeout_seconds = timeout_seconds
        self._may_write = may_write

    def _send(
        self, method: str, path: str, body: Object | None, media_type: str, query: Object
    ) -> Object:
        if method != "GET" and not self._may_write():
            raise ApiError(0, "this operator is not the leader")
        request = self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": media_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = self._client.call_api(*request, _request_timeout=self._timeout_seconds)
            data = response.read()  # type: ignore[no-untyped-call]
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            # The pool's other connections are likely as dead as this one.
            self._client.rest_client.pool_manager.clear()
            raise ApiError(0, f"the API server did not answer: {error}") from error
        try:
            answer = msgspec.json.decode(data, type=Object)
        except msgspec.DecodeError:
            raise ApiError(response.status, f"{method} {path}: {data[:200]!r}") from None
        if response.status >= 300:
            raise ApiError(response.status, answer.get("message", f"HTTP {response.status}"))
        return answer

    async def request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        media_type: str = "application/json",
        **query: object,
    ) -> Object:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._send, method, path, body, media_type, query
        )

    async def unless(
        self, status: int, method: str, path: str, body: Object | None = None
    ) -> Object | None:
        """None if the answer has this status."""
        try:
            media_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
            return await self.request(method, path, body, media_type)
        except ApiError as error:
            if error.status != status:
                raise
            return None

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    async def apply(self, path: str, manifest: Object) -> Object:
        media_type = "application/apply-patch+yaml"
        return await self.request(
            "PATCH", path, manifest, media_type, fieldManager=FIELD_MANAGER, force="true"
        )

    async def list_all(
        self, kind: Kind, namespace: str | None, keep: Callable[[Object], Object], **query: Any
    ) -> tuple[list[Object], int]:
        """What `keep` makes of every item, and the list's resource version."""
        items: list[Object] = []
        while True:
            page = await self.request("GET", kind.path(namespace), limit=PAGE_SIZE, **query)
            items += map(keep, page["items"] or ())
            if not page["metadata"].get("continue"):
                return items, int(page["metadata"]["resourceVersion"])
            query["continue"] = page["metadata"]["continue"]
