"""What a merge makes of eBPF's series, and of states that it must thin."""

import struct
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.analysis.attribution.processes import Attribution
from profiler_daemon.collectors.ebpf.batch import Batch, Seen
from profiler_daemon.collectors.ebpf.btf import layouts
from profiler_daemon.collectors.ebpf.feed import Feed
from profiler_daemon.formats.recording.reader import parse
from profiler_daemon.records import WAIT_REASONS
from support.recordings import BLOCKED, ON_CPU, PID, RUNNABLE, Builder
from support.traces import STATES, Merge, text_of, usual_recording

MAIN = "State 4100 main"


def watch(recording, since=900_000):
    return recording.samples(recording.series("waits_watched", "state", "host"), [since])


def wake(recording, stamps, reason, tid=PID):
    series = recording.series("wake_up", "state", "thread")
    return recording.samples(series, stamps, tid, float(WAIT_REASONS.index(reason)))


def blame(recording, name, task, stamps):
    series = recording.series(name + task, "delta", "thread", labels={"task": task})
    next(each for each in recording.records if each.get("id") == series)["name"] = name
    return recording.samples(series, stamps, PID)


def timeline_of(recording):
    (process,) = Attribution(parse([recording.packed()], "run")).processes
    return process.timeline(process.threads[0])


def on_disk_us(timeline, start, end):
    return timeline.blocked_on("disk").measure(*((np.array([[start], [end]]) - 900_000) * 1000.0))[0] / 1000


def test_a_sleep_ends_at_its_wake_up_and_says_why_and_who(tmp_path):
    recording = wake(watch(usual_recording()), [1_017_000], "futex")
    blame(recording, "woken_by", 'a "b" (7)', [1_017_000])
    blame(recording, "held_by", "hog (9)", [1_003_999, 1_019_999])
    merge = Merge(tmp_path, None, recording)
    assert [(each["name"], round(each["dur"]), each.get("args")) for each in merge.slices(MAIN)][1:5] == [
        ("Runnable", 2000, {"held_by": "hog (9)"}),
        ("On CPU", 6000, None),
        ("Blocked: futex", 7000, {"woken_by": 'a "b" (7)'}),
        ("Runnable", 3000, {"held_by": "hog (9)"}),
    ]
    assert [merge.values(key)[1] for key in STATES] == [28_000, 5000, 7000]
    assert not [name for name in merge.summary["unavailable"] if name.startswith("ebpf")]


def test_time_that_ebpf_did_not_cover_is_not_zero(tmp_path):
    assert np.isnan(on_disk_us(timeline_of(usual_recording()), 1_000_000, 1_001_000))
    late = watch(usual_recording(), 1_005_000)
    assert np.isnan(on_disk_us(timeline_of(late), 1_004_500, 1_006_000))
    assert on_disk_us(timeline_of(late), 1_005_500, 1_006_000) == 0
    assert np.isnan(on_disk_us(timeline_of(late), 1_006_000, 1_030_000))  # The sleep's wake-up was lost.
    assert on_disk_us(timeline_of(wake(late, [1_018_000], "disk")), 1_006_000, 1_030_000) == 8000
    summary = Merge(tmp_path, None, late).summary
    assert summary["ebpf"]["covered"] == pytest.approx(0.9755, abs=0.001)
    assert "ebpf.start" in summary["unavailable"]
    never = Merge(tmp_path, None, usual_recording().add("note", source="ebpf"))
    assert ("record earlier" in never.summary["unavailable"]["ebpf"], never.warnings) == (True, [])


@pytest.mark.parametrize("count", [1, 8, 9, 1000])
def test_missed_sleeps_are_in_the_summarys_loss_and_cost_no_other_counts(tmp_path, count):
    recording, packets = watch(usual_recording()), []
    tree = SimpleNamespace(processes={}, listeners=[])
    feed = Feed(tree, lambda: True, packets.append)
    tree.listeners[0]({"key": PID, "process": PID, "start": 1000})
    start = int(np.frombuffer(recording.records[-1]["time"], np.int64)[0]) + 110_000_000
    missed = [(999, 1001)] + [(start + at, start + at + 1) for at in range(count)]  # One from before it was followed.
    seen = Seen(b"", b"", [], [], [], missed)
    feed.take(Batch(1, start, start + count, 0, {PID: seen, PID + 99: seen}))
    feed.flush()
    gaps = [record for each in packets if (record := msgpack.unpackb(each.data))["type"] == "gap"]
    assert len(gaps) == (count if count <= 8 else 1)
    recording.records += gaps
    merge = Merge(tmp_path, None, recording)
    assert merge.summary["lost"] == {"ebpf": count}
    assert [merge.values(key)[1] for key in STATES] == [28_000, 2000, 10_000]


