"""API keys, and what each says about its holder."""

import codecs
import hashlib
import secrets
from typing import NamedTuple

from kvroute_router.base.errors import ApiError
from kvroute_router.base.limits import MAX_NAME_CHARS

MAX_PRIORITY = 1000


class Identity(NamedTuple):
    tenant: str
    priority: int = 0
    salt: str = ""


def parse_priority(text: str) -> int:
    """Raises ValueError."""
    if len(text) > 8 or not text.isascii() or abs(priority := int(text)) > MAX_PRIORITY:
        raise ValueError(text)
    return priority


class ApiKeys:
    """Keys are looked up by a digest under a random secret, so timing says nothing about them."""

    def __init__(self, content: bytes) -> None:
        """Raises ValueError, with a message that names the line and quotes no key."""
        self._secret = secrets.token_bytes(32)
        self._identities: dict[bytes, Identity] = {}
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = content.decode("utf-16" if utf16 else "utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text") from None
        for number, line in enumerate(text.splitlines(), 1):
            key, *words = line.split() or ["#"]
            if key.startswith("#"):
                continue
            digest = self._digest(key)
            try:
                identity = _parse_identity(key, words)
                if self._identities.setdefault(digest, identity) != identity:
                    raise ValueError("an earlier line gives this key other attributes")
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None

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
    # A key that names no tenant is a tenant of its own.
    attributes = {"tenant": "key-" + hashlib.sha256(key.encode()).hexdigest()[:8]}
    for word in words:
        if word.startswith("#"):
            break
        name, _, value = word.partition("=")
        if name not in Identity._fields or not 0 < len(value) <= MAX_NAME_CHARS:
            raise ValueError("after the key, expected tenant=NAME, priority=N or salt=TEXT")
        attributes[name] = value
    try:
        priority = parse_priority(attributes.get("priority", "0"))
    except ValueError:
        message = f"priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}"
        raise ValueError(message) from None
    return Identity(attributes["tenant"], priority, attributes.get("salt", ""))
