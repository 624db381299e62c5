"""The API keys and the TLS certificate, read from files and again whenever those change."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from kvroute_common.errors import UserError
from kvroute_router.base.limits import MIB
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.requests.keys import ApiKeys

log = logging.getLogger(__name__)
T = TypeVar("T")

RELOAD_SECONDS = 1.0
MAX_FILE_BYTES = 16 * MIB


class Reloaded(Generic[T]):
    """A value made from files. It stays as it was while they are missing or wrong."""

    def __init__(self, what: str, paths: list[Path], load: Callable[[bytes], T]) -> None:
        self._what = f"{what} from {' and '.join(map(str, paths))}"
        self._paths = paths
        self._load = load
        self._problem = ""
        try:
            self._content = self._read()
            self.value = load(self._content)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot load {self._what}: {error}") from error

    def refresh(self) -> None:
        try:
            content = self._read()
            if content != self._content:
                self.value, self._content = self._load(content), content
                log.info("reloaded %s", self._what)
            self._problem = ""
        except (OSError, ValueError) as error:
            if str(error) != self._problem:
                log.warning("cannot reload %s, so nothing changes: %s", self._what, error)
            self._problem = str(error)

    def _read(self) -> bytes:
        if any(path.stat().st_size > MAX_FILE_BYTES for path in self._paths):
            raise ValueError(f"it is larger than {MAX_FILE_BYTES // MIB} MiB")
        return b"".join(path.read_bytes() for path in self._paths)


class Credentials:
    def __init__(self, settings: ProxySettings) -> None:
        self.keys: Reloaded[ApiKeys] | None = None
        self._certificate: Reloaded[ssl.SSLContext] | None = None
        if settings.api_keys_file:
            self.keys = Reloaded("API keys", [settings.api_keys_file], ApiKeys)
            if not self.keys.value:
                log.warning("%s has no API key: all requests are refused", settings.api_keys_file)
        if cert := settings.tls_cert:
            key = settings.tls_key
            paths = [cert, key] if key else [cert]
            self._certificate = Reloaded("the certificate", paths, lambda _: _server_tls(cert, key))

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
