"""Feeds one rank's cache every batch of its engine, once and in order, or says that it could not.

Batches are numbered from 0 in each engine process, and nothing names the process. So every replay
request starts at the last batch applied, the anchor. If the engine returns the same bytes, it is
the same process and the rest of the reply fills any gap. Other bytes, or none, mean a restart. A
reply that starts later means that the missing batches are gone.

While replay does not answer, the sequencer goes on without it and doubts the cache at each gap. It
keeps the last sure state as a fallback, and returns to it once replay answers again.
"""

import logging
from collections import deque
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from kvroute_sidecar.cache import RankCache
from kvroute_sidecar.engines.batches import END_OF_REPLAY
from kvroute_sidecar.events import Counts

log = logging.getLogger(__name__)

# A lost last batch shows no gap, so a quiet engine is asked this often.
POLL_SECONDS = 1.0
REPLY_SECONDS = 1.5
# How long live batches wait for a replay that does not answer.
PATIENCE_SECONDS = 2.5
MAX_HELD_BYTES = 8 * 2**20
MAX_HELD_BATCHES = 2**14
# More than an engine's replay buffer, whose batches may all arrive a second time, live.
MAX_FINGERPRINTS = 2**14


class Position(msgspec.Struct, frozen=True):
    """A cache as it stood before batch `next_seq`, and the fingerprint of the last one in it."""

    next_seq: int
    fingerprint: int
    cache: bytes


class ReplayRequest(NamedTuple):
    start: int
    # An earlier reply was left unfinished, and only a new socket keeps it out of this one.
    new_socket: bool


class _Held(NamedTuple):
    arrival: int
    seq: int
    payload: bytes


@dataclass
class _Asked:
    next_seq: int
    fingerprint: int
    # Live batches that arrived up to here were in the engine's buffer when it was asked.
    arrivals: int
    expires_at: float
    answered: bool = False
    progressed: bool = False


