"""A report over the step tables of 4,096 simulated ranks, against the same over a tenth of them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np

from benchmarks.harness import Row
from profiler_daemon.reports.table_columns import COLUMNS

RANKS, STEPS, LATE = 4096, 1000, 77
USUAL = {"on_cpu": 30e3, "device": 200e3, "page_faults": 900, "python_gc": 300, "cpu_contention": 400, "blocked": 800}
USUAL |= {"dataloader_cpu": 500, "dataloader_wait": 200, "disk_io": 50}
MEASURED = ("page_faults", "instructions", "disk_bytes", "workers_cpu_us", "device_mhz", "energy_joules")


def simulate(folder):
    """One file for each rank, as `export` writes them. One rank has a neighbour for a fifth of the run."""
    random, steps = np.random.default_rng(0), np.arange(STEPS)
    delay = 150e3 * ((steps >= 400) & (steps < 600))
    durs = 1.3 * sum(USUAL.values()) + delay
    common = {"step": steps, "start_ns": (1.8e18 + 1000 * (np.cumsum(durs) - durs)).astype(np.int64), "dur_us": durs}
    with duckdb.connect() as database:
        for rank in range(RANKS):
            parts = {name: USUAL.get(name, 0) * random.uniform(0.9, 1.1, STEPS) for name in COLUMNS.parts}
            parts["cpu_contention"] += delay * (rank == LATE)
            parts["collective"] = durs - sum(parts.values())
            evidence = {
                name: random.uniform(1, 1e4, STEPS) * (1 if name in MEASURED else np.nan) for name in COLUMNS.measures
            }
            database.register("steps", common | {f"{name}_us": part for name, part in parts.items()} | evidence)
            query = f"SELECT {rank} AS rank, 'node{rank // 8}' AS host, 4100 AS pid, *, '8812' AS job FROM steps"
            database.sql(query).write_parquet(f"{folder}/rank{rank}.steps.parquet", compression="zstd")


def report(folder, ranks):
    """CPU seconds, and peak megabytes."""
    files = [f"rank{rank}.steps.parquet" for rank in range(ranks)]
    command = [sys.executable, "-m", "profiler_daemon", "report", *files, "--html", "report.html"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        said = " ".join(process.stdout.read().split())
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert f"The others wait for rank {LATE} on node{LATE // 8}." in said, said
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def run():
    with tempfile.TemporaryDirectory() as folder:
        simulate(Path(folder))
        small, _ = report(folder, RANKS // 10)
        times, peaks = zip(*(report(folder, RANKS) for _ in range(3)), strict=True)
    yield Row(f"Report on {RANKS:,} ranks of {STEPS:,} steps: CPU time", times, 10, " s")
    yield Row("  Peak memory", peaks, 1000, " MB")
    yield Row("  Over the time for a tenth of the ranks", [each / small for each in times], 11)
