"""Recordings that are cut short, damaged, or written by another release."""

import gzip
import tracemalloc

import msgpack
import pytest

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.recording import reader as recordings
from profiler_daemon.formats.recording import wire
from support.recordings import PID, Builder
from support.traces import Merge, usual_recording


def parse(data):
    return recordings.parse([data], "run.msgpack")


def test_a_recording_cut_short_is_used_up_to_its_last_whole_record(tmp_path):
    merge = Merge(tmp_path, None, usual_recording().pair(1_100_000).faults([1_200_010]).packed()[:-5])
    # The fault after the last clock pair came, but nothing says that all the others did.
    assert merge.values("page-faults") == [2, 3, None]
    assert merge.warnings == ["run.msgpack is cut short. Its whole records were used."]
    assert "misses the trace's last 0.100 s" in merge.summary["unavailable"]["per_op"]


def test_every_cut_after_the_first_clock_pair_opens():
    builder = usual_recording()
    ends = [sum(len(msgpack.packb(each)) for each in builder.records[:count]) for count in range(2, 99)]
    data = builder.packed()
    for size in range(ends[0], len(data)):
        assert parse(data[:size]).is_cut_short == (size not in ends)


def test_a_newer_version_is_refused_by_name():
    with pytest.raises(ProfilerError, match=r"run\.msgpack is a version 2 recording.* up to version 1"):
        parse(msgpack.packb({"type": "hello", "version": 2}) + b"\xc1")


def test_unknown_types_keys_and_kinds_are_skipped(tmp_path):
    builder = usual_recording().add("stack", frames={1: "main"})
    builder.samples(builder.series("latency", "histogram", "rack"), [1_000_150])
    for record in builder.records:
        record["added_later"] = [1, {"a": 2}]
    assert Merge(tmp_path, None, builder).text == Merge(tmp_path).text


def test_samples_may_come_in_any_order_and_mix_series(tmp_path):
    builder = Builder().thread().faults([1_030_000]).faults([1_000_190, 1_000_110])
    other = builder.series("major-faults", "delta", "thread", accuracy="exact")
    series = b"".join(each.to_bytes(4, "little") for each in (other, 1, other))
    builder.add("samples", rows=3, series=series, time=builder.time(1_200_010), key=PID, value=4)
    merge = Merge(tmp_path, None, builder)
    assert (merge.values("page-faults"), merge.values("major-faults")) == ([2, 1, 4], [0, 0, 8])


@pytest.mark.parametrize("data", [b"", b'{"traceEvents": []}', msgpack.packb({"type": "clock"}), b"\xc1"])
def test_another_kind_of_file_is_refused(data):
    with pytest.raises(ProfilerError, match="is not a recording"):
        parse(data)


def test_damage_names_the_byte_up_to_which_the_file_opens():
    whole = usual_recording().packed()
    with pytest.raises(ProfilerError, match=f"head -c {len(whole)}`"):
        parse(whole + msgpack.packb({"type": "clock", "monotonic": "noon"}))


@pytest.mark.parametrize("key", [0, b"1234"])
def test_a_false_row_count_is_refused_before_it_costs_memory(key):
    data = Builder().add("samples", rows=wire.MAX_RECORD, series=1, time=5, key=key).packed()
    tracemalloc.start()
    try:
        with pytest.raises(ProfilerError, match="is damaged"):
            parse(data)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_sample_that_would_overflow_is_refused():
    builder = Builder()
    with pytest.raises(ProfilerError, match="is damaged: a sample is larger than"):
        parse(builder.samples(builder.series("a", "delta", "thread"), [1, 2], PID, 1e308).packed())


def test_a_record_past_the_limit_is_refused():
    blocks = [Builder().packed(), b"\xc6\xff\xff\xff\xff", *[bytes(2**20)] * 1000]
    with pytest.raises(ProfilerError, match="larger than 64"):
        recordings.parse(blocks, "run.msgpack")


def test_a_compressed_recording_loads(tmp_path):
    (path := tmp_path / "run").write_bytes(gzip.compress(usual_recording().packed()))
    assert [thread.tid for thread in recordings.load(path).segments[0].threads] == [PID]


def test_the_output_may_not_replace_the_recording(tmp_path):
    path = usual_recording().save(tmp_path / "run")
    with pytest.raises(ProfilerError, match="is the recording"):
        recordings.load(path, tmp_path / "." / "run")
