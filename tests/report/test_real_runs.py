"""Runs that the scorecard recorded. truth.json has the microseconds that each job found its faults to cost in all."""

import json
from pathlib import Path

import pytest

from profiler_daemon.reports.reading import make_report
from support.scenes import assert_adds_up

RUNS = Path(__file__).with_name("runs")
TRUTH = json.loads((RUNS / "truth.json").read_text())


@pytest.mark.parametrize("name", TRUTH)
def test_the_planted_faults_are_found_first_and_in_their_size(name):
    report, truth = make_report([RUNS / name]), TRUTH[name]
    first = report.findings[: len(truth) or None]
    assert {finding.cause: finding.total_us for finding in first} == pytest.approx(truth, rel=0.2)
    assert_adds_up(report)
