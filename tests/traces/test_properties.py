"""Seeded properties of the merge, and a bounded fuzz of its readers."""

import contextlib
import json
from unittest import mock

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats import source
from support.recordings import BLOCKED, ON_CPU, PID, RUNNABLE, Builder
from support.traces import STATES, Merge, op, text_of, three_ops, usual_recording

pytestmark = pytest.mark.filterwarnings("error")
START = 1_000_000
moments = st.integers(1, 200)
intervals = st.tuples(moments, st.integers(0, 60))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@given(
    ops=st.lists(intervals, min_size=1, max_size=8),
    faults=st.lists(st.tuples(moments, st.sampled_from([PID, PID + 1])), max_size=30),
    switches=st.dictionaries(moments, st.sampled_from([RUNNABLE, BLOCKED]), max_size=12),
    gaps=st.lists(st.tuples(moments, st.integers(1, 20)), max_size=2),
)
def test_attribution_agrees_with_counting_one_microsecond_at_a_time(scratch, ops, faults, switches, gaps):
    changes = [(ts, ON_CPU if index % 2 else switches[ts]) for index, ts in enumerate(sorted(switches))]
    # Faults fall between whole microseconds, so that none is on an op's edge.
    recording = Builder().thread().thread(PID + 1).switches([(START + ts, state) for ts, state in changes])
    for tid in (PID, PID + 1):
        recording.faults([START + ts + 0.5 for ts, owner in faults if owner == tid], tid)
    for ts, length in gaps:
        recording.gap(START + ts, START + ts + length)
    merge = Merge(scratch, [op("op", START + ts, dur) for ts, dur in ops], recording)

    for (start, dur), event in zip(ops, merge.ops, strict=True):
        args, span = event["args"], range(start, start + dur)
        if any(ts < span.stop and ts + length > start for ts, length in gaps):
            assert args == {}
            continue
        assert args["page-faults"] == sum(ts in span for ts, tid in faults if tid == PID)
        assert args.get("page-faults (all threads)", args["page-faults"]) == sum(ts in span for ts, _ in faults)
        if "on_cpu_us" in args:
            states = [[ON_CPU, *(state for ts, state in changes if ts <= now)][-1] for now in span]
            assert [args.get(key, 0) for key in STATES] == [states.count(each) for each in (ON_CPU, RUNNABLE, BLOCKED)]
        else:
            assert any(ts <= start for ts, _ in gaps)


@given(st.lists(st.tuples(st.integers(10**9, 105 * 10**7), st.integers(0, 10**8)), min_size=1, max_size=8))
def test_states_add_up_to_dur(scratch, ops):
    for event in Merge(scratch, [op("op", ts / 1000, dur / 1000) for ts, dur in ops]).ops:
        states = [event["args"].get(key, 0) for key in STATES]
        assert sum(states) == pytest.approx(event["dur"], abs=1e-6)
        assert min(states) >= 0


def _awkward_trace():
    names = ["plain", 'a "QUOTE" b', "é模😀", "BYTE", '}, {"ph": "X", "name": ']
    nested = [{"name": "a"}, {"name": "b", "args": {}}]
    events = [op(names[index % 5], START + index * 400, 300, seq=index) for index in range(150)]
    events[70]["args"]["list"], events[71]["args"]["scale"] = nested, float("nan")
    text = text_of(events, devices=nested).replace(b'\\"QUOTE\\"', b'"QUOTE"', 8).replace(b"BYTE", b"\xff", 3)
    return text.replace(json.dumps("é模😀").encode(), '"é模😀"'.encode())


@settings(max_examples=60)
@given(st.integers(3, 12_000))
def test_where_the_blocks_are_cut_changes_nothing(scratch, size):
    whole = Merge(scratch, trace := _awkward_trace())
    assert whole.values("seq") == list(range(150))
    with mock.patch.object(source, "BLOCK", size):
        assert Merge(scratch, trace).document == whole.document


def edits(pieces):
    return st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 6), pieces), min_size=1, max_size=4)


def edited(data, changes):
    for at, length, piece in changes:
        at %= len(data)
        data = data[:at] + piece + data[at + length :]
    return data


def merges_or_is_refused(folder, trace, recording):
    """Merge itself checks that the output is strict JSON."""
    (folder / "merged.json").unlink(missing_ok=True)
    with contextlib.suppress(ProfilerError):
        merge = Merge(folder, trace, recording)
        assert merge.summary["clock"]["error_bound_ns"] > 0
        assert merge.table.render()
        return
    assert not (folder / "merged.json").exists()


JSON_PIECES = [
    *(bytes([each]) for each in b'"\\{}[],:-.\0\n\xff'),
    b"",
    b"nan",
    b"e999",
    b"9" * 30,
    b"\\ud800",
    b"null",
]
NUMBERS = [0, 1, -1, 2**31, 2**32 - 1, 2**62, -(2**62), 2**63, 0.5, 1e308, -1e308, 5e-324]
WORDS = ["", "0", "nan", "1e400", "X", "M", "counter", "gauge", "rate", "delta", "host", "cpu", "process", "on_cpu"]
odd_values = st.sampled_from([*NUMBERS, *WORDS, None, True, [], {}, [0], {"\ud800": 1}])


@settings(max_examples=400)
@given(edits(st.sampled_from(JSON_PIECES)))
def test_a_trace_with_damaged_bytes_merges_or_is_refused(scratch, changes):
    merges_or_is_refused(scratch, edited(text_of(), changes), None)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from(list(three_ops()[0])), odd_values), min_size=1, max_size=4)
)
def test_a_trace_with_odd_values_merges_or_is_refused(scratch, changes):
    events = three_ops()
    for index, key, value in changes:
        events[index][key] = value
    merges_or_is_refused(scratch, events, None)


def rich_recording():
    recording = usual_recording().rates("cycles", [(1_050_000, 2), (1_250_000, 1)]).pauses((1_050_000, 1_060_000))
    recording.thread(5000, 5000, parent=PID, end=1_150_000).switches([(1_100_000, BLOCKED)], 5000).pair(1_150_000)
    recording.samples(recording.series("busy", "counter", "cpu", window=0), [950_000, 1_100_000], 0, [1, 2])
    return recording.gap(1_100_000, 1_110_000, count=1, key=PID)


@settings(max_examples=300)
@given(edits(st.binary(max_size=6)), st.booleans())
def test_a_recording_with_damaged_bytes_merges_or_is_refused(scratch, changes, keeps_length):
    changes = [(at, len(piece) if keeps_length else length, piece) for at, length, piece in changes]
    merges_or_is_refused(scratch, None, edited(rich_recording().packed(), changes))


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 9999), st.sampled_from([*NUMBERS, *WORDS, None])), min_size=1, max_size=4))
def test_a_recording_with_odd_values_merges_or_is_refused(scratch, changes):
    unpacker = msgpack.Unpacker()
    unpacker.feed(rich_recording().packed())
    records = list(unpacker)
    fields = [(record, key) for record in records for key in record if key != "type"]
    for index, value in changes:
        record, key = fields[index % len(fields)]
        record[key] = value
    merges_or_is_refused(scratch, None, b"".join(map(msgpack.packb, records)))
