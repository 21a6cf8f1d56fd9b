"""Tables that are read together, without their empty columns, give what each gives alone."""

import json

import duckdb
import numpy as np
import pytest

from profiler_daemon import ProfilerError, report
from profiler_daemon.formats import parquet
from profiler_daemon.formats.parquet_footer import read_footers
from profiler_daemon.readers import tables
from profiler_daemon.reports.table_columns import COLUMNS

STEPS = 6


def write(folder, rank, about=None, **columns):
    path = folder / f"rank{rank}.steps.parquet"
    usual = {
        "rank": parquet.Constant(rank, "BIGINT"),
        "host": parquet.Constant(f"node{rank // 2}", "VARCHAR"),
        "step": np.arange(STEPS),
        "dur_us": np.full(STEPS, 1000.0),
        "on_cpu_us": np.full(STEPS, 600.0),
        "disk_io_us": np.zeros(STEPS),
        "syncs": np.full(STEPS, np.nan),
        "kernels": np.zeros(STEPS),
        "job": parquet.Constant("7", "VARCHAR"),
    }
    parquet.write(path, usual | columns, json.dumps(about or {}))
    return path


def in_one_step(value, elsewhere):
    return np.where(np.arange(STEPS) == 3, value, elsewhere)


def test_a_footer_says_which_columns_are_empty(tmp_path):
    about = {"notes": ["x" * 300]}
    footers = read_footers([write(tmp_path, 0, about, below=in_one_step(-1.0, 0), copies=in_one_step(0, np.nan))])
    assert footers.all_null == {"syncs"}
    assert footers.all_null_or_zero == {"rank", "syncs", "disk_io_us", "kernels", "copies"}
    assert list(map(json.loads, footers.abouts)) == [about]


def test_a_value_in_a_later_group_of_rows_keeps_its_column(tmp_path):
    path = tmp_path / "long.steps.parquet"
    query = "SELECT range AS step, 1000.0 AS dur_us, (range = 9000)::DOUBLE AS disk_io_us FROM range(10000)"
    duckdb.sql(f"COPY ({query}) TO '{path}' (ROW_GROUP_SIZE 2048)")
    assert duckdb.sql(f"SELECT max(row_group_id) FROM parquet_metadata('{path}')").fetchall()[0][0] > 0
    (profile,) = tables.read_tables([path], COLUMNS)
    assert np.flatnonzero(profile.steps.parts["disk_io"]).tolist() == [9000]


def test_what_one_rank_alone_has_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_FILES_AT_ONCE", 3)
    odd = {1: {"disk_io_us": in_one_step(900.0, 0)}, 2: {"syncs": in_one_step(5, np.nan)}}
    odd[3] = {"job": parquet.Constant(None, "VARCHAR"), "about": {"world_size": 8}}
    profiles = tables.read_tables([write(tmp_path, rank, **odd.get(rank, {})) for rank in range(4)], COLUMNS)
    whose = [(each.identity.host, each.identity.job, each.identity.world_size) for each in profiles]
    assert whose == [("node0", "7", None), ("node0", "7", None), ("node1", "7", None), ("node1", None, 8)]
    assert [each.steps.part("disk_io")[3] for each in profiles] == [0, 400, 0, 0]  # No more than the step has left.
    assert ["disk_io" in each.steps.parts for each in profiles] == [False, True, False, False]
    assert [sorted(each.steps.measures) for each in profiles] == [["kernels"]] * 2 + [["kernels", "syncs"], ["kernels"]]
    assert all((sum(each.steps.parts.values()) == 1000).all() for each in profiles)


def test_files_with_other_columns_or_types_lose_nothing(tmp_path):
    first = write(tmp_path, 0, dur_us=np.full(STEPS, 1000))
    second = write(tmp_path, 1, dur_us=np.full(STEPS, 1000.25), python_gc_us=np.full(STEPS, 50.0))
    steps = tables.read_tables([first, second], COLUMNS)[1].steps
    assert (steps.durs[0], steps.parts["python_gc"][0]) == (1000.25, 50)


def test_a_damaged_table_among_others_is_named_and_left_out(tmp_path):
    paths = [write(tmp_path, rank) for rank in range(3)]
    paths[1].write_bytes(paths[1].read_bytes()[:-20])
    found = report(*paths)
    assert [run["rank"] for run in found.to_dict()["runs"]] == [0, 2]
    assert len(found.unread) == 1
    assert paths[1].name in found.unread[0]


def test_several_tables_refuse_a_name_for_steps_as_one_does(tmp_path):
    with pytest.raises(ProfilerError, match="has no ranges"):
        report(write(tmp_path, 0), write(tmp_path, 1), step="batch")


def test_steps_that_are_all_numbered_zero_still_count(tmp_path):
    found = report(write(tmp_path, 0, step=np.zeros(STEPS, np.int64))).to_dict()
    assert found["runs"][0]["step_us"]["p50"] == 1000


def test_a_run_from_before_1970_is_read(tmp_path):
    found = report(write(tmp_path, 0, start_ns=(np.arange(STEPS) - 100) * 1_000_000)).to_dict()
    assert len(found["steps"]) == STEPS
