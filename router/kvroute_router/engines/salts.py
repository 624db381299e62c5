"""A key's salt, and the client's own, as the one `cache_salt` that an engine gets."""

import hashlib
import re
from typing import Any

from kvroute_router.base.errors import ApiError

# What every engine takes. vLLM refuses a long salt, or one with "@", "/" or "\".
_PLAIN = re.compile(r"[\w.:+=-]{1,128}", re.ASCII)


def checked(value: Any, field: str) -> str:
    if value is not None and not isinstance(value, str):
        raise ApiError(400, "invalid_field", f"'{field}' must be a string.")
    return value or ""


def digest(*salts: str) -> str:
    return hashlib.sha256("\n".join(salts).encode(errors="replace")).hexdigest()


def combined(key_salt: str, own: str) -> str:
    """A client may split its key's cache further, and cannot leave it."""
    if not key_salt:
        return own
    if own:
        return digest(key_salt, own)
    return key_salt if _PLAIN.fullmatch(key_salt) else digest(key_salt)
