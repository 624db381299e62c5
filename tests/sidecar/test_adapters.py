"""Adapters that come and go while the engine runs, and what is then believed of their blocks."""

import pytest

from kvroute_common.adapter_file import read_adapters
from kvroute_sidecar.adapters import NOTICE_SECONDS, RETRY_SECONDS, Adapters, Change
from kvroute_sidecar.engines.base import Description
from support.wired import Wired, stored

PROMPT = list(range(100, 116))


def describe(wired, **paths):
    described = Description(("m",), adapters=tuple(paths), adapter_paths=tuple(paths.values()))
    wired.core.on_description(described)
    wired.feed(None)


def store(wired, hashes, start, load, parent=None, name="sql"):
    tokens = PROMPT[start : start + 4 * len(hashes)]
    wired.publish(stored(hashes, tokens, parent, lora_name=name, lora_id=load))


@pytest.fixture
def wired():
    wired = Wired()
    describe(wired, sql="v1", other="v1")
    store(wired, [1, 2], 0, load=1)
    store(wired, [11, 12], 0, load=2, name="other")
    assert wired.cached(PROMPT, model="sql") == 8
    return wired


def test_a_request_that_outlives_its_adapter_adds_nothing_to_the_next(wired):
    describe(wired, other="v1")
    describe(wired, sql="v2", other="v1")
    store(wired, [3], 8, load=1, parent=2)
    wired.publish(stored([1], [], medium="CPU"))
    assert (wired.cached(PROMPT, model="sql"), wired.cached(PROMPT, model="other")) == (0, 8)
    store(wired, [21], 0, load=3)
    assert wired.cached(PROMPT, model="sql") == 4
    assert wired.is_complete


def test_blocks_that_the_engine_uses_again_are_believed_again(wired):
    describe(wired, other="v1")
    describe(wired, sql="v1", other="v1")
    store(wired, [3], 8, load=3, parent=2)
    assert wired.cached(PROMPT, model="sql") == 12


def test_a_replacement_by_someone_else_is_noticed_also_after_a_restart(wired):
    wired.new_sidecar(wired.core.checkpoint())
    describe(wired, sql="v1", other="v1")
    store(wired, [3], 8, load=1, parent=2)
    assert wired.cached(PROMPT, model="sql") == 12
    describe(wired, sql="v2", other="v1")
    assert wired.cached(PROMPT, model="sql") == 0
    store(wired, [21], 0, load=1)
    assert wired.cached(PROMPT, model="sql") == 4


def test_an_adapter_is_withdrawn_before_it_is_replaced_and_others_are_left_alone():
    adapters = Adapters()
    adapters.on_wanted({"sql": "v2"})
    adapters.on_loaded({"sql": "v1", "theirs": "x"})
    assert adapters.next_change(0) is None
    assert (adapters.served, adapters.pending) == (("theirs",), ("sql",))
    assert adapters.next_change(NOTICE_SECONDS) == Change("sql", None)
    adapters.on_loaded({"theirs": "x"})
    assert adapters.next_change(2) == Change("sql", "v2")
    adapters.on_done(Change("sql", "v2"), "", 2)
    adapters.on_loaded({"sql": "/cache/v2", "theirs": "x"})
    assert (adapters.next_change(9), adapters.served) == (None, ("sql", "theirs"))
    adapters.on_loaded({})
    assert adapters.next_change(10) == Change("sql", "v2")


def test_an_adapter_that_an_earlier_sidecar_loaded_is_unloaded_when_it_leaves_the_list():
    adapters = Adapters()
    adapters.on_wanted({"sql": "v1"})
    adapters.on_loaded({"sql": "v1"})
    adapters.on_wanted({})
    assert [adapters.next_change(now) for now in (0, 5)] == [None, Change("sql", None)]


def test_a_failure_is_reported_holds_up_no_other_and_is_tried_again():
    adapters = Adapters()
    adapters.on_wanted({"bad": "x", "good": "y"})
    adapters.on_loaded({})
    adapters.on_done(adapters.next_change(0), "no such folder", 0)
    assert adapters.next_change(0) == Change("good", "y")
    adapters.on_loaded({"good": "y"})
    assert adapters.next_change(1) is None
    assert adapters.problem == "the adapter bad cannot be loaded: no such folder"
    assert adapters.next_change(RETRY_SECONDS) == Change("bad", "x")
    adapters.on_wanted({"good": "y"})
    assert not adapters.problem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["- name: sql\r\n  path: a\r\n", '[{"name": "sql", "path": "a"}]'])
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "f").write_bytes(text.encode(encoding))
    assert read_adapters(tmp_path / "f") == {"sql": "a"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- {name: sql}", "path"),
        ("sql: a", "Expected `array`"),
        ("[{name: a, path: b}, {name: a, path: c}]", "same name"),
        ("[", "line"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, cause):
    (tmp_path / "f").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_adapters(tmp_path / "f")
