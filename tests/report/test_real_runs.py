"""Runs that the scorecard recorded. truth.json has the microseconds that each job found its faults to cost in all."""

import json
from pathlib import Path

import pytest

from profiler_daemon.reports.reading import make_report
from support.scenes import assert_adds_up

RUNS = Path(__file__).with_name("runs")
TRUTH = json.loads((RUNS / "truth.json").read_text())


@pytest.mark.parametrize("name", TRUTH)
def test_the_planted_faults_are_found_in_their_size_and_nothing_else_is(name):
    report, truth = make_report([RUNS / name]), TRUTH[name]
    assert sorted(finding.cause for finding in report.findings) == sorted(truth)
    assert {finding.cause: finding.total_us for finding in report.findings} == pytest.approx(truth, rel=0.2)
    assert_adds_up(report)
