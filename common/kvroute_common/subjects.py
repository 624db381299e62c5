"""The bus subjects of one pool."""

from dataclasses import dataclass
from urllib.parse import quote

from kvroute_common.errors import UserError
from kvroute_common.wire import MAX_NAME_LENGTH

# Of no pool, since a key's limits hold over all of them.
KEY_RATES = "kvroute.key-rates"


def check_name(flag: str, name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise UserError(f"{flag} must be 1 to {MAX_NAME_LENGTH} printable characters")


def _token(name: str) -> str:
    """Escapes a name so that it stays one subject token, whatever dots or wildcards it has."""
    return quote(name, safe="").replace(".", "%2E")


@dataclass(frozen=True)
class Subjects:
    pool: str

    @property
    def _root(self) -> str:
        return f"kvroute.{_token(self.pool)}"

    def worker(self, worker_id: str) -> str:
        """Deltas, loads and heartbeats share a subject, so that they arrive in order."""
        return f"{self._root}.worker.{_token(worker_id)}"

    @property
    def all_workers(self) -> str:
        return f"{self._root}.worker.*"

    def snapshot(self, worker_id: str) -> str:
        return f"{self._root}.snapshot.{_token(worker_id)}"

    @property
    def roll_call(self) -> str:
        """A starting router publishes here, and sidecars answer with an early heartbeat."""
        return f"{self._root}.roll-call"

    @property
    def routers(self) -> str:
        """Router replicas tell each other what they have in flight."""
        return f"{self._root}.routers"

    @property
    def trace_key(self) -> str:
        """Routers that record a trace agree here on the key of its ids."""
        return f"{self._root}.trace-key"
