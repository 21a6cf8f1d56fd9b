"""Traces as PyTorch and other tools write them, whole or damaged."""

import gzip
import json
import os
import threading

import pytest

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.chrome import reader
from support.recordings import BASE, PID, Builder
from support.traces import Merge, document, op, text_of, three_ops

CLEAN = text_of()


def assert_whole(merge):
    assert merge.values("seq") == [1, 2, 3]
    assert merge.values("page-faults") == [2, 3, 0]
    assert b'"rank": 3' in merge.text


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (b'load "train" split', None),
        (b'ends with "a quote"', None),
        (b'"a", "b"', None),
        (b'{"lr": "high", "mode": "eval"}', None),
        (b'{"shape": [1, 2]}', None),
        (b"site\\pkg\\data.py(12): load", None),
        (b"C:\\dir\\", None),
        (b"two\nlines\tand \x01", None),
        (b"bad \xc3( byte", "bad \ufffd( byte"),
        (b"half \\ud83d a pair", "half \ufffd a pair"),
        (b'escaped \\"well\\" \\u00e9', 'escaped "well" é'),
        ("模型 ]} 😀".encode(), None),
    ],
)
@pytest.mark.parametrize("later_events", [0, 100])
def test_a_name_stays_the_users_text(tmp_path, written, read, later_events):
    trace = text_of(three_ops() + [{"ph": "i", "name": "later", "ts": 1_100_000}] * later_events)
    merge = Merge(tmp_path, trace.replace(b"NAME", written))
    assert merge.ops[1]["name"] == (read or written.decode())
    assert list(merge.ops[1]) == list(three_ops()[1])
    assert_whole(merge)
    assert merge.warnings == []


def test_a_quote_in_a_name_that_is_the_last_key_spares_the_next_event(tmp_path):
    events = [{"ph": "i", "ts": 1_000_000, "name": "LAST"}, *three_ops()]
    merge = Merge(tmp_path, text_of(events).replace(b"LAST", b'a "b" c'))
    assert merge.events[0] == {"ph": "i", "ts": 1_000_000, "name": 'a "b" c'}
    assert_whole(merge)


@pytest.mark.parametrize("word", ["nan", "-nan", "inf", "-inf", "NaN", "Infinity", "-nan(ind)"])
def test_a_number_that_is_not_finite_becomes_a_string(tmp_path, word):
    merge = Merge(tmp_path, CLEAN.replace(b'"seq": 2', f'"seq": 2, "x": {word}, "y": ["a", {word}]'.encode()))
    assert (merge.ops[1]["args"]["x"], merge.ops[1]["args"]["y"]) == (word, ["a", word])
    assert_whole(merge)


def _base_last():
    moved = document()
    moved["baseTimeNanoseconds"] = moved.pop("baseTimeNanoseconds")
    return json.dumps(moved).encode()


SAVED_AGAIN = {
    "compact": json.dumps(document(), separators=(",", ":"), sort_keys=True).encode(),
    "bom and crlf": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "utf-16": CLEAN.decode().encode("utf-16"),
    "gzip": gzip.compress(CLEAN),
    "gzip in two members": gzip.compress(CLEAN[:200]) + gzip.compress(CLEAN[200:]),
    "base after the events": _base_last(),
    "base as a float": CLEAN.replace(str(BASE).encode(), b"1.790857026e+18"),
    "base as a string": CLEAN.replace(str(BASE).encode(), f'"{BASE}"'.encode()),
    "bracket in the name": text_of(traceName="sweep-[lr=0.1].json"),
    "backslash in the name": CLEAN.replace(b"run.json", b"out\\sweep\\1.json"),
    "comma after the last event": CLEAN.replace(b"}\n ],", b"},\n ],"),
    "the list's key in the metadata": json.dumps({"notes": {"traceEvents": [1]}} | document()).encode(),
    "objects after the events": text_of(devices=[{"name": "a"}, {"name": "b"}]),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_how_a_trace_was_saved_changes_nothing(tmp_path, form):
    merge = Merge(tmp_path, SAVED_AGAIN[form])
    assert_whole(merge)
    assert merge.warnings == []
    assert set(document()) < set(merge.document)


def test_a_trace_is_read_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CLEAN], daemon=True).start()
    assert_whole(Merge(tmp_path, pipe))


