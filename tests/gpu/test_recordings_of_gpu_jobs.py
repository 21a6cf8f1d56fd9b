"""Attached GPU jobs, which give each step's totals and NVML's series, and no kernels."""

import numpy as np
import pytest

from profiler_daemon.reports.reading import make_report
from support.recordings import PID, Builder
from support.scenes import START, assert_adds_up

STEP = 100_000


def record(path, spins, loads=0, sleeps=0, idle=0, rank=None, clock=1.7e9, reason="power_cap"):
    """Each step spins, loads and sleeps for so long, and its GPU idles at its start. Backward takes a thread 20 ms."""
    spins, loads, sleeps, idle, clock = np.broadcast_arrays(*map(np.asarray, (spins, loads, sleeps, idle, clock)))
    durs = spins + loads + sleeps + 20_000.0
    ends = START + np.cumsum(durs)
    starts, recording = ends - durs, Builder(START - 2e6, ends[-1] + 2e6)
    recording.thread().add("note", source="client", pid=PID, rank=rank, job="7")
    totals = {"on_cpu_us": spins, "runnable_us": 0 * durs, "process_cpu_us": spins + durs, "data_us": loads}
    times = {"start": recording._times(starts), "end": recording._times(ends)}
    details = {name: np.asarray(each, float).tobytes() for name, each in totals.items()}
    series, numbers = recording.series("step", "span", "process", unit="step"), np.arange(1.0, len(durs) + 1).tobytes()
    recording.add("spans", rows=len(durs), series=series, value=numbers, pid=PID, details=details, **times)

    stamps = np.arange(recording.start, recording.end, 200_000)
    edges, idled = (
        np.column_stack([starts, starts + idle]).ravel(),
        np.cumsum(np.column_stack([0 * idle, idle]).ravel()),
    )
    busy = 0.98 - (np.interp(stamps, edges, idled) - np.interp(stamps - 1e6, edges, idled)) / 1e6
    recording.device(0, "utilization_ratio", "GPU utilization", "ratio", stamps, busy.clip(0), window=1_000_000)
    recording.device(0, "throttled", "Throttled", "flag", stamps, 1.0, reason=reason)
    now = clock[np.searchsorted(ends, stamps).clip(0, len(ends) - 1)]
    recording.device(0, "clock_hertz", "GPU clock", "hertz", stamps, now, clock="sm")
    recording.device(0, "max_clock_hertz", "GPU clock at most", "hertz", stamps, 1.98e9)
    return recording.runs_on(0).save(path)


def found(*paths):
    report = make_report(paths)
    assert_adds_up(report)
    return [(each.cause, each.rank, round(each.extra_us / 1000)) for each in report.findings if not each.within]


NUMBERS = np.arange(1, 101)
STEADY, FIFTH = np.full(100, 80_000), NUMBERS % 5 == 0


@pytest.mark.parametrize("clock", [1.7e9, 1.2e9])
def test_a_gpu_at_its_power_limit_is_healthy(tmp_path, clock):
    assert found(record(tmp_path / "a", STEADY, clock=clock)) == []
    assert found(record(tmp_path / "a", STEADY, clock=clock, reason="thermal"))[0][0] == "gpu_throttling"


def test_a_power_limit_counts_when_the_clock_falls(tmp_path):
    is_slow = NUMBERS > 70
    path = record(tmp_path / "a", STEADY + STEP * is_slow, clock=np.where(is_slow, 0.85e9, 1.7e9))
    assert found(path) == [("gpu_throttling", None, pytest.approx(100, abs=5))]


def test_utilization_does_not_override_the_loaders_time(tmp_path):
    stall = 200_000 * FIFTH
    assert found(record(tmp_path / "a", STEADY, loads=stall, idle=stall)) == [("dataloader_wait", None, 200)]
    assert found(record(tmp_path / "a", STEADY, loads=stall)) == [("dataloader_wait", None, 200)]


def test_a_job_that_syncs_every_ten_steps_is_healthy(tmp_path):
    path = record(tmp_path / "a", 5000 + 720_000 * (NUMBERS % 10 == 0), loads=5000)
    assert found(path) == []
    assert any("one step in 10" in note and "102 ms on average" in note for note in make_report([path]).all_notes())


def test_python_that_idles_the_gpu_is_not_taken_for_a_wait(tmp_path):
    stall = 400_000 * (NUMBERS % 20 == 0)
    (finding,) = make_report([record(tmp_path / "a", STEADY + stall, idle=stall)]).findings
    assert "on CPU for longer" in finding.message


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_rank_that_sleeps_while_the_others_spin_in_their_next_step(tmp_path, ranks):
    stall = 200_000 * (FIFTH & (NUMBERS < 100))
    paths = [record(tmp_path / f"{rank}", STEADY + np.roll(stall, 1), rank=rank) for rank in range(1, ranks)]
    assert found(record(tmp_path / "0", STEADY, sleeps=stall, idle=stall, rank=0), *paths) == [
        ("straggler", 0, pytest.approx(200, rel=0.1))
    ]


def test_a_steady_sleep_holds_the_others_up_only_if_its_gpu_idles(tmp_path):
    peer = record(tmp_path / "1", STEADY, rank=1)
    assert found(record(tmp_path / "0", STEADY - 50_000, sleeps=50_000, rank=0), peer) == []
    late = record(tmp_path / "0", STEADY - 50_000, sleeps=50_000, idle=50_000, rank=0)
    assert found(late, peer) == [("straggler", 0, 50)]
