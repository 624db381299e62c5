"""Which way a shape of request is matched in, as the engines' reports come in."""

from kvroute_router.base import shapes
from kvroute_router.base.shapes import Matching, Shapes
from kvroute_router.engines import dialect_of
from kvroute_router.prompts.features import shape_of
from support.prompt_cases import ASK, CHAT, SYSTEM, TOOL, TOOL_TURNS


def shape(*messages, **fields):
    return shape_of(CHAT, {"messages": list(messages), **fields}, dialect_of("vllm"))


PLAIN, TOOLS = shape(ASK), shape(ASK, tools=[TOOL])


def report(table, of, *verdicts):
    for agrees in verdicts:
        way = table.way(of)
        Matching(table, of, way, way).report(agrees)
    return table.way(of)


def test_a_shape_that_keeps_differing_goes_to_the_engine_and_then_to_the_chain():
    table = Shapes()
    assert report(table, TOOLS, False, False) == "router"
    assert report(table, TOOLS, False) == "engine"
    assert report(table, TOOLS, False, False, False) == "chain"


def test_right_lengths_do_not_excuse_wrong_blocks_and_rare_misses_change_nothing():
    assert report(Shapes(), PLAIN, *[True, False] * 5) == "engine"
    assert report(Shapes(), PLAIN, *[True, True, True, False] * 50) == "router"


def test_later_turns_follow_their_first_and_other_shapes_are_left_alone():
    table = Shapes()
    table.demote(TOOLS)
    assert table.way(shape(*TOOL_TURNS, tools=[TOOL], temperature=0)) == "engine"
    others = [PLAIN, shape(SYSTEM, *TOOL_TURNS), shape(ASK, tools=[{"type": "new"}])]
    assert [table.way(other) for other in others] == ["router"] * 3


def test_a_shape_returns_to_our_tokens_once_they_are_right_and_leaves_the_rest():
    table = Shapes()
    table.demote(PLAIN)
    table.demote(PLAIN)
    almost = [True] * (shapes.PROOFS_NEEDED - 1)
    assert report(table, TOOLS, *almost, False, *almost) == "chain"
    assert (report(table, TOOLS, True), table.way(PLAIN)) == ("router", "chain")


def test_clients_cannot_make_the_table_or_a_shape_grow():
    table = Shapes()
    for number in range(shapes.MAX_SHAPES + 1):
        table.demote(shape(ASK, **{f"field{number}": 1}))
    assert [table.way(shape(ASK, **{f"field{n}": 1})) for n in (0, 1)] == ["router", "engine"]
    assert len(shape(ASK, **{f"field{number}": 1 for number in range(1000)})) == 3
