"""Runs a trial: the smallest request that shows whether an engine generates."""

import re
import secrets

import aiohttp

from kvroute_common.engine_keys import EngineKeys
from kvroute_router.base.faults import Fault, fault_of, is_own_limit
from kvroute_router.engines import dialect_of
from kvroute_router.models.patience import patience
from kvroute_router.routing.blame.trials import CHAT, EMBEDDINGS, TIMEOUT_SECONDS, Trial
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.worker import Target

MAX_REPLY_BYTES = 1 << 20
_TEXT = "Count to ten."
_has_answer = re.compile(
    rb'"(text|content|reasoning\w*)": ?"[^"]|"finish_reason": ?"(stop|length)"|"embedding"'
).search


async def run_trial(
    http: aiohttp.ClientSession, fleet: Fleet, keys: EngineKeys, trial: Trial
) -> tuple[Fault | None, Fault | None]:
    """What went wrong on the target, and what then went wrong on the witness."""
    try:
        fault = await _ask(http, fleet, keys, trial, trial.target)
        if fault is None or trial.witness is None:
            return fault, None
        return fault, await _ask(http, fleet, keys, trial, trial.witness)
    except OSError:
        # The router's own limit stood in the way, so neither side is the worse for it.
        return Fault.FULL, Fault.FULL


async def _ask(
    http: aiohttp.ClientSession, fleet: Fleet, keys: EngineKeys, trial: Trial, target: Target
) -> Fault | None:
    worker = target.worker
    body: dict[str, object] = {"model": trial.model} if trial.model else {}
    if trial.path == EMBEDDINGS:
        body["input"] = _TEXT
    else:
        messages = [{"role": "user", "content": _TEXT}]
        body |= {"stream": True, "max_tokens": 4}
        body |= {"messages": messages} if trial.path == CHAT else {"prompt": _TEXT}
    headers = {"x-request-id": f"kvroute-trial-{secrets.token_hex(8)}"}
    if len(worker.info.ranks) > 1:
        line, fields = dialect_of(worker.engine).pin_rank(target.rank)
        name, _, value = line.decode().strip().partition(": ")
        headers, body = headers | ({name: value} if name else {}), body | fields
    try:
        async with (
            patience(fleet, TIMEOUT_SECONDS),
            await keys.request(
                http,
                "POST",
                worker.url.rstrip("/") + trial.path,
                headers=headers,
                json=body,
                allow_redirects=False,
            ) as reply,
        ):
            if reply.status >= 300:
                return fault_of(reply.status)
            data = b""
            while len(data) < MAX_REPLY_BYTES and (more := await reply.content.readany()):
                data += more
            return _fault_in(data, reply.content_type == "text/event-stream")
    except TimeoutError:
        return Fault.STALLED
    except (aiohttp.ClientError, ValueError) as error:
        if is_own_limit(error):
            raise
        is_refused = isinstance(error, aiohttp.ClientConnectorError)
        return Fault.UNREACHABLE if is_refused else Fault.CRASHED


def _fault_in(data: bytes, is_stream: bool) -> Fault | None:
    if b'{"error"' in data:
        return Fault.ERROR
    return None if _has_answer(data) and (b"[DONE]" in data or not is_stream) else Fault.GARBLED