@given(st.lists(st.integers(890_000, 1_310_000), unique=True), st.lists(st.integers(890_000, 1_310_000), unique=True))
def test_wake_ups_only_ever_move_time_from_blocked_to_runnable(switches, wake_ups):
    def totals(recording):
        timeline = timeline_of(recording)
        assert (np.diff(timeline.knots) >= 0).all()
        return np.bincount(timeline.states, np.diff(timeline.knots), 4)

    changes = list(zip(sorted(switches), [BLOCKED, ON_CPU, RUNNABLE, ON_CPU] * len(switches), strict=False))
    recording = Builder().thread().switches(changes or [(950_000, BLOCKED)])
    before = totals(recording)
    moved = totals(wake(watch(recording), sorted(wake_ups), "disk")) - before
    assert moved[RUNNABLE] >= 0
    assert moved.tolist() == [0, moved[RUNNABLE], -moved[RUNNABLE], 0]


@pytest.mark.parametrize("with_ebpf", [False, True])
def test_thinned_states_keep_exact_totals_within_the_budget(tmp_path, with_ebpf):
    recording, starts = Builder(), np.arange(1_000_200, 1_200_000, 20)
    changes = [(start + after, state) for start in starts for after, state in ((0, BLOCKED), (7, ON_CPU))]
    for tid in range(PID, PID + 12):
        recording.thread(tid).switches(changes, tid)
        if with_ebpf:
            wake(recording, starts[starts % 100 > 0] + 5, "disk", tid)
            wake(recording, starts[starts % 100 == 0] + 5, "timer", tid)
    if with_ebpf:
        blame(watch(recording), "held_by", "hog (9)", starts + 6)
    trace = text_of(padding="x" * 5_000_000)
    merge = Merge(tmp_path, trace, recording)
    slices = merge.slices(MAIN)
    assert len(merge.text) < 1.1 * len(trace)
    assert len(slices) > 10 * len(merge.slices("State 4111 python"))
    totals = [sum(each["args"].get(key, 0) for each in slices) for key in ("blocked_us", "runnable_us", "disk_us")]
    assert totals == pytest.approx(np.array([5, 2, 4] if with_ebpf else [7, 0, 0]) * len(starts), abs=1)
    assert {"disk_us" in each["args"] for each in slices} == {with_ebpf}
    texts = {(each["args"].get("held_by"), each["args"].get("blocked_on")) for each in slices[1:-1]}
    assert texts == ({("hog (9)", "disk")} if with_ebpf else {(None, None)})


def test_the_summary_names_the_series_behind_each_track(tmp_path):
    summary = Merge(tmp_path, None, usual_recording().pauses((1_002_000, 1_003_000))).summary
    assert (summary["host"], summary["pid"]) == ("node7", PID)
    assert summary["tracks"]["page-faults (per s)"] == {"series": "page-faults"}
    assert summary["tracks"]["Python GC"] == {"series": "python_gc"}


@given(st.integers(0, 2**20), st.integers(0, 2**20), st.integers(1, 32))
def test_btf_offsets_pass_through_anonymous_members_and_bitfields(outer, inner, width):
    text = b"\0task\0flag\0int\0"
    types = struct.pack("=4I", 11, 1 << 24, 4, 32)
    types += struct.pack("=6I", 0, 1 << 31 | 5 << 24 | 1, 4, 6, 1, width << 24 | inner)
    types += struct.pack("=6I", 1, 4 << 24 | 1, 4, 0, 2, outer)
    data = struct.pack("=HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(text)) + types + text
    assert layouts(data, ["task", "absent"]) == {"task": {"flag": outer + inner}}
