"""The table of ops, with the ratios that its counters allow."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.op_times import OpTotals
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.events import ALL_THREADS, ENERGY_KEY
from profiler_daemon.reports.page.shrink import Json, numbers, text

_MOST_ROWS = 3000
_LONGEST_NAME = 600
_HEADINGS = {"calls": "Calls", "dur": "Total", "on_cpu_us": "On CPU", "kernel_us": "On GPU", ENERGY_KEY: "Energy"}
_TRIES = {"cache-misses": "cache-references", "branch-misses": "branch-instructions"}


class _Column(NamedTuple):
    title: str
    kind: str  # How the script writes it.
    is_estimate: bool
    values: Floats
    is_all_threads: bool


def op_table(ops: OpTotals, share: float) -> Json:
    keys = sorted(ops.columns, key=lambda key: (key != "calls", key != "dur", not key.endswith("_us")))
    counted = [_counted(ops, key) for key in keys]
    rows = _leaders(len(ops.names), [column.values for column in counted], max(20, int(_MOST_ROWS * share)))
    columns = []
    for key, column in zip(keys, counted, strict=True):
        columns += [column, *_ratio(ops, key)]
    columns.sort(key=lambda column: column.is_all_threads)
    return {
        "count": len(ops.names),
        "names": [text(ops.names[row], _LONGEST_NAME) for row in rows],
        "hasOnCpu": "on_cpu_us" in keys,
        "sortBy": keys.index("dur") if "dur" in keys else None,
        "columns": [
            {
                "title": text(column.title, 80),
                "isAllThreads": column.is_all_threads,
                "kind": column.kind,
                "isEstimate": column.is_estimate,
                "values": numbers(column.values[rows]),
            }
            for column in columns
        ],
    }


def _leaders(count: int, columns: list[Floats], most: int) -> list[int]:
    """The rows nearest the top of any column, so that sorting by one still finds its largest."""
    best = np.full(count, count)
    for values in columns:
        order = np.argsort(-values, kind="stable")[: np.count_nonzero(values > 0)]
        best[order] = np.minimum(best[order], np.arange(len(order)))
    return sorted(np.argsort(best, kind="stable")[:most].tolist())


def _is_estimate(ops: OpTotals, key: str) -> bool:
    return key == ENERGY_KEY or not ops.estimates.isdisjoint({key, key.removesuffix(ALL_THREADS)})


def _counted(ops: OpTotals, key: str) -> _Column:
    name, values, kind = key.removesuffix(ALL_THREADS), ops.columns[key], "count"
    title = _HEADINGS.get(name, name)
    if name in ("task-clock", "cpu-clock"):
        kind, values = "time", values / 1000
    elif name == "dur" or name.endswith("_us"):
        kind, title = "time", _HEADINGS.get(name) or name.removesuffix("_us").replace("_", " ").capitalize()
    elif name == ENERGY_KEY:
        kind = "energy"
    return _Column(title, kind, _is_estimate(ops, key), values, name != key)


def _ratio(ops: OpTotals, key: str) -> Iterator[_Column]:
    """The ratio that has `key` above the line, if what goes below was counted too."""
    name = key.removesuffix(ALL_THREADS)
    if name == "instructions":
        title, kind, below = "IPC", "ratio", "cycles"
    elif name.endswith("-misses"):
        stem = name.removesuffix("-misses")
        title, kind = f"{stem} miss rate", "rate"
        below = _TRIES.get(name, stem + ("es" if stem.endswith("prefetch") else "s"))
    else:
        return
    below += key.removeprefix(name)
    if below in ops.columns:
        divisor = ops.columns[below]
        values = ops.columns[key] / np.where(divisor > 0, divisor, np.nan)
        yield _Column(title, kind, _is_estimate(ops, key) or _is_estimate(ops, below), values, name != key)
