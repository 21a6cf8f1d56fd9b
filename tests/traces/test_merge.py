"""What a merged trace holds."""

import gzip
import json
import os

import pytest

from profiler_daemon.analysis.attribution.alignment import describe_span
from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.recording import reader as recordings
from profiler_daemon.merged.trace import tabulate
from support.recordings import BASE, BLOCKED, ON_CPU, PID, RUNNABLE, Builder
from support.traces import STATES, Merge, document, op, text_of, three_ops, usual_recording


def test_ops_get_their_counts_and_states(tmp_path):
    merge = Merge(tmp_path)
    states = {"on_cpu_us": 28_000, "runnable_us": 2000, "blocked_us": 10_000}
    assert [each["args"] for each in merge.ops] == [
        {"seq": 1, "page-faults": 2, "context-switches": 0, "on_cpu_us": 100},
        {"seq": 2, "page-faults": 3, "context-switches": 2, **states},
        {"seq": 3, "page-faults": 0, "context-switches": 0, "on_cpu_us": 35.5},
    ]
    assert merge.warnings == []


def test_the_summary_says_how_the_numbers_were_made(tmp_path):
    recording = usual_recording().add("unavailable", name="cycles", reason="no PMU").rates("instructions", [(1e6, 1)])
    summary = Merge(tmp_path, None, recording).summary
    assert summary["version"] == 1
    assert summary["clock"] == {"method": "pairs", "error_bound_ns": 1051}
    accuracies = {name: how["accuracy"] for name, how in summary["events"].items()}
    assert accuracies == {"context-switches": "exact", "page-faults": "exact", "instructions": "sampled"}
    assert (summary["unavailable"], summary["lost"]) == ({"cycles": "no PMU"}, {})


def test_other_events_and_keys_are_kept_as_they_are(tmp_path):
    others = [op("gemm", 1_000_100, 90, cat="kernel", stream=7), {"ph": "s", "id": 2**70, "ts": 1_000_100}, {}]
    original = document([*others, *three_ops()], mine={"a": [1.5, None, "é"]})
    merge = Merge(tmp_path, json.dumps(original).encode())
    assert merge.events[:3] == others
    assert merge.document | {"traceEvents": 0} == original | {"traceEvents": 0, "profilerDaemon": merge.summary}


@pytest.mark.parametrize("args", ["{}", "{\n   }", "null", None, '{"args": {"a": 1}}', '{"x": "args"}'])
def test_args_of_any_shape_get_the_counts(tmp_path, args):
    bare = {key: value for key, value in op("a", 1_000_100, 100).items() if key != "args"}
    trace = text_of([bare if args is None else bare | {"args": "ARGS"}, *three_ops()])
    merge = Merge(tmp_path, trace.replace(b'"ARGS"', (args or "").encode()))
    held = json.loads(args or "null") or {}
    assert merge.ops[0]["args"] == held | {"page-faults": 2, "context-switches": 0, "on_cpu_us": 100}
    assert merge.values("page-faults") == [2, 2, 3, 0]


def test_an_equal_object_before_args_is_left_alone(tmp_path):
    merge = Merge(tmp_path, [{"copy": {"seq": 1}} | three_ops()[0]])
    assert (merge.ops[0]["copy"], merge.values("page-faults")) == ({"seq": 1}, [2])


def test_a_key_that_is_there_already_is_left_alone(tmp_path):
    events = three_ops()
    events[0]["args"]["page-faults"] = 77
    events[1]["args"]["on_cpu_us"] = 5
    merge = Merge(tmp_path, events)
    assert merge.values("page-faults") == [77, 3, 0]
    assert [merge.ops[1]["args"].get(key) for key in STATES] == [5, None, None]


def test_half_a_surrogate_pair_in_a_key_does_not_stop_the_counts(tmp_path):
    events = three_ops()
    events[0]["args"] |= {"\ud800": 1, "context-switches": 9}
    merge = Merge(tmp_path, events)
    assert (merge.values("page-faults"), merge.values("\ufffd")) == ([2, 3, 0], [1, None, None])


def test_the_all_threads_count_is_there_where_it_differs(tmp_path):
    recording = usual_recording().thread(4101).faults([1_000_150, 1_000_160], 4101)
    recording.thread(5000, 5000, parent=PID).faults([1_200_010], 5000)
    merge = Merge(tmp_path, None, recording)
    assert merge.values("page-faults") == [2, 3, 0]
    assert merge.values("page-faults (all threads)") == [4, None, None]


def test_ops_of_a_thread_that_was_not_followed_get_nothing(tmp_path):
    events = [op("other", 1_000_100, 100, tid=4999), *three_ops()]
    assert Merge(tmp_path, events).ops[0] == events[0]


def test_a_reused_tid_counts_for_the_thread_that_held_it(tmp_path):
    recording = Builder().thread().thread(7, end=1_000_500).thread(7, start=1_000_600).faults([1_000_150, 1_000_750], 7)
    ops = [op("a", 1_000_100, 100, tid=7), op("b", 1_000_400, 300, tid=7), op("c", 1_000_700, 100, tid=7)]
    assert Merge(tmp_path, ops, recording).values("page-faults") == [1, None, 1]


def test_sampled_counts_are_spread_over_time_on_cpu(tmp_path):
    recording = usual_recording().rates("instructions", [(1_002_000, 2), (1_100_000, 3)])
    # Nothing was sampled after the second sample.
    assert Merge(tmp_path, None, recording).values("instructions") == [200_000, 2_000_000 + 81_000_000, None]


