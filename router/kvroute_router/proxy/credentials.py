"""The API keys and the TLS certificate, read from files and again whenever those change."""

import asyncio
import logging
import ssl
import time
from pathlib import Path

from kvroute_common.errors import UserError
from kvroute_common.status import RoutingHealth
from kvroute_router.base.reloaded import RELOAD_SECONDS, Reloaded
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.requests.keys import ApiKeys

log = logging.getLogger(__name__)


def _left_out(keys: ApiKeys) -> str:
    more = f" (and {len(keys.problems) - 1} more)" if keys.problems[1:] else ""
    return f"the API keys file has a line that is ignored: {keys.problems[0]}{more}"


def _load_keys(content: bytes) -> ApiKeys:
    keys = ApiKeys(content)
    if keys.problems:
        log.warning("%s", _left_out(keys))
    if not keys:
        log.warning("the API keys file has no key: all requests are refused")
    return keys


class Credentials:
    """The constructor raises UserError."""

    def __init__(self, settings: ProxySettings) -> None:
        self.keys: Reloaded[ApiKeys] | None = None
        self._engine_keys = settings.engine_keys
        self._certificate: Reloaded[ssl.SSLContext] | None = None
        if path := settings.api_keys_file:
            self.keys = Reloaded("API keys", [path], _load_keys)
            if (keys := self.keys.value).problems and not keys:
                raise UserError(f"{path} has no usable API key: {keys.problems[0]}")
        if cert := settings.tls_cert:
            key = settings.tls_key
            paths = [cert, key] if key else [cert]
            self._certificate = Reloaded("the certificate", paths, lambda _: _server_tls(cert, key))

    def health(self) -> RoutingHealth:
        """What is wrong with the keys or the certificate, in words that quote no key."""
        if engine := self._engine_keys.refusing_engine(time.monotonic()):
            message = f"the engine at {engine} takes none of the router's engine keys"
            return RoutingHealth(False, "EngineKeyRefused", message)
        for files in (self.keys, self._certificate):
            if files and files.problem:
                return RoutingHealth(False, "ReloadFailed", files.problem)
        if self.keys and self.keys.value.problems:
            return RoutingHealth(False, "BadKeyLines", _left_out(self.keys.value))
        return RoutingHealth(True, "Valid")

    def server_tls(self) -> ssl.SSLContext | None:
        """A context that gives each handshake the latest certificate."""
        certificate = self._certificate
        if certificate is None:
            return None

        def use_latest(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = certificate.value

        certificate.value.sni_callback = use_latest
        return certificate.value

    async def keep_fresh(self) -> None:
        while watched := [files for files in (self.keys, self._certificate) if files]:
            await asyncio.sleep(RELOAD_SECONDS)
            for files in watched:
                await asyncio.to_thread(files.refresh)


def _server_tls(cert: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise ValueError("expected a PEM certificate and its unencrypted private key") from None
    return context
