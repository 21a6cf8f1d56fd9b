"""Replays of one step on several ranks, each with one change."""

import functools
import json

import pytest

from profiler_daemon.reports import json_view, text
from profiler_daemon.reports.export_tables import export_tables
from profiler_daemon.reports.reading import make_report
from support import SHARED, needs_shared
from support.replay import first_step_of, made_up_step, replay
from support.scenes import assert_adds_up

ACROSS = ("slow_device", "rank_imbalance", "straggler")
read_step = functools.cache(first_step_of)


@pytest.fixture(params=[None, pytest.param("gpu/v100_host_runs_ahead.json.gz", marks=needs_shared)])
def step(request):
    return read_step(SHARED / "traces" / request.param) if request.param else made_up_step()


def report_of(*arguments, **changes):
    report = make_report([replay(*arguments, **changes)])
    assert_adds_up(report)
    return report


def found(report):
    return [(each.cause, each.rank) for each in report.findings if not each.within]


def slow_gpu(rank, number):
    return 1.3 if rank == 1 else 1


def stalls(rank, number):
    return 200_000 * (rank == 1 and number % 5 == 0)


@pytest.mark.parametrize("ranks", [2, 4])
def test_nothing_changed(tmp_path, step, ranks):
    assert found(report_of(tmp_path, step, ranks, steps=6)) == []


@pytest.mark.parametrize("ranks", [2, 4])
def test_one_ranks_kernels_are_slower(tmp_path, step, ranks):
    report = report_of(tmp_path, step, ranks, steps=4, scale=slow_gpu)
    assert found(report) == [("slow_device", 1)]
    compute = sum(each.length for each in step.launches if "nccl" not in each.name)
    assert report.findings[0].extra_us == pytest.approx(0.3 * compute, rel=0.2)


def test_a_gpu_that_is_slow_for_a_while(tmp_path):
    report = report_of(tmp_path, made_up_step(), steps=40, scale=lambda rank, n: slow_gpu(rank, n) if n > 25 else 1)
    assert (found(report), report.findings[0].steps) == ([("slow_device", 1)], list(range(26, 41)))


@pytest.mark.parametrize("marks", [True, False])
def test_a_stall_that_the_others_wait_for_in_their_next_step(tmp_path, step, marks):
    report = report_of(tmp_path, step, 3, stall=stalls, marks=marks)
    assert found(report) == [("straggler", 1)]
    straggler = report.findings[0]
    assert (straggler.steps, straggler.host_cause) == ([5, 10], "host_bound")
    assert straggler.extra_us == pytest.approx(200_000, rel=0.05)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("place", ["kernels", "host"])
def test_a_late_rank_that_changes_each_step(tmp_path, step, ranks, place):
    def is_late(rank, number):
        return rank == number % ranks

    changes = (
        {"scale": lambda *each: 1 + 0.3 * is_late(*each)}
        if place == "kernels"
        else {"stall": lambda *each: 120_000 * is_late(*each)}
    )
    report = report_of(tmp_path, step, ranks, steps=8, **changes)
    assert found(report) == [("rank_imbalance", None)]
    assert ("uneven batches" in report.findings[0].message) == (place == "kernels")


def test_pipeline_stages_are_not_stragglers_of_each_other(tmp_path):
    stages = {"rename": lambda rank, name: f"{name}_of_stage_{rank // 2}", "steps": 4}
    report = report_of(tmp_path, made_up_step(), scale=lambda rank, _: 1 + 0.6 * (rank // 2), **stages)
    assert not [cause for cause, _ in found(report) if cause in ACROSS]
    assert any("2 different sets of kernels" in note and "on rank 2 and 1 more" in note for note in report.all_notes())
    assert "Balance the work" in report.findings[0].advice
    report = report_of(tmp_path, made_up_step(), scale=lambda rank, _: (1, 1, 1.6, 2.2)[rank], **stages)
    assert [each for each in found(report) if each[0] in ACROSS] == [("slow_device", 3)]


@needs_shared
def test_what_all_ranks_share_is_said_once_beside_a_slow_gpu(tmp_path):
    report = report_of(tmp_path, read_step(SHARED / "traces/real/a100_nccl_2024.json.gz"), steps=3, scale=slow_gpu)
    assert found(report) == [("host_bound", None), ("slow_device", 1)]
    printed = json.loads("".join(json_view.pieces(report)))["findings"][0]
    assert (printed["rank"], printed["shared_by"]) == (None, [0, 1, 2, 3])
    assert "ranks 0, 1, 2, 3, every step" in text.render(report)


@pytest.mark.parametrize("changes", [{"scale": slow_gpu}, {"stall": stalls}])
def test_tables_give_what_their_traces_do(tmp_path, changes):
    (tmp_path / "traces").mkdir()
    of_traces = report_of(tmp_path / "traces", made_up_step(), 3, **changes)
    export_tables([tmp_path / "traces"], tmp_path / "tables")
    of_tables = make_report([tmp_path / "tables"])
    assert (found(of_tables), of_tables.findings[0].title) == (found(of_traces), of_traces.findings[0].title)
    assert [run.device for run in of_tables.runs] == [run.device for run in of_traces.runs]


def test_a_rank_that_is_a_little_late_in_every_step(tmp_path):
    report = report_of(tmp_path, made_up_step(), steps=5, stall=lambda rank, _: 15_000 * (rank == 1))
    assert found(report) == [("straggler", 1)]
    assert "The host then launched nothing for 15 ms" in report.findings[1].message


def test_a_wait_for_most_of_the_ranks_is_not_taken_for_a_transfer(tmp_path):
    (finding,) = report_of(tmp_path, made_up_step(), steps=4, scale=lambda rank, _: 1.3 if rank else 1).findings
    assert (finding.rank, "no slower GPUs" in finding.advice) == (0, True)


def test_a_rank_with_other_step_numbers_is_said_to_be_left_out(tmp_path):
    path = replay(tmp_path, made_up_step(), steps=3) / "rank2.json"
    path.write_text(path.read_text().replace("ProfilerStep#", "ProfilerStep#10"))
    assert any(note.startswith("rank 2: Its steps have other numbers") for note in make_report([tmp_path]).all_notes())
