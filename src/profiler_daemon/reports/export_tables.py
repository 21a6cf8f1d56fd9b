"""Reducing runs to tables of steps, ops and series. docs/tables.md describes each column."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from profiler_daemon.analysis.display_units import display_unit, public_name
from profiler_daemon.analysis.op_times import OpTotals
from profiler_daemon.analysis.run import Run
from profiler_daemon.errors import ProfilerError, warn
from profiler_daemon.files import StrPath, check_writable
from profiler_daemon.formats import parquet
from profiler_daemon.formats.arrays import Floats, Ints
from profiler_daemon.formats.parquet import Column, Constant, Texts
from profiler_daemon.jobs import worker_name
from profiler_daemon.readers.files import files_in
from profiler_daemon.readers.tables import OPS_ENDING, SERIES_ENDING, STEPS_ENDING, About
from profiler_daemon.reports.reading import read_runs
from profiler_daemon.reports.table_columns import COLUMNS


def export_tables(paths: Sequence[StrPath], folder: StrPath, range_name: str | None = None) -> list[Path]:
    """Each run gets files of its own, so many hosts can write to one folder."""
    check_writable(Path(folder, "table"))
    written = []
    for path in files_in(paths):
        if os.fspath(path).endswith(".parquet"):
            raise ProfilerError(f"{path} is a table already. Give a trace or a recording.")
        runs = read_runs([path], range_name, by_step=True)
        if any(run.is_cut_short for run in runs):
            warn(f"{path} is cut short. Its whole {'events' if runs[0].lost_steps is None else 'records'} were used.")
        for run in runs:
            if not len(run.steps):
                raise ProfilerError(f"{path} has no steps to make tables of. {' '.join(run.notes)}")
            who = run.identity
            whose: dict[str, Column] = {
                "rank": Constant(who.rank, "BIGINT"),
                "host": Constant(who.host, "VARCHAR"),
                "pid": Constant(who.pid, "BIGINT"),
            }
            job: dict[str, Column] = {"job": Constant(who.job, "VARCHAR")}
            for ending, table in ((STEPS_ENDING, _steps), (OPS_ENDING, _ops), (SERIES_ENDING, _series)):
                written.append(Path(folder, _stem(run) + ending))
                parquet.write(written[-1], whose | table(run) | job, _about(run))
    return written


def _about(run: Run) -> str:
    who = run.identity
    about = About(
        steps_from=run.step_source, notes=run.notes, device=run.device, settings=run.settings, shapes=run.shapes
    )
    about.world_size, about.master_port, about.launcher, about.pod = (
        who.world_size,
        who.master_port,
        who.launcher,
        who.pod,
    )
    return json.dumps(msgspec.to_builtins(about))


def _stem(run: Run) -> str:
    worker = worker_name(run.identity.rank, run.identity.host.partition(".")[0] or "host")
    return f"{worker}_{run.identity.pid or 0}.{_unix(run, run.steps.starts[:1])[0]}"


def _unix(run: Run, times: Floats) -> Ints:
    found: Ints = run.origin + np.rint(times * 1000).clip(-(2**62), 2**62).astype(np.int64)
    return found


def _steps(run: Run) -> dict[str, Column]:
    steps = run.steps
    return {
        "step": steps.numbers,
        "start_ns": _unix(run, steps.starts),
        "dur_us": steps.durs,
        **{f"{name}_us": steps.part(name) for name in COLUMNS.parts},
        **{column: steps.measure(name) for column, name in COLUMNS.measures.items()},
    }


def _ops(run: Run) -> dict[str, Column]:
    ops = run.ops_by_step or OpTotals(columns={"calls": np.zeros(0), "dur": np.zeros(0)})
    rows, names = np.divmod(ops.cells, max(len(ops.names), 1))
    counts = {key: column for key, column in ops.columns.items() if key not in ("calls", "dur")}
    return {
        "step": run.steps.numbers[rows],
        "name": Texts(ops.names, names),
        "calls": ops.columns["calls"].astype(np.int64),
        "dur_us": ops.columns["dur"],
        **{key: np.full(len(rows), np.nan) for key in ("on_cpu_us", "runnable_us", "blocked_us", "kernel_us")},
        **counts,
    }


def _series(run: Run) -> dict[str, Column]:
    """A row for each change."""
    series, units = run.series, list(map(display_unit, run.series))
    changes = [np.flatnonzero(np.diff(each.values, prepend=np.nan)) for each in series]
    indices = np.repeat(np.arange(len(series)), list(map(len, changes))).astype(np.int64)
    times = (each.times[kept] for each, kept in zip(series, changes, strict=True))
    values = (each.values[kept] * scale for each, kept, (_, scale) in zip(series, changes, units, strict=True))
    return {
        "owner": Texts([each.owner.title for each in series], indices),
        "series": Texts(list(map(public_name, series)), indices),
        "title": Texts([each.title for each in series], indices),
        "unit": Texts([unit for unit, _ in units], indices),
        "time_ns": _unix(run, np.concatenate([np.zeros(0), *times])),
        "value": np.concatenate([np.zeros(0), *values]),
    }