def test_readings_from_proc_count_only_on_long_ranges(tmp_path):
    recording = Builder().thread()
    series = recording.series("page-faults", "counter", "thread", accuracy="sampled")
    recording.samples(series, range(900_000, 1_300_000, 10_000), PID, range(0, 4000, 100))
    merge = Merge(tmp_path, None, recording)
    assert (merge.values("page-faults"), merge.values("on_cpu_us")) == ([None, 400, None], [None] * 3)


def test_a_gap_leaves_values_out_and_is_counted(tmp_path):
    merge = Merge(tmp_path, None, usual_recording().gap(1_005_000, 1_006_000, count=12).gap(910_000, 920_000, count=5))
    assert merge.ops[1]["args"] == {"seq": 2}
    assert merge.values("page-faults") == [2, None, 0]
    assert merge.summary["lost"] == {"perf": 12}
    assert merge.warnings == ["Samples were lost (perf: 12), and ops in those gaps lack some counts: a ring filled."]
    [missing] = merge.slices("Missing samples")
    assert (missing["ts"], missing["args"]) == (1_005_000, {"reason": "a ring filled"})


def test_a_gap_of_one_series_or_one_thread_spares_the_rest(tmp_path):
    recording = usual_recording().thread(4101).faults([1_000_150], 4101)
    recording.gap(1_000_120, 1_000_130, key=4101).gap(1_005_000, 1_006_000, series=["page-faults"])
    merge = Merge(tmp_path, None, recording)
    assert merge.values("page-faults") == [2, None, 0]
    assert merge.values("page-faults (all threads)") == [None] * 3
    assert merge.values("on_cpu_us") == [100, 28_000, 35.5]
    assert merge.summary["lost"] == {"perf": 2}


def test_a_switch_after_a_gap_says_nothing_of_the_time_before_it(tmp_path):
    recording = Builder().thread(state="blocked").gap(1_100_000, 1_110_000).switches([(1_250_000, RUNNABLE)])
    merge = Merge(tmp_path, None, recording)
    assert (merge.values("on_cpu_us"), merge.values("blocked_us")) == ([0, 0, 35.5], [100, 40_000, None])


def test_the_state_after_a_gap_is_unknown_until_the_next_switch(tmp_path):
    changes = [(950_000, BLOCKED), (1_100_000, ON_CPU)]
    merge = Merge(tmp_path, None, Builder().thread().switches(changes).gap(960_000, 970_000))
    assert merge.values("on_cpu_us") == [None, None, 35.5]


def test_a_daemon_restart_leaves_a_hole_between_two_connections(tmp_path):
    first = Builder(900_000, 1_002_000).thread().faults([1_000_110])
    second = Builder(900_000, 1_300_000).thread(start=1_100_000).host_memory(1).faults([1_200_010, 1_200_020])
    assert Merge(tmp_path, None, first.packed() + second.packed()).values("page-faults") == [1, None, 2]


def test_a_recording_of_part_of_the_trace_says_so(tmp_path):
    merge = Merge(tmp_path, None, Builder(1_010_100, 1_300_000).thread().faults([1_200_010]))
    assert merge.values("page-faults") == [None, None, 1]
    assert "run.msgpack misses the trace's first 0.010 s" in merge.warnings[0]


def test_another_process_gives_a_warning_and_the_hosts_tracks(tmp_path):
    merge = Merge(tmp_path, None, Builder().thread(77, 77).faults([1_000_110], 77).host_memory(100, 200, 300, 400))
    assert merge.ops == three_ops()
    assert "the trace's process (pid 4100) is not in run.msgpack" in merge.warnings[0]
    assert {each["name"] for each in merge.events if each["ph"] == "C"} == {"Memory used (MiB)"}


@pytest.mark.parametrize("start", [100_000, 2_000_000])
def test_no_overlap_fails_naming_both_spans_and_spares_the_old_output(tmp_path, start):
    (tmp_path / "merged.json").write_text("old")
    with pytest.raises(ProfilerError, match="do not overlap") as caught:
        Merge(tmp_path, None, Builder(start, start + 500_000).thread())
    for first, last in ((1_000_100, 1_200_035), (start, start + 500_000)):
        assert describe_span(BASE + first * 1000, BASE + last * 1000) in str(caught.value)
    assert (tmp_path / "merged.json").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["merged.json", "trace"]


def test_a_merged_trace_is_not_merged_again(tmp_path):
    with pytest.raises(ProfilerError, match="is merged already"):
        Merge(tmp_path, Merge(tmp_path).text)


def test_the_output_may_be_compressed_or_be_the_input(tmp_path):
    plain = Merge(tmp_path).text
    assert gzip.decompress(Merge(tmp_path, name="out.json.gz").path.read_bytes()) == plain
    assert Merge(tmp_path, name="trace").text == plain


def test_the_table_sums_each_op_and_marks_what_is_partial(tmp_path):
    events = [*three_ops(), op("aten::mm", 1_005_500, 10), op("\x1b[2J", 1_000_240, 20)]
    merge = Merge(tmp_path, events, recording := usual_recording().gap(1_005_400, 1_005_600, series=["page-faults"]))
    text = merge.table.render("faults")
    assert [line.split() for line in text.splitlines()[2:6]] == [
        ["aten::mm", "2", "110.0", "us", "110.0", "us", "0", "0", "0", ">2"],
        ["\\x1b[2J", "1", "20.0", "us", "20.0", "us", "0", "0", "0", "1"],
        ["NAME", "1", "40.00", "ms", "28.00", "ms", "2.00", "ms", "10.00", "ms", "2", "-"],
        ["aten::add", "1", "35.5", "us", "35.5", "us", "0", "0", "0", "0"],
    ]
    assert tabulate(tmp_path / "trace", recordings.parse([recording.packed()], "run")).render("faults") == text
    with pytest.raises(ValueError, match='Did you mean "calls"'):
        merge.table.render("cals")
