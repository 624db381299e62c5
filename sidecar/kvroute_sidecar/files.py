"""The sidecar's two folders: one for its checkpoint, and one shared with the engine's hooks."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from xxhash import xxh3_64_hexdigest

from kvroute_common.errors import UserError
from kvroute_sidecar import checkpoint
from kvroute_sidecar.core import SidecarCore

log = logging.getLogger(__name__)

# Well inside an engine's replay buffer, which holds 10,000 passes.
CHECKPOINT_SECONDS = 3.0
# A very large mirror is saved less often, so that saving takes at most this share of the time.
MAX_CHECKPOINT_SHARE = 0.01
DRAIN_POLL_SECONDS = 0.25


def prepare_folder(flag: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot use {flag} {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"cannot use {flag} {folder}: it is not writable")


def worker_folder(state_dir: Path, worker_id: str) -> Path:
    return state_dir / f"worker-{quote(worker_id, safe='')}"


class Checkpointer:
    def __init__(self, core: SidecarCore, folder: Path) -> None:
        prepare_folder("--state-dir", folder)
        # Sidecars can share a folder, and a worker's name need not be a good file name.
        name = xxh3_64_hexdigest(f"{core.config.pool}\0{core.config.worker_id}".encode())
        self._path = folder / f"mirror-{name}.checkpoint"
        self._core = core
        self._saved = self._progress()
        self._failing = False
        self._writing: asyncio.Future[None] | None = None

    def load(self) -> None:
        try:
            self._core.resume(self._path.read_bytes(), time.monotonic())
            log.info("resumed from %s", self._path)
        except FileNotFoundError:
            pass
        except (OSError, checkpoint.UnusableCheckpointError) as error:
            self._core.counts["checkpoint_failures"] += 1
            log.warning("ignoring the checkpoint %s: %s", self._path, error)

    async def keep_saving(self) -> None:
        pause_seconds = CHECKPOINT_SECONDS
        while True:
            await asyncio.sleep(pause_seconds)
            cpu_seconds = await self.save()
            pause_seconds = max(CHECKPOINT_SECONDS, cpu_seconds / MAX_CHECKPOINT_SHARE)

    async def save(self) -> float:
        """Returns the CPU time for which it held up the event loop."""
        if self._writing is not None:
            # A cancelled save leaves its thread running.
            await asyncio.wait([self._writing])
        if (progress := self._progress()) == self._saved:
            return 0.0
        started = time.thread_time()
        data = self._core.checkpoint()
        cpu_seconds = time.thread_time() - started
        loop = asyncio.get_running_loop()
        self._writing = loop.run_in_executor(None, checkpoint.write, self._path, data)
        try:
            await asyncio.shield(self._writing)
        except OSError as error:
            self._core.counts["checkpoint_failures"] += 1
            if not self._failing:
                log.warning("cannot write the checkpoint %s: %s", self._path, error.strerror)
            self._failing = True
        else:
            self._core.counts["checkpoints"] += 1
            self._saved, self._failing = progress, False
        return cpu_seconds

    def _progress(self) -> tuple[int, int]:
        return self._core.counts["batches"], self._core.counts["engine_restarts"]


async def watch_drain_files(core: SidecarCore, folder: Path, wake: Callable[[], None]) -> None:
    """The engine's preStop hook creates `drain` and awaits `done`. Its postStart removes both."""
    request, done, warned = folder / "drain", folder / "done", False
    while True:
        try:
            asked_at = request.stat().st_mtime
        except OSError:
            if core.drain:
                log.info("the drain was called off")
                core.drain = None
                wake()
        else:
            if core.drain is None:
                # The file's age counts, so that a restarted sidecar keeps the first deadline.
                age_seconds = max(0.0, time.time() - asked_at)
                core.start_drain(core.config.drain_seconds - age_seconds, time.monotonic())
                wake()
            if core.has_left and not done.exists():
                try:
                    done.touch()
                    log.info("drained")
                except OSError as error:
                    if not warned:
                        log.error("cannot create %s: %s", done, error.strerror)
                    warned = True
        await asyncio.sleep(DRAIN_POLL_SECONDS)
