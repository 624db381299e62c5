"""Our ids against those that a real vLLM ran."""

import copy

import pytest

from support.prompt_cases import CASES, capture, unpack

SET_A = [row for row in capture("vllm-set-a") if row.get("prompt_token_ids")]
SET_B = capture("vllm-set-b")


def assert_same_ids(encoder, row):
    body = copy.deepcopy(row["request"])
    prompt = encoder.encode(row["path"], body, "vllm")[0]
    assert unpack(prompt.tokens) == row["prompt_token_ids"]
    assert (prompt.length, prompt.exact) == (len(row["prompt_token_ids"]), True)
    assert body == row["request"]


@pytest.mark.parametrize("row", SET_A, ids=lambda row: f"{row['scenario']}/{row['name']}")
def test_ids_equal_vllms_with_the_models_own_template(smol, row):
    assert_same_ids(smol, row)


@pytest.mark.parametrize("row", SET_B, ids=lambda row: row["name"])
def test_ids_equal_vllms_with_a_template_that_shows_tools(smol_with_tools, row):
    assert_same_ids(smol_with_tools, row)


def test_a_batchs_lengths_add_up_to_vllms_usage(smol):
    (row,) = [row for row in SET_A if row["name"] == "batch-of-two-prompts"]
    lengths = [prompt.length for prompt in smol.encode(row["path"], row["request"], "vllm")]
    assert len(lengths) == 2
    assert sum(lengths) == row["response"]["usage"]["prompt_tokens"]


def test_the_captures_cover_every_case():
    assert len(SET_A) == 66
    assert CASES.keys() <= {row["name"] for row in SET_B}
