"""One fault gives one finding: what comes with it is not named as a second."""

import numpy as np
import pytest

from profiler_daemon.analysis.run import Finding
from profiler_daemon.records import STACK_STATES
from profiler_daemon.reports.findings import find_all
from support.recordings import BLOCKED, ON_CPU, PID, RUNNABLE
from support.scenes import RANGE, WORKER, Play, assert_adds_up, found
from support.traces import op

SLOW = range(11, 21)
INTERVAL = 2000


class Sampled(Play):
    """A job whose stepping thread is in `train`, but for the stretches that `within` gives another function."""

    def __init__(self):
        super().__init__()
        self._stretches = []

    def within(self, function, start, state="running"):
        self._stretches.append((start, self.now, function, state))

    def python(self, function, length, faults=0):
        start = self.now
        self.faults += np.linspace(start, start + length, faults + 2)[1:-1].tolist()
        self.now += length
        self.within(function, start)

    def recording(self):
        builder = super().recording()
        times = np.arange(builder.start + 300_100, self.now, INTERVAL)
        functions = list(dict.fromkeys(["train", *(each[2] for each in self._stretches)]))
        stacks, states = np.zeros(len(times), "<i4"), np.full(len(times), STACK_STATES.index("running"), "u1")
        for start, end, function, state in self._stretches:
            is_inside = (start <= times) & (times < end)
            stacks[is_inside], states[is_inside] = functions.index(function), STACK_STATES.index(state)
        columns = {
            "parents": np.array([-1] + [0] * (len(functions) - 1), "<i4"),
            "nodes": np.arange(len(functions), dtype="<i4"),
            "count": np.ones(len(times), "<i4"),
            "thread": np.zeros(len(times), "<i4"),
            "stack": stacks,
            "state": states,
        }
        return builder.add(
            "stacks",
            pid=PID,
            rows=len(times),
            interval=1000 * INTERVAL,
            frames=[(name, "/home/me/train.py", line) for line, name in enumerate(functions, 1)],
            threads=[(PID, PID, "MainThread")],
            first=builder._times(times),
            last=builder._times(times),
            **{name: each.tobytes() for name, each in columns.items()},
        )


def counter(recording, name, scope, unit, moments, totals):
    stamps = np.arange(recording.start, recording.end, 100_000)
    series = recording.series(name, "counter", scope, unit=unit)
    return recording.samples(series, stamps, PID, np.interp(stamps, moments, totals))


def test_the_copying_of_a_write_is_not_python_code_too(tmp_path):
    play, writes = Sampled(), []
    for number in play.steps(30):
        play.op("aten::mm", 20_000)
        if number in SLOW:
            play.python("write", 10_000)
            play.within("write", play.op("waiting", 0, blocked=40_000, cat=RANGE), "disk")
            writes.append(play.now)
    recording = counter(
        play.recording(), "process_written_bytes", "process", "bytes", [writes[0] - 5e4, writes[-1]], [0, 1e9]
    )
    assert found(play.report(tmp_path, recording)) == [("disk_io", 11, 20, 50)]


def test_python_code_keeps_the_faults_that_it_takes(tmp_path):
    play = Sampled()
    for number in play.steps(30):
        play.op("aten::mm", 20_000)
        play.op("aten::fill_", 1000, faults=300)
        if number in SLOW:
            play.python("encode", 80_000, faults=4000)
    assert found(play.report(tmp_path)) == [("python_code", 11, 20, 80)]


def test_freeing_fresh_memory_is_not_python_code(tmp_path):
    play = Sampled()
    for number in play.steps(30):
        play.op("aten::mm", 20_000)
        if number in SLOW:
            play.op("aten::fill_", 60_000, faults=20_000)
            play.python("fill", 8000)
    assert found(play.report(tmp_path)) == [("page_faults", 11, 20, 68)]


def test_faults_do_not_hide_a_slower_op_or_take_its_line(tmp_path):
    play = Sampled()
    for number in play.steps(30):
        play.op("aten::mm", 20_000)
        play.within("fill", play.op("aten::fill_", 1000 + 60_000 * (number in SLOW), faults=20_000 * (number in SLOW)))
        play.within("update", play.op("aten::sqrt", 100 + 20_000 * (number in SLOW)))
    report = play.report(tmp_path)
    assert found(report) == [("page_faults", 11, 20, 60), ("slower_op", 11, 20, 20)]
    assert report.findings[1].where[0][0].function == "update"


def test_waits_for_the_gil_that_fall_between_samples_are_the_gils(tmp_path):
    play = Sampled()
    for number in play.steps(30):
        play.op("aten::mm", 20_000)
        if number in SLOW:
            play.within("train", play.op("waiting", 0, blocked=4000, cat=RANGE), "gil")
            for _ in range(10):  # Each of these sleeps is over before the next sample.
                play.op("aten::add", (100 - play.now) % INTERVAL + 50, blocked=1800)
    assert [each for each in found(play.report(tmp_path)) if each[0] != "more_work"] == [("gil_contention", 11, 20, 22)]


