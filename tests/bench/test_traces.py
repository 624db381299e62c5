import gzip
import json
from itertools import pairwise

import pytest

from kvroute_bench.traces import WORKLOADS, lines, load_trace
from kvroute_common.errors import UserError

ROWS = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 7, "hash_ids": [5, 6, 7]},
    {"timestamp": 1500, "input_length": 1024, "output_length": 0, "hash_ids": [5, 9]},
    {"timestamp": 4000, "input_length": 1536, "output_length": 64, "hash_ids": [5, 6, 8]},
]
CHAT = {"model": "m", "messages": [{"role": "user", "content": "héllo\u2028there"}]}


def jsonl(rows, newline="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + newline for row in rows)


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        if isinstance(content, list):
            content = jsonl(content)
        path = tmp_path / "trace.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_trace(str(path), **options)

    return load


def shared_chunks(first, second):
    pairs = zip(first.chunks, second.chunks, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), len(second.chunks))


SAVED_FORMS = {
    "clean": jsonl(ROWS),
    "byte-order mark": "\ufeff" + jsonl(ROWS),
    "joined files": "".join("\ufeff" + jsonl([row]) for row in ROWS),
    "CRLF": jsonl(ROWS, "\r\n"),
    "CR": jsonl(ROWS, "\r"),
    "blank lines": "\n" + jsonl(ROWS, "\n  \n\n"),
    "comments": "# from staging\n" + jsonl(ROWS),
    "Markdown fence": f"```jsonl\n{jsonl(ROWS)}```\n",
    "trailing commas": jsonl(ROWS, ",\n"),
    "NaN in another key": [{**row, "latency": float("nan")} for row in ROWS],
    "no last newline": jsonl(ROWS).rstrip(),
    "UTF-16": jsonl(ROWS, "\r\n").encode("utf-16"),
    "UTF-16 with no mark": jsonl(ROWS).encode("utf-16-be"),
    "gzip": gzip.compress(jsonl(ROWS).encode()),
    "gzipped UTF-16": gzip.compress(jsonl(ROWS).encode("utf-16")),
    "extra keys": [{"user": {"id": 3}, "prompt": "x", **row} for row in ROWS],
    "unsorted": ROWS[::-1],
    "quoted numbers": [{**row, "timestamp": str(row["timestamp"])} for row in ROWS],
    "floats": [{**row, "input_length": float(row["input_length"])} for row in ROWS],
    "long ids": [{**row, "hash_ids": [2**63 + i for i in row["hash_ids"]]} for row in ROWS],
    "Unix seconds": [{**row, "timestamp": 1.7e9 + row["timestamp"] / 1000} for row in ROWS],
    "Unix milliseconds": [{**row, "timestamp": 1.7e12 + row["timestamp"]} for row in ROWS],
    "ISO times": [
        {**row, "timestamp": f"2026-01-01T00:00:0{row['timestamp'] / 1000}Z"} for row in ROWS
    ],
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_trace_reads_the_same_however_it_was_saved(load, form):
    first, second, third = requests = load(SAVED_FORMS[form]).requests
    assert [each[:3] for each in requests] == [(0, 1100, 7), (0.5, 1024, 1), (3, 1536, 64)]
    assert (shared_chunks(first, second), shared_chunks(first, third)) == (1, 2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 1', "one JSON object a line"),
        ("[1, 2]", "one JSON object a line"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"timestamp": 1}', "expected input_length"),
        ('{"timestamp": 1, "input_length": 5, "hash_ids": [1]}', "output_length"),
        (json.dumps({**ROWS[0], "input_length": -4}), "input_length"),
        (json.dumps({**ROWS[0], "input_length": 10**12}), "input_length"),
        (json.dumps({**ROWS[0], "input_length": 48}), "--trace-block-size"),
        (json.dumps({**ROWS[0], "timestamp": "noon"}), "'noon'"),
        (json.dumps({**ROWS[0], "timestamp": "nan"}), "timestamp nan"),
        (json.dumps({**ROWS[0], "timestamp": None}), "every row has a timestamp"),
        (json.dumps({**ROWS[0], "timestamp": 1.7e12}), "same kind of timestamp"),
        (json.dumps({**CHAT, "timestamp": 5}), "cannot be mixed"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_by_its_line(load, line, cause):
    with pytest.raises(UserError, match=rf"trace.jsonl, line 5: .*{cause}"):
        load(jsonl(ROWS) + "\n" + line)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n\n", "has no requests"),
        (gzip.compress(jsonl(ROWS).encode())[:-12], "cannot read"),
        ('{"prompt": "café"}'.encode("cp1252"), "line 1: not valid text"),
    ],
    ids=["empty", "cut short", "not UTF-8"],
)
def test_a_damaged_file_is_refused(load, content, cause):
    with pytest.raises(UserError, match=cause):
        load(content)


def test_an_endless_line_is_refused(load, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(UserError, match="line 1: over 1,000 characters"):
        load(gzip.compress(b"x" * 10**6))


def test_milliseconds_stay_milliseconds_past_the_twelfth_day(load):
    rows = [{**ROWS[0], "timestamp": day * 86_400_000} for day in (0, 14)]
    assert load(rows).duration_s == 14 * 86_400


def test_timestamps_that_look_like_seconds_get_a_warning(load, caplog):
    in_seconds = [{**row, "timestamp": row["timestamp"] / 1000} for row in ROWS]
    load(ROWS)
    load(in_seconds, rate=1)
    assert not caplog.text
    assert load(in_seconds).sped_up(0.001).duration_s == pytest.approx(3)
    assert "--speed 0.001" in caplog.text


def test_a_path_that_cannot_be_looked_up_is_refused():
    with pytest.raises(UserError, match="cannot read"):
        load_trace("a" * 5000)


def test_an_unknown_name_lists_the_workloads():
    with pytest.raises(UserError, match=r"neither a file nor a workload \(hot, zipf"):
        load_trace("warm")


def test_tokens_past_a_rows_ids_are_shared_with_nobody(load, caplog):
    row = {"input_length": 2048, "output_length": 1, "hash_ids": [1]}
    first, second = load([row, row]).requests
    assert (len(first.chunks), shared_chunks(first, second)) == (4, 1)
    assert "2 rows have too few hash_ids" in caplog.text


def test_a_log_takes_bare_and_wrapped_requests(load):
    rows = [
        {**CHAT, "max_completion_tokens": 9},
        {"custom_id": "1", "url": "/v1/completions", "body": {"prompt": [1, 2], "max_tokens": 3}},
        {"request": json.dumps(CHAT)},
    ]
    requests = load(rows, rate=2).requests
    assert [(each.arrival_s, each.output_tokens, each.logged.path) for each in requests] == [
        (0, 9, "/v1/chat/completions"),
        (0.5, 3, "/v1/completions"),
        (1, 200, "/v1/chat/completions"),
    ]
    assert requests[2].logged.body == CHAT


def test_a_limit_takes_the_earliest_requests(load):
    assert [each.prompt_tokens for each in load(ROWS[::-1], limit=2).requests] == [1100, 1024]


def test_scaling_down_shrinks_lengths_and_chunks_alike(load):
    trace = load(ROWS).scaled_down(8)
    assert trace.chunk_tokens == 64
    assert [each[1:3] for each in trace.requests] == [(137, 1), (128, 1), (192, 8)]
    with pytest.raises(UserError, match="must divide"):
        load(ROWS).scaled_down(3)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_ordered_and_depends_only_on_its_seed(name):
    requests = load_trace(name, limit=300).requests
    assert len(requests) == 300
    assert all(a.arrival_s <= b.arrival_s for a, b in pairwise(requests))
    assert requests == load_trace(name, limit=300).requests
    assert requests != load_trace(name, limit=300, seed=1).requests
