"""Made-up runs, whose true difference is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import profiler_daemon
from profiler_daemon.analysis.profile import Identity
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.reports.compare.side import Side
from profiler_daemon.reports.compare.verdict import compare_sides
from support import SHARED, needs_shared
from support.scenes import Play

STEP = 20_000


def run_of(on_cpu, rank=None, start=0, **parts):
    parts = {name: np.array(each, float) + np.zeros(len(on_cpu)) for name, each in {"on_cpu": on_cpu, **parts}.items()}
    durs = sum(parts.values())
    steps = Steps(np.arange(1, len(durs) + 1), start + np.cumsum(durs) - durs, durs, parts)
    return Run("a", steps, identity=Identity(rank=rank))


def compared(before, after):
    before, after = (each if isinstance(each, list) else [each] for each in (before, after))
    return compare_sides(Side("a", before), Side("b", after), [])


def wandering(dice, count=60):
    """Each step is much like the one before it."""
    noise = [dice.normal(0, 0.08)]
    for _ in range(count - 1):
        noise.append(0.8 * noise[-1] + dice.normal(0, 0.048))
    return STEP * np.exp(noise)


def test_the_interval_holds_the_truth_though_neighbouring_steps_are_alike():
    dice = np.random.default_rng(0)
    found = [compared(*(run_of([0] * 60, blocked=scale * wandering(dice)) for scale in (1, 1.3))) for _ in range(200)]
    assert sum(each.interval[0] <= 0.3 <= each.interval[1] for each in found) >= 180
    assert sum(each.verdict == "slower" for each in found) >= 190


def test_a_change_on_the_cpu_that_drift_could_make_is_no_verdict_and_the_same_in_a_wait_is():
    steps = STEP * np.tile([0.93, 1, 1.07], 20)
    assert compared(run_of(steps), run_of(1.1 * steps)).verdict == "same"
    assert compared(run_of(steps), run_of(1.3 * steps)).verdict == "slower"
    found = compared(run_of(steps), run_of(steps, blocked=0.1 * STEP))
    assert (found.verdict, found.change) == ("slower", 0.1)
    assert [(each.name, each.extra_us, each.status) for each in found.differences] == [("blocked", 2000, "new")]


def test_a_neighbours_burst_hides_no_slowdown_and_makes_none():
    disturbed = run_of([STEP] * 30, cpu_contention=[3 * STEP * (10 <= n < 15) for n in range(30)])
    found = compared(disturbed, run_of([2 * STEP] * 30))
    assert (found.verdict, found.change) == ("slower", 1)
    assert [each.name for each in found.differences] == ["on_cpu"]
    assert compared(run_of([STEP] * 30), disturbed).verdict == "same"


def test_a_steady_machine_is_allowed_little_drift():
    assert compared(run_of([STEP] * 20), run_of([1.05 * STEP] * 20)).verdict == "slower"


def test_a_slow_step_that_recurs_counts_and_one_that_does_not_is_left_out_and_said():
    usual = run_of([STEP] * 35)
    found = compared(usual, run_of([STEP] * 35, checkpoint=[STEP * 5 * (n % 10 == 3) for n in range(35)]))
    assert (found.verdict, found.change) == ("slower", 0.5)
    found = compared(usual, run_of([STEP] * 35, blocked=[STEP * 50 * (n == 7) for n in range(35)]))
    assert (found.verdict, found.change) == ("same", 0)
    assert found.too_few_steps
    assert found.notes[-1] == "B has 1 slow step of up to 1.0 s, too rare to average. It is left out."


def test_ranks_that_step_together_are_no_more_evidence_than_one():
    before, after = (wandering(np.random.default_rng(seed)) for seed in (1, 2))
    many = compared(*([run_of(each, rank) for rank in range(8)] for each in (before, after)))
    assert many.interval == pytest.approx(compared(run_of(before), run_of(after)).interval)
    assert [side.step_count for side in many.sides] == [60, 60]


def test_repeats_show_how_runs_differ():
    def repeats(*waits):
        return [run_of([0] * 20, start=1e9 * at, blocked=STEP * wait) for at, wait in enumerate(waits)]

    assert compared(repeats(1), repeats(1.1)).verdict == "slower"
    assert compared(repeats(1, 0.8, 1.2), repeats(1.1, 0.9, 1.3)).verdict == "same"


def test_too_few_steps_are_said():
    found = compared(run_of([STEP]), run_of([1.15 * STEP, 1.15 * STEP]))
    assert (found.verdict, found.too_few_steps) == ("same", True)
    assert "A and B have too few steps" in found.notes[0]
    assert compared(run_of([STEP]), run_of([3 * STEP])).verdict == "slower"


lengths = st.lists(st.floats(1, 1e9), min_size=1, max_size=40)


@settings(max_examples=60)
@given(lengths, lengths)
def test_the_change_is_in_its_interval_and_a_run_is_the_same_as_itself(one, other):
    found = compared(run_of(one), run_of(other))
    assert -1 <= found.interval[0] <= found.change <= found.interval[1]
    alike = compared(run_of(one), run_of(one))
    assert (alike.verdict, alike.change, alike.differences) == ("same", 0, [])


def traced(folder, speeds, rows=64, extra=0, mm=12_000):
    play = Play()
    for speed, _ in zip(speeds, play.steps(len(speeds)), strict=True):
        play.op("aten::mm", round(mm * speed), **{"Input Dims": [[rows, 8]], "Input type": ["float"]})
        play.op("aten::relu", round(8000 * speed))
        if extra:
            play.op("aten::sort", round(extra * speed))
    folder.mkdir()
    play.report(folder)
    return play.merged.path


QUIET, NOISY = [1, 1.03, 1.09] * 10, [1.05] * 6 + [1.3] * 12 + [1.05] * 12


def test_ops_that_do_the_same_work_show_the_machines_drift(tmp_path):
    before = traced(tmp_path / "a", QUIET)
    again = profiler_daemon.compare(before, traced(tmp_path / "b", NOISY))
    assert (again.verdict, again.change, again.differences) == ("same", pytest.approx(0, abs=0.005), [])
    assert "a step took 20.8 ms, and now 23.0 ms (+10.6%)" in again.notes[0]
    found = profiler_daemon.compare(before, traced(tmp_path / "c", NOISY, extra=2500))
    assert (found.verdict, found.change) == ("slower", pytest.approx(0.125, abs=0.005))
    assert [(each.name, each.status) for each in found.differences if each.kind == "op"] == [("aten::sort", "new")]


def test_an_op_with_larger_inputs_or_far_slower_is_no_drift(tmp_path):
    before = traced(tmp_path / "a", QUIET)
    larger = profiler_daemon.compare(before, traced(tmp_path / "b", QUIET, rows=72, mm=13_500))
    assert (larger.verdict, larger.change) == ("slower", pytest.approx(0.075, abs=0.005))
    assert [(each.name, each.before, each.after) for each in larger.setup] == [
        ("inputs of aten::mm", "float[64, 8]", "float[72, 8]")
    ]
    slower = profiler_daemon.compare(before, traced(tmp_path / "c", QUIET, mm=16_000))
    assert (slower.verdict, slower.change) == ("slower", pytest.approx(0.2, abs=0.01))


@needs_shared
def test_the_real_gpu_pairs():
    def first(found, kind):
        return next((each.name, each.extra_us > 0) for each in found.differences if each.kind == kind)

    traces = SHARED / "traces"
    copies = profiler_daemon.compare(traces / "gpu/copies_blocking.json.gz", traces / "gpu/copies_non_blocking.json.gz")
    assert (copies.verdict, copies.change) == ("faster", pytest.approx(195 / 272 - 1, abs=0.01))
    assert first(copies, "part") == ("device_copy", False)
    assert first(copies, "kernel") == ("Memcpy DtoH (Device -> Pageable)", False)
    loader = profiler_daemon.compare(
        traces / "real/v100_resnet50_2021.json.gz", traces / "gpu/v100_resnet50_no_workers.json.gz"
    )
    assert (loader.verdict, first(loader, "phase"), first(loader, "part")) == (
        "slower",
        ("data", True),
        ("dataloader", True),
    )
