"""Made-up lives through the real store, and the report on them."""

import itertools
import math
import shutil
import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler_daemon import packing
from profiler_daemon.daemon.journal.store import Store
from profiler_daemon.errors import ProfilerError
from profiler_daemon.journal.chunks import VERSION
from profiler_daemon.journal.stretch import Stretch
from profiler_daemon.journal.thinning import thin
from profiler_daemon.reports import text
from support import ROOT
from support.lives import BEGIN, MS, made_up, report_of, stored

MB = 1 << 20
FORMATS = ROOT / "tests/project/formats"


def test_old_steps_are_thinned_and_each_slow_stretch_keeps_its_steps_its_size_and_its_line(tmp_path):
    def extra(number):
        return 80 * (18_000 <= number <= 19_400) + 300 * (30_000 <= number < 30_100) + 20_000 * (number == 5000)

    store = stored(tmp_path, made_up(41_200, extra))
    report = report_of(store)
    found = [(each.cause, each.steps[0], each.steps[-1], each.where[0][0].function) for each in report.findings]
    assert found == [
        ("blocking_call", *each, "poll_scheduler") for each in ((18_000, 19_400), (30_000, 30_099), (5000, 5000))
    ]
    assert [each.extra_us for each in report.findings] == pytest.approx([80e3, 300e3, 20e6], rel=0.05)
    steps = report.runs[0].steps
    assert (steps.weights.sum(), report.runs[0].lost_steps) == (41_200, 0)
    assert len(steps) < 7000 and (steps.weights[-2900:] == 1).all()
    assert "steps 18000-19400" in text.render(report)
    assert report_of(store, last=600_000 * MS).findings == []


def test_a_long_healthy_run_with_a_few_slow_steps_has_no_finding(tmp_path):
    assert report_of(stored(tmp_path, made_up(20_000, lambda number: 400 * (number % 3000 == 7)))).findings == []


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 0, 0, 30, 500, 9000]), min_size=1, max_size=300), st.integers(1, 40))
def test_thinning_keeps_every_total(extras, every):
    def totals(stretch):
        rows = stretch.rows
        counts = [
            sum(row.count for row in rows),
            sum(row.dur for row in rows),
            sum(sum(row.cells.values()) for row in rows),
        ]
        return [*counts, sum(row.sums[0] for row in rows), rows[0].start, max(row.end for row in rows)]

    chunks = [data for _, data, _ in made_up(len(extras), extras.__getitem__, every=every)]
    once = packing.pack(thin(Stretch(chunks)))
    assert totals(Stretch([packing.pack(thin(Stretch([once])))])) == pytest.approx(totals(Stretch(chunks)), rel=1e-12)


MEMORY = {
    "leak": (lambda number: 2.1e6 * number, 2.1e6),
    "late leak": (lambda number: 2.1e6 * max(number - 1400, 0), 2.1e6),
    "warm-up": (lambda number: 5e6 * min(number, 300), None),
    "cache that fills": (lambda number: 2e6 * min(number, 1650), None),
    "cache that levels off": (lambda number: 4e9 * (1 - math.exp(-number / 500)), None),
    "one jump": (lambda number: 2e9 * (number > 1500), None),
    "sawtooth": (lambda number: 4e6 * (number % 100), None),
}


@pytest.mark.parametrize("kind", MEMORY)
def test_only_memory_that_goes_on_rising_is_a_leak(tmp_path, kind):
    grown, rate = MEMORY[kind]
    findings = report_of(stored(tmp_path, made_up(2000, memory=lambda number: 1e9 + grown(number)))).findings
    assert [each.details["bytes_per_step"] for each in findings] == pytest.approx([rate] if rate else [], rel=0.05)


def test_the_oldest_goes_when_it_is_full_or_too_old(tmp_path):
    store = stored(tmp_path, made_up(2500), most=MB // 8)
    assert store.path.stat().st_size <= MB // 8 + 8192
    numbers = report_of(store).runs[0].steps.numbers
    assert numbers[0] > 0 and numbers.tolist() == list(range(numbers[0], 2500))
    store.write([], BEGIN + 10**15, MB)
    assert store.ranks() == []


def test_a_damaged_chunk_costs_only_itself(tmp_path):
    entries = list(made_up(100))
    entries[3] = (entries[3][0], entries[3][1][:-9], 10)
    (run,) = report_of(stored(tmp_path, entries)).runs
    assert (len(run.steps), run.lost_steps, "1 pieces of its journal are damaged" in " ".join(run.notes)) == (
        90,
        10,
        True,
    )


def test_a_damaged_file_is_set_aside_and_a_newer_one_is_left_alone(tmp_path):
    store = stored(tmp_path, itertools.islice(made_up(100), 1))
    sqlite3.connect(store.path, isolation_level=None).execute(f"PRAGMA user_version = {VERSION + 1}")
    with pytest.raises(ProfilerError, match="Upgrade"):
        store.write([], BEGIN * 2, MB)
    store.path.write_bytes(b"junk" * 2000)
    with pytest.raises(ProfilerError, match="damaged"):
        store.ranks()
    assert (store.ranks(), (tmp_path / "0.damaged").exists()) == ([], True)


def test_version_1_opens_whole(tmp_path):
    assert {each.name for each in FORMATS.glob("journal-*")} == {f"journal-v{n + 1}.sqlite" for n in range(VERSION)}
    report = report_of(Store(shutil.copy(FORMATS / "journal-v1.sqlite", tmp_path / "0.sqlite")))
    (run,) = report.runs
    assert (run.steps.weights.sum(), run.steps.weights.max() > 1, run.life.rank.ended.how) == (400, True, "signal")
    assert [(each.steps[0], each.steps[-1], each.where[0][0].line) for each in report.findings] == [(100, 149, 52)]
