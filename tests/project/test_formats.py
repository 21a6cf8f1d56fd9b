"""A recording, a merged trace and tables of each format version, as its release wrote it. These files never change."""

from pathlib import Path

import pytest

import profiler_daemon
from profiler_daemon.readers import tables
from profiler_daemon.records import VERSION
from profiler_daemon.reports.reading import make_report
from support.merged import Trace

FORMATS = Path(__file__).with_name("formats")


def test_every_version_has_a_sample():
    assert {path.name for path in FORMATS.glob("*.msgpack")} == {f"v{n}.msgpack" for n in range(1, VERSION + 1)}


def test_version_1_opens_whole(tmp_path):
    profiler_daemon.merge(FORMATS / "v1.trace.json", FORMATS / "v1.msgpack", tmp_path / "merged.json")
    trace = Trace(tmp_path / "merged.json")
    assert trace.values("planted", "page-faults") == [337]
    assert trace.values("planted", "runnable_us") == [278.11]
    assert trace.values("sleep", "blocked_us") == [150134.834]
    assert trace.slices("Python GC")
    assert {"Memory available (MiB)", "cgroup memory (MiB)", "Process: Memory resident (MiB)"} <= trace.tracks()
    assert trace.summary["clock"]["method"] == "marks"
    assert "no hardware counters" in trace.summary["unavailable"]["cycles"]


def test_version_1_tables_open_whole():
    report = make_report([FORMATS / "tables-v1"])
    assert (len(report.runs[0].steps), report.findings[0].title[:16]) == (30, "cgroup CPU quota")
    assert {path.name for path in FORMATS.glob("tables-*")} == {f"tables-v{n + 1}" for n in range(tables.VERSION)}


@pytest.mark.parametrize("name", ["merged-v1.json", "merged-v1-profile-v1.json"])
def test_a_merged_trace_opens_whole_with_or_without_its_profile(name):
    (run,) = make_report([FORMATS / name], "sleep").runs
    assert run.steps.part("blocked").tolist() == pytest.approx([150134.834], abs=1)
    assert "host_memory_available_bytes" in {each.name for each in run.series}
