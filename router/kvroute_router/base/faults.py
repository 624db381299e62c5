"""How an attempt on a worker can go wrong, and who can turn out to be at fault."""

import errno
from enum import StrEnum
from typing import NamedTuple


class Fault(StrEnum):
    """What was seen. Whose fault it was shows only in comparison."""

    UNREACHABLE = "unreachable"
    # It does not accept the router's own key.
    LOCKED = "locked"
    # The connection broke, or the engine said that it had died.
    CRASHED = "crashed"
    STALLED = "stalled"
    ERROR = "error"
    # A reply that is none of the API's: a redirect, a web page, an empty stream.
    GARBLED = "garbled"
    FULL = "full"
    DENIED = "denied"
    UNSUPPORTED = "unsupported"
    INVALID = "invalid"

    @property
    def is_refusal(self) -> bool:
        """The engine says that the request is at fault."""
        return self in (Fault.DENIED, Fault.UNSUPPORTED, Fault.INVALID)

    @property
    def may_be_a_death(self) -> bool:
        return self in (Fault.CRASHED, Fault.STALLED)


_BY_STATUS = {
    **dict.fromkeys((401, 403), Fault.DENIED),
    **dict.fromkeys((404, 405, 501), Fault.UNSUPPORTED),
    **dict.fromkeys((429, 503, 529), Fault.FULL),
    408: Fault.ERROR,
}
# How vLLM's server says that the process behind it has died.
_LAST_WORDS = (b"EngineCore encountered", b"EngineDeadError")


def fault_of(status: int, body: bytes = b"") -> Fault:
    """For a status other than 2xx."""
    if status >= 500 and any(words in body for words in _LAST_WORDS):
        return Fault.CRASHED
    usual = Fault.ERROR if status >= 500 else Fault.INVALID if status >= 400 else Fault.GARBLED
    return _BY_STATUS.get(status, usual)


def is_own_limit(error: BaseException) -> bool:
    """Whether connecting failed for want of something in this process or on its machine."""
    own = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
    return isinstance(error, OSError) and error.errno in own


class Cause(StrEnum):
    SICK_WORKER = "sick_worker"
    FULL_WORKER = "full_worker"
    NO_WORKER = "no_worker"
    BAD_REQUEST = "bad_request"
    BAD_CLIENT = "bad_client"
    ROUTER_LIMIT = "router_limit"
    # There was nothing to compare with, or everything was failing.
    UNCLEAR = "unclear"


_BY_CODE = {
    **dict.fromkeys(("queue_full", "queue_timeout", "cache_full"), Cause.FULL_WORKER),
    "no_worker_available": Cause.NO_WORKER,
    "request_keeps_failing": Cause.BAD_REQUEST,
}


def cause_of_refusal(status: int, code: str) -> Cause:
    """For an answer that the router makes itself."""
    if code in _BY_CODE:
        return _BY_CODE[code]
    if status >= 500:
        return Cause.ROUTER_LIMIT
    return Cause.BAD_CLIENT if status in (401, 403, 408, 429) else Cause.BAD_REQUEST


class Kind(NamedTuple):
    """Requests of one kind ask the same of a worker, so one that fails some will fail the rest."""

    path: str = ""
    model: str | None = None
    # What an engine serves only if it was started for it, such as tools.
    features: tuple[str, ...] = ()
    # 0 below 4,096 prompt tokens, and one more for each doubling.
    size: int = 0

    def __str__(self) -> str:
        size = f"{2048 << self.size}+ tokens" if self.size else ""
        return ", ".join(filter(None, (self.path, self.model, *self.features, size))) or "any"


ANY_KIND = Kind()