def test_the_faults_after_a_fork_are_the_restarts(tmp_path):
    play = Play()
    for number in play.steps(30):
        is_new = number == 15
        if is_new:
            born = play.now + 10
            play.batch(100_000, worker_computes=True)
        for name in ("aten::mm", "aten::add", "aten::mul"):
            play.op(name, 7000 + 10_000 * is_new, faults=3000 * is_new)
    states = play.states.pop(WORKER)
    recording = play.recording().thread(WORKER, WORKER, start=born, parent=PID).switches(states[1:], WORKER)
    assert found(play.report(tmp_path, recording)) == [("dataloader_restart", 15, 15, 130)]


@pytest.mark.parametrize(("extra", "causes"), [(4000, []), (9000, ["page_faults"])])
def test_faults_that_come_and_go_in_the_usual_ops_are_a_note_unless_they_double_a_step(tmp_path, extra, causes):
    play = Play()
    for number in play.steps(30):
        for name in ("aten::mm", "aten::add", "aten::mul"):
            play.op(name, 7000 + extra * (number in SLOW), faults=extra // 4 * (number in SLOW))
    report = play.report(tmp_path)
    assert [each.cause for each in report.findings] == causes
    assert any("In steps 11-20, the usual ops took 3,000 more" in each for each in report.all_notes()) == (not causes)


def test_a_larger_batch_keeps_the_faults_of_its_largest_op(tmp_path):
    play = Play()
    for number in play.steps(30):
        size = 1 + (number in SLOW)
        play.op("aten::convolution", 14_000 * size, faults=3000 * (size - 1))
        play.op("aten::relu", 7000 * size)
        for name in ("aten::t", "aten::view", "aten::empty"):
            play.op(name, 3)
    assert found(play.report(tmp_path)) == [("more_work", 11, 20, 21)]


def test_a_long_step_is_preempted_for_longer_with_no_neighbour(tmp_path):
    play = Play()
    for _ in play.steps(30):
        play.op("aten::mm", 10_000)
        play.pauses.append((play.op("tidying", 40_000, cat=RANGE), play.now))
        play.op("aten::add", 10, runnable=4000)
    assert found(play.report(tmp_path)) == [("python_gc", 1, 30, 40)]


def test_threads_that_queue_behind_a_quota_do_not_make_it_a_neighbour(tmp_path):
    play, moments, helper = Play(), [], PID + 2
    for number in play.steps(30):
        play.op("aten::mm", 20_000, runnable=50_000 * (number in SLOW))
        if number in SLOW:
            moments += [play.now - 50_000, play.now]
            changes = ((-50_100, ON_CPU), (-50_000, RUNNABLE), (0, ON_CPU), (100, BLOCKED))
            play.states.setdefault(helper, []).extend((play.now + after, state) for after, state in changes)
    totals = 0.05 * (np.arange(1, len(moments) + 1) // 2)
    recording = counter(play.recording(), "cgroup_cpu_throttled_seconds", "cgroup", "seconds", moments, totals)
    assert found(play.report(tmp_path, recording)) == [("cpu_throttling", 11, 20, 50)]


@pytest.mark.parametrize(("waits", "expected"), [({8: 0, 9: 0, 12: 3}, []), ({12: 3}, [("unexplained", 12, 12, 200)])])
def test_a_step_that_waits_for_the_device_work_of_a_quick_one_is_not_slow(tmp_path, waits, expected):
    play = Play()
    for number in play.steps(30):
        play.op("aten::mm", 2000)
        play.events.append(
            op("cudaDeviceSynchronize", play.now, length := 1 + 100_000 * waits.get(number, 1), cat="cuda_runtime")
        )
        play.now += length
    report = play.report(tmp_path)
    assert found(report) == expected
    assert_adds_up(report)


@pytest.mark.parametrize(("leaked", "advice"), [(10_000, "preload jemalloc"), (30_000_000, "stop its growth")])
def test_no_allocator_is_advised_for_the_pages_of_a_leak(tmp_path, leaked, advice):
    play = Play()
    for _ in play.steps(30):
        play.op("aten::mm", 10_000)
        play.op("aten::fill_", 24_000, faults=8000)
    (run,) = play.report(tmp_path).runs
    details = {"pid": PID, "bytes_per_step": leaked}
    run.findings = [Finding(run, "memory_growth", [], 0, 0, None, "", [], "", details=details)]
    assert advice in find_all([run], [])[0].advice


def test_a_longer_sleep_for_a_throttled_gpu_is_not_a_blocking_call(tmp_path):
    play, slow = Sampled(), []
    for number in play.steps(30):
        start = play.op("aten::mm", 10_000)
        play.within("wait", play.op("waiting", 0, blocked=90_000 + 100_000 * (number in SLOW), cat=RANGE), "sleep")
        slow += [start, play.now] * (number in SLOW)
    recording = play.recording()
    stamps = np.arange(recording.start, recording.end, 50_000)
    is_slow = (slow[0] <= stamps) & (stamps < slow[-1])
    recording.device(0, "utilization_ratio", "GPU utilization", "ratio", stamps, 0.95)
    recording.device(0, "throttled", "Throttled", "flag", stamps, is_slow * 1.0, reason="thermal")
    recording.device(0, "clock_hertz", "GPU clock", "hertz", stamps, np.where(is_slow, 7e8, 14e8), clock="sm")
    assert found(play.report(tmp_path, recording.runs_on(0))) == [("gpu_throttling", 11, 20, 100)]
