"""A finding's lines add up to its total, and no moment is in two findings."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler_daemon.analysis import split
from profiler_daemon.reports import json_view, text
from profiler_daemon.reports.reading import make_report
from support.scenes import RANGE, Play

RUNS = sorted(Path(__file__).with_name("runs").glob("*.gz"))
SCALES = {"s": 1e6, "ms": 1e3, "us": 1}


def microseconds(size):
    number, unit = size.split()
    return float(number.replace(",", "")) * SCALES[unit]


def assert_lines_add_up(report):
    findings = json.loads("".join(json_view.pieces(report)))["findings"]
    occasional = [each for each in findings if not each["every_step"]]
    for each in occasional:
        lines = each["extra_us"] + sum(each["other_us"].values()) + each["unexplained_us"]
        assert lines == pytest.approx(each["step_us"] - each["usual_us"], abs=0.02)
        for other in occasional:
            if (other["file"], other["steps"]) == (each["file"], each["steps"]):
                assert other["unexplained_us"] == pytest.approx(each["unexplained_us"], abs=0.02)
    for block in text.render(report).split("\n\n"):
        if total := re.search(r"usually \(([-+].*?)\)$", block, re.MULTILINE):
            sizes = list(map(microseconds, re.findall(r"^ *([-+][\d.,]+ \w+)  ", block, re.MULTILINE)))
            rounding = 0.05 * sum(map(abs, sizes)) + 0.05 * abs(microseconds(total[1]))
            assert sum(sizes) == pytest.approx(microseconds(total[1]), abs=rounding), block
    for run in report.runs:
        claimed = sum(each.total_us for each in report.findings if each.run is run and not each.within)
        assert claimed <= run.steps.durs.sum()


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.name)
def test_in_real_runs(path):
    assert_lines_add_up(make_report([path]))


_amounts = st.sampled_from([0, 0, 0, 2500, 30_000, 160_000])


@settings(max_examples=40)
@given(st.lists(st.tuples(_amounts, _amounts, _amounts, _amounts), min_size=3, max_size=8))
def test_in_any_mixture_of_faults_and_whatever_the_window(tmp_path_factory, slow):
    play = Play()
    for number in play.steps(24):
        on_cpu, runnable, asleep, collecting = slow[number - 9] if 0 <= number - 9 < len(slow) else (0, 0, 0, 0)
        play.op("aten::mm", 20_000 + on_cpu, runnable, asleep)
        start = play.op("tidying", 1 + collecting, cat=RANGE)
        play.pauses.append((start, play.now))
    report = play.report(tmp_path_factory.mktemp("run"))
    assert_lines_add_up(report)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(split, "_WINDOW", 7)
        patch.setattr(split, "_STRIDE", 1)
        in_windows = make_report([play.merged.path])
    for name, part in report.runs[0].steps.parts.items():
        np.testing.assert_allclose(in_windows.runs[0].steps.part(name), part, atol=1e-3)
    assert [each.ops for each in in_windows.findings] == [each.ops for each in report.findings]


def test_a_cause_that_is_too_small_for_a_finding_is_listed(tmp_path):
    play = Play()
    for number in play.steps(30):
        start = play.op("tidying", 1 + 31_000 * (number == 9), runnable=35_000 * (number == 9), cat=RANGE)
        play.pauses.append((start, play.now))
        play.op("aten::mm", 29_000)
    said = " ".join(text.render(play.report(tmp_path)).split())
    assert "(+66 ms) +31 ms Python's garbage collector." in said
    assert said.endswith("+35 ms Waiting for a CPU")


def test_faults_outside_ops_are_not_said_to_be_in_ops(tmp_path):
    play = Play()
    for number in play.steps(30):
        is_slow = number in range(17, 25)
        for name in ("aten::mm", "aten::add", "aten::relu"):
            play.op(name, 10_000, faults=310 * is_slow)
        play.op("", 10 + 40_000 * is_slow, faults=24_070 * is_slow, cat="python_function")
    (finding,) = play.report(tmp_path).findings
    assert (finding.cause, finding.ops) == ("page_faults", [])
    assert finding.evidence == [
        "Faults a step: 25,000, against 0 usually.",
        "24,070 fell outside any op, as in Python or NumPy.",
    ]


def test_unexplained_time_that_went_two_ways_names_both(tmp_path):
    play = Play()
    for number in play.steps(30):
        play.op("aten::mm", 10_000)
        if number in (9, 10, 11):
            play.now += 40_000
            play.op("pause", 10, blocked=80_000, cat="user_annotation")
    (finding,) = play.report(tmp_path).findings
    assert finding.evidence[0] == "It took 80 ms more asleep and 40 ms more on CPU."
