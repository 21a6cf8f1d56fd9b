"""What the merge does for speed gives what the plain way would."""

import contextlib
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.analysis.attribution.meters import Holes, Stamps
from profiler_daemon.formats import source
from profiler_daemon.formats.chrome.args_scan import find_openings
from profiler_daemon.formats.chrome.prescan import prescan
from profiler_daemon.formats.recording import sample_columns as samples
from profiler_daemon.formats.recording import wire
from profiler_daemon.records import MARK_PREFIX
from support.recordings import BASE
from support.traces import Merge, document, op

WORDS = ["args", 'x"args', "args\\", '"args": {', "page-faults", "faults", "on_cpu_us", "s", "%b", "}"]
words = st.sampled_from(WORDS)
held = st.dictionaries(words, words | st.dictionaries(words, st.just(7), max_size=1), max_size=2)
layouts = st.sampled_from([{"separators": (",", ":")}, {"indent": 2}, {"separators": (" , ", " : ")}, {"indent": 40}])


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("quick")


@given(st.lists(st.tuples(words, held | st.sampled_from([None, "absent", [1]])), min_size=1, max_size=3), layouts)
def test_counts_join_any_args_in_any_layout(scratch, ops, layout):
    events = [{"args": None} | op(name, 1_000_100, 100) | {"args": args} for name, args in ops]
    events = [{key: value for key, value in event.items() if value != "absent"} for event in events]
    merge = Merge(scratch, json.dumps(document(events), **layout).encode())
    for event, merged in zip(events, merge.ops, strict=True):
        args = event.get("args") or {}
        expected = (
            args if isinstance(args, list) else {"page-faults": 2, "context-switches": 0, "on_cpu_us": 100} | args
        )
        assert merged == event | {"args": expected}


def test_openings_are_found_from_the_first_byte_on():
    text = b'[{"args":{}},{"name":"args","args" : { "a":1}},{"args":null}]'
    found = find_openings(text, ["cycles"])
    assert found.places.tolist() == [9, text.index(b'{ "a"'), text.index(b"null")]
    assert found.is_object.tolist() == [True, True, False]
    assert found.is_empty.tolist() == [True, False, False]
    assert find_openings(text, ["cycles", "a"]) is None


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, 3)), min_size=1), max_size=6),
    st.integers(1, 20),
)
def test_samples_are_in_order_however_many_wait_to_be_sorted(batches, most):
    sorter = samples.Sorter(5)
    with mock.patch.object(samples, "_MOST_WAITING", most):
        for rows in batches:
            columns = zip(("key", "time", "value"), zip(*rows, strict=True), ("<u4", "<i8", "<f8"), strict=True)
            sorter.add(wire.Samples(len(rows), 5, **{name: np.array(it, kind).tobytes() for name, it, kind in columns}))
    found = [(key, *point) for _, key, points in sorter.points(0) for point in zip(*points, strict=True)]
    assert found == sorted((row for rows in batches for row in rows), key=lambda row: row[:2])


def test_many_intervals_count_the_stamps_on_their_edges():
    stamps = np.repeat(np.arange(1000.0), 2)
    starts = np.arange(300.0, 700)
    assert set(Stamps([(stamps, np.ones(2000))], Holes([])).measure(starts, starts + 3)) == {8}


@given(st.integers(3000, 9000))
def test_landmarks_are_found_across_the_seams_of_blocks(scratch, size):
    events = [op(f"{MARK_PREFIX}sync", 100 + index, 1) for index in range(150)]
    (scratch / "marks").write_text(json.dumps({"traceEvents": events, "baseTimeNanoseconds": BASE}))
    with mock.patch.object(source, "BLOCK", size), contextlib.closing(source.Source(scratch / "marks")) as trace:
        found = prescan(trace, {}, marks=True)
    assert (found.base, *found.marks.values()) == (BASE, [(100 + index, 1) for index in range(150)])
