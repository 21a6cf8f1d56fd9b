"""What a capture adds to a step is told in a note, and what the job adds is still a finding."""

import sys

import numpy as np
import pytest

from profiler_daemon.readers.files import read_profiles
from profiler_daemon.reports.reading import make_report
from profiler_daemon.reports.table_columns import COLUMNS
from support import ROOT, cli, needs_perf, run
from support.recordings import PID
from support.scenes import START, Play, assert_adds_up, found

ALONE = 10_000


def report_of(folder, play):
    """The twenty steps before the capture took `ALONE` each."""
    recording = play.recording()
    series = recording.series("steps_around", "span", "process", unit="step")
    starts = START - 250_000 + np.arange(20) * ALONE
    details = {"on_cpu_us": np.full(20, float(ALONE)).tobytes(), "page_faults": np.full(20, 10.0).tobytes()}
    times = {"start": recording._times(starts), "end": recording._times(starts + ALONE)}
    recording.add("spans", rows=20, series=series, value=7.0, pid=PID, details=details, **times)
    report = play.report(folder, recording)
    assert_adds_up(report)
    return report


def small_ops(play, each=100, faults=0):
    for _ in range(100):
        play.op("aten::add", each, faults=faults)


def slowdown_notes(report):
    return [note for note in report.runs[0].notes if "The capture slowed" in note]


def test_faults_that_come_with_the_capture_are_a_note(tmp_path):
    play = Play()
    for number in play.steps(20):
        small_ops(play, *((190, 30) if number % 3 else (130, 10)))
    report = report_of(tmp_path, play)
    (note,) = slowdown_notes(report)
    assert (found(report), "The steps around it took 10 ms" in note, "page faults" in note) == ([], True, True)


def test_faults_in_an_op_that_only_some_steps_run_are_the_jobs(tmp_path):
    play = Play()
    for number in play.steps(20):
        small_ops(play)
        if number > 10:
            play.op("aten::zeros", 30_000, faults=10_000)
    assert [each[:3] for each in found(report_of(tmp_path, play))] == [("page_faults", 11, 20)]


def test_faults_in_one_more_call_of_a_common_op_are_the_jobs(tmp_path):
    play = Play()
    for number in play.steps(20):
        small_ops(play, faults=3)
        if number > 10:
            play.op("aten::add", 30_000, faults=10_000)
    assert [each[:3] for each in found(report_of(tmp_path, play))] == [("page_faults", 11, 20)]


def test_a_slowdown_beyond_what_a_profiler_costs_is_not_the_captures(tmp_path):
    play = Play()
    for _ in play.steps(20):
        small_ops(play, 500)
    (run,) = report_of(tmp_path, play).runs
    assert run.steps.part("capture_cost").mean() == pytest.approx(100 * 20, rel=0.05)


def test_steps_as_quick_as_those_around_get_no_note(tmp_path):
    play = Play()
    for _ in play.steps(20):
        small_ops(play, 99)
    assert slowdown_notes(report_of(tmp_path, play)) == []


def test_a_few_dear_faults_outside_ops_are_not_the_captures(tmp_path):
    """As when NumPy fills huge pages."""
    play = Play()
    for number in play.steps(20):
        small_ops(play, faults=1)
        if number % 3 == 0:
            play.faults += np.linspace(play.now, play.now + 50_000, 230).tolist()
            play.now += 50_001
    report = report_of(tmp_path, play)
    assert report.runs[0].steps.part("capture_cost").max() < 1000
    assert found(report)[0][1:] == (3, 18, pytest.approx(50, abs=1))


RECURRENT = """\
import torch
torch.set_num_threads(1)
model = torch.nn.LSTM(96, 256)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(70):
    model(torch.ones(32, 8, 96))[0].sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@needs_perf
@pytest.mark.system
def test_a_real_capture_holds_the_steps_on_both_sides_of_it(tmp_path):
    cli("run", "--skip", 30, "--steps", 10, "-o", tmp_path, "--", sys.executable, "-c", RECURRENT)
    (profile,) = read_profiles(list(tmp_path.glob("*.json")), COLUMNS)
    numbers = set(profile.spans_of("steps_around").column("step").tolist())
    assert numbers >= {27, 28, 29}
    assert len({each for each in numbers if each >= 40}) >= 3
    assert not numbers & set(range(30, 40))


@needs_perf
@pytest.mark.system
@pytest.mark.alone
def test_the_demo_names_what_it_planted(tmp_path):
    run([sys.executable, ROOT / "examples/demo.py", tmp_path / "demo.json"])
    findings = make_report([tmp_path / "demo.json"]).findings
    assert any(each.cause == "page_faults" and each.steps == list(range(17, 25)) for each in findings)
