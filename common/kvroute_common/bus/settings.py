"""Where NATS is and how to log in, checked before anything connects."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kvroute_common.errors import UserError

DEFAULT_PORT = 4222
MAX_CREDENTIALS_BYTES = 2**20

_CREDENTIALS = re.compile(
    r"BEGIN NATS USER JWT-*\s+(?P<jwt>[\w.=-]+)\s.*"
    r"BEGIN USER NKEY SEED-*\s+(?P<seed>SU[A-Z2-7]{56})",
    re.DOTALL,
)


@dataclass(frozen=True)
class Server:
    """`url` has no secret in it, and may be logged. A user with no password is a token."""

    url: str
    user: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)


def parse_servers(urls: str, user: str | None = None, password: str | None = None) -> list[Server]:
    """Reads a comma-separated list. Errors name a URL by its place, since it may hold a secret."""
    if bool(user) != bool(password):
        raise UserError("--nats-user and --nats-password go together")
    servers = []
    for place, text in enumerate(filter(None, map(str.strip, urls.split(","))), start=1):
        try:
            parts = urlsplit(text if "://" in text else f"nats://{text}")
            host, port = parts.hostname, parts.port or DEFAULT_PORT
            if parts.scheme not in ("nats", "tls") or not host or parts.path.strip("/"):
                raise ValueError
        except ValueError:
            raise UserError(
                f"--nats: address {place} is not of the form nats://HOST:PORT or tls://HOST:PORT"
            ) from None
        address = f"[{host}]" if ":" in host else host
        servers.append(
            Server(
                f"{parts.scheme}://{address}:{port}",
                user or unquote(parts.username or "") or None,
                password or unquote(parts.password or "") or None,
            )
        )
    if not servers:
        raise UserError("--nats names no server")
    return servers


def read_credentials(path: Path) -> str:
    """A credentials file in the one layout that the client reads: it hangs on some others."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CREDENTIALS_BYTES).decode(errors="replace")
    except OSError as error:
        raise UserError(f"cannot read --nats-creds {path}: {error.strerror}") from error
    found = _CREDENTIALS.search(text)
    if found is None:
        raise UserError(f"--nats-creds {path} does not hold a user JWT followed by an NKey seed")
    return f"BEGIN NATS USER JWT\n{found['jwt']}\nBEGIN USER NKEY SEED\n{found['seed']}\n"


@dataclass(frozen=True)
class Security:
    """Files are read again for each connection, so that rotated ones are picked up."""

    credentials: Path | None = None
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    # The server waits for the TLS handshake before it says anything.
    tls_first: bool = False

    def check(self) -> None:
        if self.key and not self.certificate:
            raise UserError("--nats-key needs --nats-cert")
        if self.credentials:
            read_credentials(self.credentials)
        self.tls_context()

    def tls_context(self) -> ssl.SSLContext | None:
        if not (self.ca or self.certificate or self.tls_first):
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except OSError as error:
            raise UserError(f"cannot load --nats-ca {self.ca}: {error.strerror}") from error
        if self.certificate:
            try:
                # The empty password makes an encrypted key an error instead of a prompt.
                context.load_cert_chain(self.certificate, self.key, password="")
            except OSError as error:
                raise UserError(
                    f"cannot load --nats-cert {self.certificate} and its key: {error.strerror}"
                ) from error
        return context
