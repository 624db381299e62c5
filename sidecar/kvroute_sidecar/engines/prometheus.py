"""Picks a few series out of a Prometheus page.

An engine's page is some 70 KB of histograms, read several times a second. One regular expression
skips them at a hundredth of the cost of a full parser.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from kvroute_common.wire import MAX_RANKS

START_TIME = "process_start_time_seconds"

Labels = dict[str, str]

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@lru_cache(maxsize=1024)
def _labels(text: bytes) -> Labels:
    return dict(_LABEL.findall(text.decode(errors="replace")))


class SeriesPicker:
    def __init__(self, *names: str) -> None:
        choices = "|".join(map(re.escape, names))
        self._line = re.compile(rf"\n({choices})(?:\{{(.{{0,8192}})\}})? +(\S+)".encode())

    def samples(self, page: bytes) -> Iterator[tuple[str, Labels, float]]:
        for name, labels, value in self._line.findall(b"\n" + page):
            if (parsed := number(value)) is not None:
                yield name.decode(), _labels(labels), parsed


def number(text: str | bytes | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:
        return None


def rank_label(labels: Labels, name: str) -> int | None:
    """A series with no such label is rank 0's."""
    rank = number(labels.get(name) or "0")
    return int(rank) if rank is not None and 0 <= rank < MAX_RANKS else None
