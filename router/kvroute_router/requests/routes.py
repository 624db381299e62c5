"""What a client may ask for and who it is, for every front end. Nothing else reaches an engine."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from kvroute_router.base.errors import ApiError
from kvroute_router.requests.paths import PATHS

MODELS = "/v1/models"
# An engine gets none of a client's. Without Accept-Encoding it does not compress, so its events
# can be told apart.
WITHHELD_HEADERS = (
    *("accept-encoding", "x-data-parallel-rank", "x-trtllm-disagg-auth"),
    *("x-kvroute-priority", "x-kvroute-tenant", "x-kvroute-expected-tokens"),
)
KEY_HEADERS = ("authorization", "x-api-key")

_STORED_RESPONSE = re.compile(r"/v1/responses/(resp_[\w-]{1,200})(/cancel)?", re.ASCII)


def check_route(method: str, path: str) -> None:
    """Compares the path as it was sent, so that no spelling of another one can match."""
    if path in PATHS:
        allowed = "POST"
    elif path == MODELS or path.startswith(MODELS + "/"):
        allowed = "GET"
    elif stored := _STORED_RESPONSE.fullmatch(path):
        allowed = "POST" if stored[2] else "GET"
    else:
        routes = ", ".join((*PATHS, MODELS))
        raise ApiError(404, "unknown_route", f"No such route. This port serves {routes}.")
    if method != allowed:
        raise ApiError(405, "method_not_allowed", f"Use {allowed} here.", {"allow": allowed})


def check_encoding(headers: Mapping[str, str]) -> None:
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "unsupported_encoding", "Send the body uncompressed.")


def worker_header(worker: str) -> str:
    return quote(worker, safe=":/@[]=,+")


def presented_key(headers: Mapping[str, str]) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return (key if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip()
