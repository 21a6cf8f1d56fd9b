"""Made-up runs whose right answer is known exactly."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.witnesses import Witness
from profiler_daemon.errors import ProfilerError
from profiler_daemon.reports import text
from profiler_daemon.reports.findings import find_all
from support.recordings import ON_CPU, PID, RUNNABLE
from support.scenes import AUTOGRAD, RANGE, Play, assert_adds_up, found
from support.traces import op

SLOW = range(17, 25)


def quota(recording, throttled):
    """`throttled` holds the stretches in which the cgroup was held."""
    stamps = np.arange(recording.start, recording.end, 100_000)
    totals = [sum(end - start for start, end in throttled if end <= stamp) / 1e6 for stamp in stamps]
    for name, kind, unit, values in (
        ("cgroup_cpu_throttled_seconds", "counter", "seconds", totals),
        ("cgroup_cpu_quota_cores", "gauge", "cores", 0.25),
        ("cgroup_cpu_period_seconds", "gauge", "seconds", 0.1),
    ):
        recording.samples(recording.series(name, kind, "cgroup", unit=unit), stamps, PID, values)
    return recording


def interrupted(slow=SLOW):
    play, waits = Play(), []
    for number in play.steps(30):
        wait = 51_000 * (number in slow)
        play.op("aten::mm", 20_000, runnable=wait)
        waits.append((play.now - wait, play.now))
        play.op("aten::add", 9_000 + 3_000 * (number in slow))
    return play, waits


def test_only_the_cgroups_count_tells_a_quota_from_a_neighbour(tmp_path):
    play, waits = interrupted()
    assert found(play.report(tmp_path)) == [("cpu_contention", 17, 24, 51)]
    report = play.report(tmp_path, quota(play.recording(), waits))
    assert found(report) == [("cpu_throttling", 17, 24, 51)]
    said = " ".join(text.render(report).split())
    assert (
        "steps 17-24: 83 ms, against 29 ms usually (+54 ms) +51 ms cgroup CPU quota (25 ms per 100 ms). Time on CPU "
        "is unchanged: aten::mm was interrupted, not slow. Raise the CPU limit. +3.0 ms unexplained"
    ) in said


def test_a_quota_that_bites_every_other_step_is_paid_by_all(tmp_path):
    play, waits = interrupted(range(1, 31, 2))
    (finding,) = play.report(tmp_path, quota(play.recording(), waits)).findings
    assert (finding.cause, finding.usual_us, finding.extra_us) == ("cpu_throttling", None, pytest.approx(25_500, 0.01))


def test_a_missing_cgroup_is_said(tmp_path):
    play, _ = interrupted()
    report = play.report(tmp_path, play.recording().add("unavailable", name="cgroup", reason="it is not mounted."))
    assert "A CPU quota cannot be told from a neighbour: it is not mounted." in report.all_notes()


@pytest.mark.parametrize("slow", [SLOW, range(31)])
@pytest.mark.parametrize("cause", ["dataloader_cpu", "dataloader_wait"])
def test_a_wait_for_data_leads_to_the_worker(tmp_path, cause, slow):
    play = Play()
    for number in play.steps(30):
        play.batch(100_000 if number in slow else 200, worker_computes=cause == "dataloader_cpu")
        play.op("aten::mm", 29_000)
    assert found(play.report(tmp_path)) == [(cause, max(slow[0], 1), slow[-1], 100)]


def test_a_wait_for_backward_leads_to_the_autograd_thread(tmp_path):
    play = Play()
    for number in play.steps(30):
        wait = 30_000 * (number in SLOW)
        start = play.op("backward", 10, blocked=20_000 + wait, cat=RANGE) + 10
        play.events.append(op("MmBackward0", start, 20_000 + wait, tid=AUTOGRAD))
        play.state(ON_CPU, start, start + 20_000 + wait, AUTOGRAD)
        if wait:
            play.states[AUTOGRAD][-1:-1] = [(start + 100, RUNNABLE), (start + 100 + wait, ON_CPU)]
    report = play.report(tmp_path)
    assert found(report) == [("cpu_contention", 17, 24, 30)]
    assert "MmBackward0" in report.findings[0].ops


def on_gpu(before_launch=0, behind_kernels=0, slowdown=1, sync="cudaStreamSynchronize"):
    play, play.slow = Play(), []
    for number in play.steps(30):
        is_slow, start = number in SLOW, play.now
        play.op("aten::mm", 100, runnable=before_launch * is_slow)
        for _ in range(100):
            play.launch(500 * (slowdown if is_slow else 1))
        play.op("aten::add", 100, runnable=behind_kernels * is_slow)
        play.synchronize(sync)
        play.slow += [start, play.now] * is_slow
    return play


@pytest.mark.parametrize("sync", ["cudaDeviceSynchronize", "hipMemcpyWithStream", "cuStreamSynchronize"])
def test_a_host_delay_counts_only_while_the_device_is_idle(tmp_path, sync):
    report = on_gpu(behind_kernels=40_000, sync=sync).report(tmp_path)
    assert found(report) == []
    parts = report.runs[0].steps.parts
    assert (round(parts["device"].min()), round(parts["device_queued"].min(), -2)) == (50_000, 2000)
    assert found(on_gpu(before_launch=40_000, sync=sync).report(tmp_path)) == [("cpu_contention", 17, 24, 40)]


def test_a_spinning_synchronize_is_no_time_on_cpu_even_without_kernels(tmp_path):
    play = Play()
    for _ in play.steps(5):
        play.op("aten::mm", 1000)
        play.op("cudaDeviceSynchronize", 30_000, cat="cuda_runtime")
    steps = play.report(tmp_path).runs[0].steps
    assert (round(steps.part("on_cpu").max()), round(steps.part("device").min())) == (1002, 30_001)


def throttled_gpu(play, index, always=False):
    recording = play.recording()
    stamps = np.arange(recording.start, recording.end, 50_000)
    is_slow = always | ((stamps >= play.slow[0]) & (stamps < play.slow[-1]))
    for each in range(2):
        is_low = is_slow * (each == index)
        recording.device(each, "throttled", "Throttled", "flag", stamps, is_low * 1.0, reason="thermal")
        recording.device(each, "clock_hertz", "GPU clock", "hertz", stamps, np.where(is_low, 7e8, 14e8), clock="sm")
        recording.device(each, "max_clock_hertz", "GPU clock at most", "hertz", stamps, 14e8)
    return recording.runs_on(1)


def test_gpu_throttling_is_claimed_only_of_the_jobs_own_device(tmp_path):
    play = on_gpu(slowdown=2)
    report = play.report(tmp_path, throttled_gpu(play, 1))
    assert found(report) == [("gpu_throttling", 17, 24, 50)]
    assert report.findings[0].is_estimate
    assert "(thermal)" in report.findings[0].message
    assert found(play.report(tmp_path, throttled_gpu(play, 0))) == [("unexplained", 17, 24, 50)]


def test_a_gpu_that_is_always_throttled(tmp_path):
    play = on_gpu()
    assert found(play.report(tmp_path, throttled_gpu(play, 1, always=True))) == [("gpu_throttling", 1, 30, 25)]


def sized(growth, pace, shapes):
    """In the slow steps, the batch is `growth` times as large, and the machine `pace` times as slow."""
    play = Play()
    for number in play.steps(30):
        size, slowness = (growth, pace) if number in SLOW else (1, 1)
        for name in ("aten::mm", "aten::gelu"):
            play.op(name, 14_000 * size * slowness, **({"Input Dims": [[32 * size, 64], []]} if shapes else {}))
        for name in ("aten::t", "aten::view", "aten::empty"):
            play.op(name, 4 * slowness - 1)
    return play


@pytest.mark.parametrize("shapes", [True, False])
def test_a_larger_batch_is_told_from_a_slower_machine(tmp_path, shapes):
    report = sized(2, 1, shapes).report(tmp_path)
    assert (found(report), report.findings[0].is_estimate) == ([("more_work", 17, 24, 28)], not shapes)
    assert found(sized(1, 2, shapes).report(tmp_path)) == []
    assert found(sized(1, 4, shapes).report(tmp_path)) == [("unexplained", 17, 24, 84)]


def test_two_faults_are_both_found_and_nothing_counts_twice(tmp_path):
    play = Play()
    for number in play.steps(30):
        play.op("aten::mm", 29_000)
        if number in SLOW:
            start = play.op("tidying", 40_000, runnable=15_000, cat=RANGE)
            play.pauses.append((start, play.now))
    report = play.report(tmp_path)
    assert found(report) == [("python_gc", 17, 24, 40), ("cpu_contention", 17, 24, 15)]
    assert text.render(report).count("steps 17-24") == 1


def test_faults_that_cost_no_time_are_no_finding(tmp_path):
    def run(cost):
        play = Play()
        for number in play.steps(30):
            play.op("aten::mm", 29_000)
            play.op("aten::fill_", 1000 + cost * (number in SLOW), faults=8000 * (number in SLOW))
        return play.report(tmp_path)

    report = run(24_000)
    assert (found(report), report.findings[0].ops) == ([("page_faults", 17, 24, 24)], ["aten::fill_"])
    assert found(run(0)) == []


def test_a_sleep_is_unexplained_and_a_steady_one_no_finding(tmp_path):
    play = Play()
    for number in play.steps(30):
        play.op("checkpoint", 5000, blocked=20_000 + 60_000 * (number in SLOW), cat=RANGE)
    report = play.report(tmp_path)
    assert (found(report), report.findings[0].ops) == ([("unexplained", 17, 24, 60)], ["checkpoint"])
    assert any("for no known reason" in note for note in report.all_notes())


def test_thinned_states_keep_their_totals(tmp_path):
    play = Play()
    for number in play.steps(30):
        start = play.now
        for _ in range(400 if number in SLOW else 0):  # Never most of any stretch.
            play.state(RUNNABLE, play.now + 70, play.now + 100)
            play.now += 100
        play.now += 28_000 * (number not in SLOW)
        play.events.append(op("aten::mm", start, play.now - start))
    assert found(play.report(tmp_path)) == [("cpu_contention", 17, 24, 12)]
    assert play.merged.summary["state_resolution_ns"]


def test_the_first_step_of_a_job_is_warm_up(tmp_path):
    play = Play()
    for number in play.steps(10, first=0):
        play.op("aten::mm", 29_000, blocked=500_000 * (number == 0))
    play.events.append(op("ProfilerStep#10", play.now, 40, cat=RANGE))
    report = play.report(tmp_path)
    assert (found(report), report.runs[0].steps.numbers.tolist()) == ([], list(range(10)))


def test_steps_come_from_the_first_optimizer_or_from_a_named_range(tmp_path):
    play = Play()
    for number in range(30):
        play.op("my epoch", 10_000, runnable=25_000 * (number in SLOW), cat=RANGE)
        play.op("Optimizer.step#AdamW.step", 3000, cat=RANGE)
        play.op("Optimizer.step#SGD.step", 2000, cat=RANGE)
    for name, length in ((None, 15_003), ("my epoch", 10_001)):
        report = play.report(tmp_path, range_name=name)
        assert found(report) == [("cpu_contention", 17, 24, 25)]
        assert np.median(report.runs[0].steps.durs) == length
    with pytest.raises(ProfilerError, match=r'no range named "my epock"\. Did you mean "my epoch"'):
        play.report(tmp_path, range_name="my epock")


_times = st.sampled_from([0, 0, 3, 700, 40_000])
_acts = st.tuples(st.sampled_from(["op", "batch", "gc", "launch", "nccl", "sync", "gloo"]), _times, _times, _times)


@settings(max_examples=40)
@given(st.lists(st.lists(_acts, min_size=1, max_size=5), min_size=1, max_size=6), st.booleans())
def test_the_parts_of_any_step_add_up(tmp_path_factory, steps, has_gap):
    play = Play()
    for _, acts in zip(play.steps(len(steps)), itertools.chain(steps, [[]]), strict=False):
        for kind, first, second, third in acts:
            start = play.op("gloo:all_reduce" if kind == "gloo" else "aten::mm", 1 + first, second, third, first // 20)
            if kind == "batch":
                play.batch(200 + first, bool(second))
            elif kind == "gc":
                play.pauses.append((start, play.now))
            elif kind in ("launch", "nccl"):
                play.launch(1 + first, kind)
            elif kind == "sync":
                play.synchronize()
    recording = play.recording()
    report = play.report(tmp_path_factory.mktemp("run"), recording.gap(play.now - 900, play.now) if has_gap else None)
    assert_adds_up(report)
    assert text.render(report)


@pytest.mark.parametrize(("stalled", "written", "cause"), [(1, 1e7, "disk_io"), (0, 1e7, None), (1, 10, None)])
def test_without_ebpf_the_disk_needs_both_the_jobs_bytes_and_the_kernels_stalls(tmp_path, stalled, written, cause):
    play, sleeps = Play(), []
    for number in play.steps(30):
        play.op("saving", 20_000, blocked=300_000 * (number in SLOW), cat=RANGE)
        sleeps += [play.now] * (number in SLOW)
    recording = play.recording()
    stamps = np.arange(recording.start, recording.end, 100_000)
    done = np.interp(stamps, [sleeps[0] - 300_000, sleeps[-1]], [0, 8])
    for name, title, scope, unit, values, labels in (
        ("process_written_bytes", "Disk write", "process", "bytes", done * written, {}),
        ("host_pressure_seconds", "Pressure", "host", "seconds", done * 0.15 * stalled, {"resource": "io"}),
        ("host_cpu_seconds", "CPU", "host", "seconds", stamps / 1e6, {"mode": "user"}),
    ):
        series = recording.series(name, "counter", scope, title=title, unit=unit, labels=labels)
        recording.samples(series, stamps, PID * (scope == "process"), values)
    assert found(play.report(tmp_path, recording)) == [(cause or "unexplained", 17, 24, 300)]


def test_a_quick_last_step_stays_and_unlike_mysteries_stay_apart(tmp_path):
    play = Play()
    for number in play.steps(12):
        play.op("work", {4: 210_000, 12: 4000}.get(number, 10_000), blocked=300_000 * (number == 9), cat=RANGE)
    report = play.report(tmp_path)
    assert (found(report), len(report.runs[0].steps)) == ([("unexplained", 9, 9, 300), ("unexplained", 4, 4, 200)], 12)


def test_steps_in_words():
    assert wording.step_ranges([3, 17, 18, 19]) == "steps 3, 17-19"
    assert wording.step_ranges(range(7, 98, 10)) == "one step in 10, from 7 to 97"
    assert wording.step_ranges([1, 3, 5, 7, 10]) == "5 steps from 1 to 10"


def test_a_mean_does_not_hide_the_worst_step(tmp_path):
    play = Play()
    for number in play.steps(60):
        play.op("work", 10_000, blocked=150_000 if number == 9 else 40_000 * (number % 3 == 1), cat=RANGE)
    assert "The worst was step 9, at +150 ms." in play.report(tmp_path).findings[0].message


def test_a_job_is_not_its_own_neighbour(tmp_path):
    (run,) = interrupted()[0].report(tmp_path).runs
    half = run.steps.part("cpu_contention") / 2
    run.witnesses = [Witness("held_by", name, half) for name in (f"python ({PID})", "backup (77)")]
    assert find_all([run], [])[0].evidence[0] == "The CPU was held by the job's own threads and backup (77)."
