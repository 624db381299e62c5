"""Our ids against those of each release that we render for, on requests shaped like agents'."""

import copy

import pytest

from kvroute_router.engines import dialect_of
from support.agent_cases import ALL_CASES
from support.prompt_cases import capture, unpack

# How many of the cases each release answered. It refused the others.
ANSWERED = {"vllm-0.32.0": 55, "sglang-0.5.23": 54, "sglang-1.0.1": 54}


@pytest.mark.parametrize("release", ANSWERED)
def test_ids_equal_the_engines(smol_with_tools, release):
    dialect, rows = dialect_of(*release.split("-")), capture("ids", f"{release}.jsonl")
    assert [row["name"] for row in rows] == list(ALL_CASES)
    theirs = {row["name"]: row["ids"] for row in rows if row["ids"]}
    assert len(theirs) == ANSWERED[release]
    ours = {}
    for name in theirs:
        path, body = ALL_CASES[name]
        before = copy.deepcopy(body)
        (prompt,) = smol_with_tools.encode(path, body, dialect)
        assert body == before
        ours[name] = prompt.exact and unpack(prompt.tokens)
    assert ours == theirs
