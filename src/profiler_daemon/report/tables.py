"""Reducing runs to tables of steps, ops and series. docs/tables.md describes each column."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from profiler_daemon.errors import ProfilerError, warn
from profiler_daemon.files import StrPath, check_writable
from profiler_daemon.jobs import worker_name
from profiler_daemon.report import parquet
from profiler_daemon.report.model import PARTS, Ints, OpTotals, Run
from profiler_daemon.report.parquet import Column, Constant, Texts
from profiler_daemon.report.reading import files_in, read_runs
from profiler_daemon.report.tabled import EVIDENCE, STEPS_ENDING, VERSION
from profiler_daemon.traces.model import Floats


def export_tables(paths: Sequence[StrPath], folder: StrPath, range_name: str | None = None) -> list[Path]:
    """Each run gets files of its own, so many hosts can write to one folder."""
    check_writable(Path(folder, "table"))
    written = []
    for path in files_in(paths):
        if os.fspath(path).endswith(".parquet"):
            raise ProfilerError(f"{path} is a table already. Give a trace or a recording.")
        runs = read_runs(path, range_name, by_step=True)
        for note in {note for run in runs for note in run.notes if note.startswith(f"{path} is cut short")}:
            warn(note)
        for run in runs:
            if not len(run.steps):
                raise ProfilerError(f"{path} has no steps to make tables of. {' '.join(run.notes)}")
            about = json.dumps(
                {"version": VERSION, "steps_from": run.step_source, "world_size": run.world_size, "notes": run.notes}
            )
            whose: dict[str, Column] = {
                "rank": Constant(run.rank, "BIGINT"),
                "host": Constant(run.host, "VARCHAR"),
                "pid": Constant(run.pid, "BIGINT"),
            }
            for ending, table in ((STEPS_ENDING, _steps), (".ops.parquet", _ops), (".series.parquet", _series)):
                written.append(Path(folder, _stem(run) + ending))
                parquet.write(written[-1], whose | table(run), about)
    return written


def _stem(run: Run) -> str:
    worker = worker_name(run.rank, run.host.partition(".")[0] or "host")
    return f"{worker}_{run.pid or 0}.{_unix(run, run.steps.starts[:1])[0]}"


def _unix(run: Run, times: Floats) -> Ints:
    found: Ints = run.origin + np.rint(times * 1000).clip(-(2**62), 2**62).astype(np.int64)
    return found


def _steps(run: Run) -> dict[str, Column]:
    steps = run.steps
    return {
        "step": steps.numbers,
        "start_ns": _unix(run, steps.starts),
        "dur_us": steps.durs,
        **{f"{name}_us": steps.part(name) for name in PARTS if name != "straggler"},
        **{name: steps.measure(name) for name in EVIDENCE},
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
        **{key: np.full(len(rows), np.nan) for key in ("on_cpu_us", "runnable_us", "blocked_us")},
        **counts,
    }


def _series(run: Run) -> dict[str, Column]:
    counters = run.counters
    indices = np.repeat(np.arange(len(counters)), [len(each.times) for each in counters]).astype(np.int64)
    titles, _, units = zip(*(each.title.rpartition(" (") for each in counters), strict=True) if counters else ((),) * 3
    return {
        "owner": Texts([each.group for each in counters], indices),
        "series": Texts([each.series for each in counters], indices),
        "title": Texts(titles, indices),
        "unit": Texts([unit.removesuffix(")") for unit in units], indices),
        "time_ns": _unix(run, np.concatenate([np.zeros(0), *(each.times for each in counters)])),
        "value": np.concatenate([np.zeros(0), *(each.values for each in counters)]),
    }