def test_a_bare_list_with_string_ids_counts_from_the_epoch(tmp_path):
    now = BASE // 1000
    events = [op("aten::mm", now + 100, 50, tid=str(PID), cat="Operator")]
    recording = Builder(now, now + 1000, base=0).thread().faults([now + 90, now + 110, now + 140, now + 160])
    assert Merge(tmp_path, json.dumps(events).encode(), recording).values("page-faults") == [2]


def test_an_op_whose_time_was_lost_is_kept_without_counts(tmp_path):
    merge = Merge(tmp_path, [op("lost", 0, 0, seq=0), *three_ops()])
    assert merge.ops[0] == op("lost", 0, 0, seq=0)
    assert min(each["ts"] for each in merge.events[1:] if "ts" in each) == 1_000_100
    assert merge.warnings == []


def test_a_trace_cut_anywhere_keeps_its_whole_events(tmp_path):
    ends = [CLEAN.index(b"}\n  }", CLEAN.index(b'"seq": %d' % seq)) + 5 for seq in (1, 2, 3)]
    for size in range(ends[0], len(CLEAN)):
        merge = Merge(tmp_path, CLEAN[:size])
        assert merge.values("page-faults") == [2, 3, 0][: sum(end <= size for end in ends)], size
        assert "is cut short" in merge.warnings[0]


def test_zeros_where_a_crash_left_no_data_are_a_cut(tmp_path):
    merge = Merge(tmp_path, CLEAN[: CLEAN.index(b"aten::add")] + bytes(5000))
    assert merge.values("seq") == [1, 2]
    assert "is cut short" in merge.warnings[0]


def test_a_gzip_file_cut_short_keeps_its_whole_events(tmp_path):
    packed = gzip.compress(CLEAN, compresslevel=0)
    merge = Merge(tmp_path, packed[: packed.index(b"aten::add")])
    assert merge.values("seq") == [1, 2]
    assert "is cut short" in merge.warnings[0]


REFUSED = {
    "empty": (b"", "is not a trace: it is empty"),
    "a config": (b'{"model_type": "gpt2"}', 'is not a trace: it has no "traceEvents"'),
    "a checkpoint": (b"PK\x03\x04" + bytes(100), "is not a trace: it is not JSON"),
    "numbers": (b"[1, 2]", "the event at byte 1 is not a JSON object"),
    "no events": (text_of([]), "has no events with a time"),
    "two traces": (CLEAN + CLEAN, "a second trace follows"),
    "bad gzip": (gzip.compress(CLEAN)[:10] + b"\xff" * 100, "damaged gzip file"),
    "a time in words": (text_of([op("a", "noon", 1)]), "time is no number"),
    "an event beyond repair": (CLEAN.replace(b'"seq": 2', b'"seq": @'), r"event at byte \d+ is not JSON"),
    "a string with no end": (
        text_of([{"ph": "i", "ts": 1, "name": "OPEN"}, *three_ops()]).replace(b'OPEN"', b"open"),
        r"event at byte \d+ is not JSON",
    ),
    "deep nesting": (CLEAN.replace(b'"seq": 2', b'"seq": ' + b"[" * 100_000), r"event at byte \d+"),
    "a long run of spaces": (CLEAN.replace(b'"seq": 2', b'"seq": "a"' + b" " * 2_000_000 + b"@"), "event at byte"),
    "a huge event": (b'[{"name": "', "larger than 16"),
    "huge metadata": (b'{"a": "', "in its first 32"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_read_is_refused_and_nothing_is_written(tmp_path, case):
    data, message = REFUSED[case]
    data += b"x" * (reader.MAX_METADATA + 1) if "huge" in case else b""
    with pytest.raises(ProfilerError, match=message):
        Merge(tmp_path, data)
    assert os.listdir(tmp_path) == ["trace"]


def test_a_missing_trace_is_named(tmp_path):
    with pytest.raises(ProfilerError, match=r"cannot read .*absent\.json: No such file"):
        Merge(tmp_path, tmp_path / "absent.json")
