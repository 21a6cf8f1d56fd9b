import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import profiler_daemon
from profiler_daemon.analysis.percentiles import step_percentiles
from profiler_daemon.analysis.steps import Steps
from support.scenes import Play


@given(st.lists(st.tuples(st.floats(1, 1e9), st.integers(1, 30)), min_size=1, max_size=30))
def test_percentiles_are_by_the_nearest_rank_whether_steps_are_thinned_or_not(rows):
    durs, counts = map(np.array, zip(*rows, strict=True))
    whole = np.repeat(durs, counts)
    expected = [sorted(whole)[math.ceil(len(whole) * percent / 100) - 1] for percent in (50, 95, 99, 100)]
    thinned = Steps(np.arange(1, len(durs) + 1), durs, durs, counts=counts.astype(float))
    plain = Steps(np.arange(1, len(whole) + 1), whole, whole)
    assert list(step_percentiles([thinned])) == list(step_percentiles([plain])) == expected


def report_of(folder, slow):
    play = Play()
    for number in play.steps(100):
        play.op("aten::mm", 9997)
        play.op("aten::load", 0, blocked=4000 * (number in slow))
    play.report(folder)
    return profiler_daemon.report(play.merged.path)


def test_a_tail_too_mild_for_a_finding_is_still_explained(tmp_path):
    report = report_of(tmp_path, {11, 40, 77})
    text = " ".join(str(report).split())
    assert "Step time: p50 10 ms, p95 10 ms, p99 14 ms, max 14 ms" in text
    assert "The slowest 3 steps: +4.0 ms against the median. Blocked otherwise +4.0 ms. In aten::load +4.0 ms" in text
    (run,) = report.to_dict()["runs"]
    assert run["step_us"] == {"p50": 10_000, "p95": 10_000, "p99": 14_000, "max": 14_000}
    assert {(each["kind"], each["name"]) for each in run["tail"]["differences"]} == {
        ("part", "blocked"),
        ("op", "aten::load"),
    }
    assert (report.findings, run["tail"]["steps"], run["tail"]["extra_us"]) == ([], 3, 4000)


def test_even_steps_have_no_tail_to_explain(tmp_path):
    report = report_of(tmp_path, set())
    assert "The slowest" not in str(report)
    assert report.to_dict()["runs"][0]["tail"]["differences"] == []
