"""Stragglers, and the tables that ranks are reduced to."""

import json
import re
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest

from profiler_daemon.causes import PARTS
from profiler_daemon.cli import main
from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats import parquet
from profiler_daemon.reports import text
from profiler_daemon.reports.export_tables import export_tables
from profiler_daemon.reports.reading import make_report
from profiler_daemon.reports.table_columns import COLUMNS
from support import ROOT
from support.recordings import PID
from support.scenes import RANGE, Play, assert_adds_up
from support.traces import Merge, op, text_of

RUNS = Path(__file__).with_name("runs")
HOSTILE = "aten::mm'\"; DROP TABLE source; --"


def job(folder, ranks, delays, waits=True):
    """`delays` gives a rank's extra time in a step: on CPU, and runnable. All wait for the latest."""
    for rank in range(ranks):
        play = Play()
        for number in play.steps(30):
            on_cpu, runnable = delays(rank, number)
            play.op(HOSTILE, 20_000 + on_cpu, runnable)
            wait = 2000 + waits * (max(sum(delays(each, number)) for each in range(ranks)) - on_cpu - runnable)
            start = play.op("backward", 10, blocked=wait, cat=RANGE)
            play.events.append(op("gloo:all_reduce", start, play.now - start, tid=PID + 2, cat=RANGE))
        trace = text_of(play.events, distributedInfo={"rank": rank, "world_size": ranks})
        Merge(folder, trace, play.recording().host_memory(100, 200), f"rank{rank}.json")
    return folder


def neighbour(rank, number):
    return 0, 30_000 * (rank == 1 and 10 <= number < 20)


def found(report):
    return [
        (each.cause, each.run.identity.rank, each.steps[0], each.steps[-1], round(each.extra_us / 1000))
        for each in report.findings
    ]


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_the_rank_that_the_others_wait_for_is_named_with_its_cause(tmp_path, ranks):
    report = make_report([job(tmp_path, ranks, neighbour)])
    assert found(report) == [("straggler", 1, 10, 19, 30), ("cpu_contention", 1, 10, 19, 30)]
    assert (report.findings[0].host_cause, report.findings[1].ops) == ("cpu_contention", [HOSTILE])
    assert "The others wait for rank 1 on node7." in " ".join(text.render(report).split())
    assert [round(run.steps.part("straggler").sum() / 1000) for run in report.runs[:2]] == [300, 0]
    assert_adds_up(report)


def test_a_rank_that_is_always_late_with_no_measured_cause(tmp_path):
    (finding,) = make_report([job(tmp_path, 3, lambda rank, _: (25_000 * (rank == 2), 0))]).findings
    assert (finding.cause, finding.run.identity.rank, finding.host_cause, finding.usual_us) == (
        "straggler",
        2,
        "unexplained",
        None,
    )


def test_no_straggler_if_all_are_slow_or_nobody_waits_or_machines_differ_a_little(tmp_path):
    report = make_report([job(tmp_path, 3, lambda _, number: neighbour(1, number))])
    assert {each.cause for each in report.findings} == {"cpu_contention"}
    assert "on node7 and 2 more, steps 10-19" in text.render(report)
    assert found(make_report([job(tmp_path, 3, neighbour, waits=False)])) == [("cpu_contention", 1, 10, 19, 30)]
    assert found(make_report([job(tmp_path, 3, lambda rank, _: (7000 * (rank == 2), 0))])) == []


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = job(tmp_path_factory.mktemp("it's [a] job*"), 3, neighbour)
    assert main(["export", str(folder), "--format", "parquet", "-o", str(folder / "tables")]) == 0
    return folder / "tables"


def test_tables_give_the_same_answer_as_their_traces(tables):
    answer = found(make_report([tables.parent]))
    assert found(make_report([tables])) == found(make_report(sorted(tables.iterdir()))) == answer


@pytest.mark.parametrize(
    "name", ["cpu_throttling-lstm-1t-schedule-20ms.trace.json.gz", "python_gc-mlp-1t-attached.msgpack.gz"]
)
def test_a_real_runs_table_keeps_its_findings(tmp_path, name):
    export_tables([RUNS / name], tmp_path)
    whole, reduced = (make_report([each]) for each in (RUNS / name, tmp_path))
    assert [(each.title, each.steps) for each in reduced.findings] == [(e.title, e.steps) for e in whole.findings] != []
    assert reduced.all_notes() == whole.all_notes()


def test_the_documented_queries_and_columns(tables, tmp_path, monkeypatch):
    page = (ROOT / "docs/tables.md").read_text()
    shutil.copytree(tables, tmp_path / "tables")
    export_tables([RUNS / "healthy-cnn-1t-attached.msgpack.gz"], tmp_path / "real")
    shutil.copy(next(tmp_path.glob("real/*.series.parquet")), tmp_path / "tables")
    shutil.copy(next(tmp_path.glob("real/*.steps.parquet")), tmp_path / "tables/real.steps.parquet")
    monkeypatch.chdir(tmp_path)
    ranks, ops, memory = (duckdb.sql(query).fetchall() for query in re.findall(r"```sql\n(.*?)```", page, re.DOTALL))
    assert [row[0] for row in ranks if row[0] is not None] in ([1, 0, 2], [1, 2, 0])
    assert ops[0] == (1, HOSTILE, pytest.approx(300))
    assert len(memory) == 10
    assert all(row[3] > 100 for row in memory)
    for kind in ("steps", "series"):
        assert [name for name in duckdb.sql(f"FROM 'tables/*.{kind}.parquet'").columns if f"`{name}`" not in page] == []
    assert not {f"{name}_us" for name in PARTS} & set(COLUMNS.measures)


def test_one_table_of_ones_own_with_many_ranks(tmp_path, capsys):
    duckdb.sql(
        "SELECT r AS rank, s AS step, 100000 AS dur_us, (r = 5)::INT * 60000 AS disk_io_us, "
        "(r != 5)::INT * 60000 AS collective_us FROM range(8) a(r), range(20) b(s) ORDER BY s DESC"
    ).write_parquet(str(tmp_path / "mine.parquet"))
    assert main(["report", str(tmp_path / "mine.parquet"), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    first = document["findings"][0]
    assert (first["cause"], first["rank"], first["host_cause"], len(document["steps"])) == (
        "straggler",
        5,
        "disk_io",
        160,
    )


def test_bad_tables(tables, tmp_path):
    shutil.copytree(tables, tmp_path, dirs_exist_ok=True)
    (tmp_path / "cut.steps.parquet").write_bytes(next(tables.glob("*.steps.parquet")).read_bytes()[:900])
    parquet.write(tmp_path / "later.steps.parquet", {"step": np.zeros(1), "dur_us": np.ones(1)}, '{"version": 2}')
    report = make_report([tmp_path])
    assert len(report.runs) == 3
    assert ["cut.steps" in report.unread[0], "version 2 table" in report.unread[1]] == [True, True]
    for kind, complaint in (("ops", "is a table of ops"), ("series", "is no table of steps")):
        with pytest.raises(ProfilerError, match=complaint):
            make_report([next(tables.glob(f"*.{kind}.parquet"))])


def test_ranks_that_are_missing_are_said(tables):
    assert not any("ranks have steps here" in note for note in make_report([tables]).all_notes())
    (note,) = make_report(sorted(tables.glob("rank[02]*.steps.parquet"))).notes
    assert note == "Only 2 of the job's 3 ranks have steps here. A straggler could be another, such as rank 1."
