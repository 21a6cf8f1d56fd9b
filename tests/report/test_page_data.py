"""What the page's script is given."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler_daemon.analysis.profile import ON_CPU_SERIES, Identity, Owner, Role, Series
from profiler_daemon.analysis.run import Run
from profiler_daemon.causes import CAUSES, PARTS
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.page.content import content
from profiler_daemon.reports.page.ops import op_table
from profiler_daemon.reports.page.series_ends import series_ends
from profiler_daemon.reports.page.shrink import thinned
from support.browser import NAN, finding, ops_of, steps_of


@pytest.mark.parametrize(
    ("columns", "ratios"),
    [
        ({"dur": 1, "page-faults": 2}, {}),
        ({"instructions": 1, "cache-misses": 2, "cycles (all threads)": 2}, {}),
        ({"instructions": 6, "cycles": 4}, {"IPC": 1.5}),
        ({"instructions": 6, "cycles": 0}, {"IPC": None}),
        ({"instructions (all threads)": 6, "cycles (all threads)": 2, "cycles": 1}, {"IPC": 3}),
        ({"cache-misses": 1, "cache-references": 4}, {"cache miss rate": 0.25}),
        ({"branch-misses": 1, "branch-instructions": 5}, {"branch miss rate": 0.2}),
        ({"LLC-load-misses": 1, "LLC-loads": 2}, {"LLC-load miss rate": 0.5}),
        ({"LLC-prefetch-misses": 1, "LLC-prefetches": 2}, {"LLC-prefetch miss rate": 0.5}),
    ],
)
def test_a_ratio_needs_both_of_its_counts(columns, ratios):
    table = op_table(ops_of(["op"], {key: [value] for key, value in columns.items()}), 1)
    assert {
        each["title"]: each["values"][0] for each in table["columns"] if each["kind"] in ("ratio", "rate")
    } == ratios


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 50), st.floats(-9, 9) | st.just(NAN)), min_size=12), st.integers(5, 20))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(points, most):
    waits, values = np.array([*points, (1, 0.0)]).T
    kept = thinned(np.cumsum(waits), values, most)
    assert len(kept) <= most
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    assert (np.nanmin(values[kept]), np.nanmax(values[kept])) == (np.nanmin(values), np.nanmax(values))
    assert np.isnan(values[kept]).any() == np.isnan(values).any()


def read_every_tenth(owner, until, name="", unit="bytes"):
    times = np.arange(0, until * 1e6 + 1, 1e5)
    return Series(owner, name, "", unit, False, times, np.ones(len(times)))


def test_a_line_ends_with_its_process_or_its_readings():
    worker, child, gpu = Owner(Role.DATALOADER_WORKER), Owner(Role.CHILD), Owner(Role.DEVICE)
    every_and_ends = [
        (read_every_tenth(worker, 2, ON_CPU_SERIES), 2.1),
        (read_every_tenth(worker, 1), 2.1),
        (read_every_tenth(child, 3), 3.1),
        (read_every_tenth(gpu, 59), 60),
        (read_every_tenth(gpu, 10), 10.1),
        (read_every_tenth(gpu, 10, unit="flag"), 60),
    ]
    every, ends = zip(*every_and_ends, strict=True)
    assert series_ends(list(every), 60e6) == pytest.approx(np.multiply(ends, 1e6))


def test_only_its_own_steps_are_a_findings_when_numbers_repeat():
    steps = steps_of(on_cpu=[5] * 6)
    steps.numbers = np.array([1, 2, 3] * 2)
    run = Run("a", steps)
    report = Report([run], [finding(run, [2], rows=np.arange(6) == 4)])
    assert content(report, 1)["runs"][0]["steps"]["marks"] == {"0": [(4, 4)]}


def test_a_shared_finding_has_its_part_in_the_bars_of_each_of_its_ranks():
    waits = [1000] * 5 + [9000] + [1000] * 4
    runs = [Run("a", steps_of(device=[9000] * 10, collective=waits), identity=Identity(rank=n)) for n in range(3)]
    report = Report(runs, [finding(runs[0], [5], "communication", shared_by=[0, 2], is_of_job=True)])
    parts = [run["steps"]["parts"] for run in content(report, 1)["runs"]]
    assert [sum(each.get("communication", [])) for each in parts] == [8000, 0, 8000]
    assert [each["collective"][5] for each in parts] == [1000, 9000, 1000]
    assert runs[0].steps.parts["collective"][5] == 9000


def test_no_two_parts_or_causes_share_a_colour():
    colours = {name: each.colour for parts in (PARTS, CAUSES) for name, each in parts.items()}
    assert len(set(colours.values())) == len(colours)
