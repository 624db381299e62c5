"""Our ids against those of each release that we render for, on requests shaped like agents'."""

import copy

import pytest

from kvroute_router.engines import dialect_of
from support.agent_cases import ALL_CASES
from support.prompt_cases import capture, unpack

RELEASES = ["vllm-0.32.0", "vllm-0.35.0", "sglang-0.5.23", "sglang-1.0.1"]


@pytest.mark.parametrize("release", RELEASES)
def test_ids_equal_the_engines(smol_with_tools, release):
    dialect, rows = dialect_of(*release.split("-")), capture("ids", f"{release}.jsonl")
    assert [row["name"] for row in rows] == list(ALL_CASES)
    # The engine refused the others.
    theirs = {row["name"]: row["ids"] for row in rows if row["ids"]}
    assert len(theirs) > 0.85 * len(rows)
    ours = {}
    for name in theirs:
        path, body = ALL_CASES[name]
        before = copy.deepcopy(body)
        (prompt,) = smol_with_tools.encode(path, body, dialect)
        assert body == before
        ours[name] = prompt.exact and unpack(prompt.tokens)
    assert ours == theirs
