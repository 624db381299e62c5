"""API keys, and what each says about its holder."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from kvroute_common import secret_files
from kvroute_router.base.errors import ApiError
from kvroute_router.base.limits import MAX_NAME_CHARS

MAX_PRIORITY = 1000
_MAX_RATE_DIGITS = 15
_ATTRIBUTES = ("tenant", "priority", "salt", "models", "rpm", "tpm")
ATTRIBUTES_HELP = "tenant=NAME priority=N salt=TEXT models=A,B rpm=N tpm=N"


class Rates(NamedTuple):
    """What one key may use in a minute. None is no limit."""

    # Names the key to other routers without giving it away.
    account: str
    requests: int | None
    tokens: int | None


class Identity(NamedTuple):
    tenant: str
    priority: int = 0
    salt: str = ""
    # The only names that its requests may give as their model.
    models: frozenset[str] | None = None
    rates: Rates | None = None

    def may_use(self, model: str | None) -> bool:
        return self.models is None or model in self.models


def parse_priority(text: str) -> int:
    """Raises ValueError."""
    if len(text) > 8 or not text.isascii() or abs(priority := int(text)) > MAX_PRIORITY:
        raise ValueError(text)
    return priority


def claimed_identity(headers: Mapping[str, str]) -> Identity:
    """What a client says of itself, where no key says it. Raises ApiError."""
    tenant, priority = headers.get("x-kvroute-tenant", ""), headers.get("x-kvroute-priority")
    if len(tenant) > MAX_NAME_CHARS:
        raise bad_header("x-kvroute-tenant", f"at most {MAX_NAME_CHARS} characters")
    try:
        return Identity(tenant, parse_priority(priority) if priority else 0)
    except ValueError:
        expected = f"a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}"
        raise bad_header("x-kvroute-priority", expected) from None


def bad_header(name: str, expected: str) -> ApiError:
    return ApiError(400, "invalid_header", f"The header {name} must be {expected}.")


class ApiKeys:
    """Keys are looked up by a digest under a random secret, so timing says nothing about them."""

    def __init__(self, content: bytes) -> None:
        # One for each line that was left out. It names the line and quotes no key.
        self.problems: list[str] = []
        self._secret = secrets.token_bytes(32)
        self._identities: dict[bytes, Identity] = {}
        for number, line in enumerate(secret_files.lines(content), 1):
            key, *words = line.split() or ["#"]
            if key.startswith("#"):
                continue
            try:
                identity = _parse_identity(key, words)
                if self._identities.setdefault(self._digest(key), identity) != identity:
                    raise ValueError("an earlier line gives this key other attributes")
            except ValueError as error:
                self.problems.append(f"line {number}: {error}")

    def __len__(self) -> int:
        return len(self._identities)

    def identify(self, key: str) -> Identity:
        identity = self._identities.get(self._digest(key))
        if identity is None:
            message = "Send a valid API key, as 'Authorization: Bearer KEY'."
            raise ApiError(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})
        return identity

    def _digest(self, key: str) -> bytes:
        return hashlib.blake2s(key.encode(errors="surrogateescape"), key=self._secret).digest()


def _parse_identity(key: str, words: list[str]) -> Identity:
    attributes = _parse_attributes(words)
    if any("\ufffd" in word for word in (key, *attributes.values())):
        raise ValueError("it is not UTF-8 text")
    try:
        priority = parse_priority(attributes.get("priority", "0"))
    except ValueError:
        message = f"priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}"
        raise ValueError(message) from None
    models = frozenset(attributes["models"].split(",")) if "models" in attributes else None
    if models and "" in models:
        raise ValueError("models must be names with commas between them, and no spaces")
    digest = hashlib.sha256(key.encode()).hexdigest()
    requests, tokens = (_parse_rate(name, attributes.get(name)) for name in ("rpm", "tpm"))
    return Identity(
        # A key that names no tenant is a tenant of its own.
        attributes.get("tenant", f"key-{digest[:8]}"),
        priority,
        attributes.get("salt", ""),
        models,
        Rates(digest[:16], requests, tokens) if requests or tokens else None,
    )


def _parse_attributes(words: list[str]) -> dict[str, str]:
    attributes = {}
    for word in words:
        if word.startswith("#"):
            break
        name, _, value = word.partition("=")
        is_too_long = len(value) > MAX_NAME_CHARS and name != "models"
        if name not in _ATTRIBUTES or not value or is_too_long:
            raise ValueError(f"after the key, expected any of {ATTRIBUTES_HELP}")
        attributes[name] = value
    return attributes


def _parse_rate(name: str, text: str | None) -> int | None:
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_RATE_DIGITS and int(text)):
        raise ValueError(f"{name} must be a whole number above 0")
    return int(text)