class Sequencer:
    def __init__(self, cache: RankCache, has_replay: bool, counts: Counts) -> None:
        self.cache = cache
        self.has_replay = has_replay
        self.next_seq = 0
        self.fallback: Position | None = None
        self.restarts = 0
        self.answered_at = -inf
        # Replies that brought new batches since one last came live.
        self.replays_since_live = 0
        self._counts = counts
        self._fingerprints: deque[int] = deque(maxlen=MAX_FINGERPRINTS)
        self._held: deque[_Held] = deque()
        self._held_bytes = self._arrivals = 0
        self._suspect = False
        # Whether the sequence began anew, and has not been interrupted, since the last start time.
        self._just_began = False
        self._waiting_since = inf
        self._asked: _Asked | None = None
        self._ask_at = -inf if has_replay else inf
        self._unfinished_reply = False

    @property
    def settled(self) -> bool:
        """Whether nothing waits for the replay socket."""
        return self._waiting_since == inf

    @property
    def due_at(self) -> float:
        asking = self._asked.expires_at if self._asked else self._ask_at
        return min(asking, self._waiting_since + PATIENCE_SECONDS)

    def position(self) -> Position:
        return Position(self.next_seq, self._last_fingerprint, self.cache.save())

    def resume(self, position: Position, fallback: Position | None, now: float) -> None:
        self._restore(position)
        self.fallback = fallback
        self.suspect(now)

    def on_live(self, seq: int, payload: bytes, now: float) -> None:
        self.replays_since_live = 0
        if self._without_replay:
            self._accept(seq, payload, now)
            return
        self._arrivals += 1
        self._held.append(_Held(self._arrivals, seq, payload))
        self._held_bytes += len(payload)
        self._release(now)
        while self._held_bytes > MAX_HELD_BYTES or len(self._held) > MAX_HELD_BATCHES:
            self._pop_held()

    def suspect(self, now: float) -> None:
        """Batches may have been missed, or the engine replaced: its connection broke, say."""
        self._ask_again(now)
        if not self.next_seq:
            return
        self._just_began = False
        if self._without_replay:
            self._doubt("the engine's events were interrupted")
        else:
            self._suspect = True
            self._waiting_since = min(self._waiting_since, now)

    def on_start_time(self, changed: bool, now: float) -> None:
        """The engine's start time was read. Its events may have told of the restart already."""
        if changed and self.has_replay:
            self.suspect(now)
        elif changed and not self._just_began:
            self.restart(now)
        self._just_began = False

    def restart(self, now: float) -> None:
        if self.next_seq:
            log.info("the engine of %s has restarted", self.cache.batcher.worker)
            self._counts["engine_restarts"] += 1
        self.restarts += 1
        self._just_began = True
        self.next_seq, self.fallback, self._suspect = 0, None, False
        self._fingerprints.clear()
        self.cache.restart()
        self._ask_again(now)
        # What is held may be the old process's, so it waits for the next reply.
        self._waiting_since = now if self._held else inf

    def poll(self, now: float) -> ReplayRequest | None:
        if now >= self._waiting_since + PATIENCE_SECONDS:
            self._stop_waiting("the engine's replay socket does not answer", now)
        if self._asked and now >= self._asked.expires_at:
            self._counts["replay_timeouts"] += 1
            self._ask_again(now)
        if self._asked or now < self._ask_at:
            return None
        anchor = self.fallback or Position(self.next_seq, self._last_fingerprint, b"")
        self._asked = _Asked(
            anchor.next_seq, anchor.fingerprint, self._arrivals, now + REPLY_SECONDS
        )
        request = ReplayRequest(max(0, anchor.next_seq - 1), self._unfinished_reply)
        self._unfinished_reply = True
        return request

    def on_replayed(self, seq: int, payload: bytes, now: float) -> None:
        asked = self._asked
        if asked is None:
            return
        self.answered_at, asked.expires_at = now, now + REPLY_SECONDS
        if not self.settled:
            self._waiting_since = now
        if seq == END_OF_REPLAY:
            self._on_end(asked, now)
        elif seq >= asked.next_seq - 1 and (asked.answered or self._open(asked, seq, payload, now)):
            self._take_replayed(asked, seq, payload, now)

    def _open(self, asked: _Asked, seq: int, payload: bytes, now: float) -> bool:
        """Judges a reply by its first batch, and says whether to read on."""
        if seq == asked.next_seq - 1 and xxh3_64_intdigest(payload) != asked.fingerprint:
            self.restart(now)
            return False
        if seq == max(0, asked.next_seq - 1):
            if self.fallback:
                self._restore(self.fallback)
        elif self.fallback:
            self.fallback = None
            self.suspect(now)
            return False
        elif self._suspect or (self._held and seq == self.next_seq):
            self.cache.doubt("the engine no longer has the batch that would identify it")
        asked.answered, self._suspect = True, False
        return True

    def _take_replayed(self, asked: _Asked, seq: int, payload: bytes, now: float) -> None:
        if seq < self.next_seq:
            if self._fingerprint_of(seq) not in (None, xxh3_64_intdigest(payload)):
                self.restart(now)
            return
        if seq > self.next_seq:
            if asked.progressed:
                # An engine drops the middle of a long reply if we read too slowly.
                self._ask_again(now)
                return
            self._skip_to(seq, "the engine no longer has the missing events")
        asked.progressed = True
        self._counts["replayed_batches"] += 1
        self._apply(payload)

    def _on_end(self, asked: _Asked, now: float) -> None:
        self._asked, self._unfinished_reply = None, False
        self._ask_at = now + POLL_SECONDS
        self.replays_since_live += asked.progressed
        if asked.answered:
            while self._held and self._held[0].arrival <= asked.arrivals:
                self._pop_held()
            self._release(now)
        elif asked.next_seq or self.fallback:
            self.restart(now)
        elif self._held and self._held[0].arrival <= asked.arrivals:
            self._stop_waiting("the engine's replay buffer is empty", now)
        else:
            self._release(now)

    def _release(self, now: float) -> None:
        while self._held and not self._suspect:
            _, seq, payload = self._held[0]
            if seq == self.next_seq:
                self._apply(payload)
            elif self._fingerprint_of(seq) != xxh3_64_intdigest(payload):
                break
            self._pop_held()
        if self._held or self._suspect:
            self._counts["gaps"] += self.settled
            self._waiting_since, self._ask_at = min(self._waiting_since, now), now
        else:
            self._waiting_since = inf
            if self._ask_at > now:
                self._ask_at = now + POLL_SECONDS

    def _stop_waiting(self, cause: str, now: float) -> None:
        self._doubt(cause)
        self._suspect, self._waiting_since = False, inf
        while self._held:
            _, seq, payload = self._pop_held()
            self._accept(seq, payload, now)
        self._waiting_since = inf

    def _accept(self, seq: int, payload: bytes, now: float) -> None:
        """Takes a live batch when there is no replay to ask."""
        if seq < self.next_seq:
            if self._fingerprint_of(seq) == xxh3_64_intdigest(payload):
                return
            self.restart(now)
        if seq > self.next_seq:
            self._counts["gaps"] += 1
            if self.has_replay:
                self.fallback = self.fallback or self.position()
            self._skip_to(seq, "events were missed and cannot be replayed")
        elif self.fallback and not self.has_replay and self.fallback.next_seq == seq:
            # Nothing was missed after all.
            self._restore(self.fallback)
        if not self.has_replay:
            self.fallback = None
        self._apply(payload)

    def _doubt(self, cause: str) -> None:
        self.fallback = self.fallback or self.position()
        self.cache.doubt(cause)

    def _skip_to(self, seq: int, cause: str) -> None:
        self._counts["unfilled_gaps"] += 1
        self.cache.doubt(cause)
        self.next_seq = seq
        self._fingerprints.clear()

    def _apply(self, payload: bytes) -> None:
        if not self.next_seq:
            self.cache.begin()
            self._just_began = True
        self.next_seq += 1
        self._fingerprints.append(xxh3_64_intdigest(payload))
        self._counts["batches"] += 1
        self.cache.apply(payload)

    def _restore(self, position: Position) -> None:
        self.cache.restore(position.cache)
        self.next_seq, self.fallback = position.next_seq, None
        self._fingerprints.clear()
        if position.next_seq:
            self._fingerprints.append(position.fingerprint)

    def _ask_again(self, now: float) -> None:
        self._asked = None
        if self.has_replay:
            self._ask_at = now

    def _pop_held(self) -> _Held:
        self._held_bytes -= len(self._held[0].payload)
        return self._held.popleft()

    def _fingerprint_of(self, seq: int) -> int | None:
        age = self.next_seq - seq
        return self._fingerprints[-age] if 0 < age <= len(self._fingerprints) else None

    @property
    def _last_fingerprint(self) -> int:
        return self._fingerprints[-1] if self._fingerprints else 0

    @property
    def _without_replay(self) -> bool:
        return not self.has_replay or self.fallback is not None
