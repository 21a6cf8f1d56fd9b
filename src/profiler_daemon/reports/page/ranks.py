"""The heat map of runs against steps."""

import numpy as np

from profiler_daemon.analysis.run import Run
from profiler_daemon.causes import CAUSES
from profiler_daemon.formats.arrays import Floats, Ints
from profiler_daemon.reports.page.shrink import Json, bin_size, numbers, text

_MOST_ROWS = 96
_MOST_COLUMNS = 200
_WAITING = ("collective", *(name for name, cause in CAUSES.items() if cause.is_waiting_for_ranks))


def heat_map(runs: list[Run], scale: float) -> Json | None:
    """Each cell holds its slowest step's time outside collectives, in which the other ranks wait for a late one."""
    order = [place for place, run in enumerate(runs) if len(run.steps)]
    if not order:
        return None
    first = runs[order[0]].steps.numbers  # Most ranks have the same.
    steps = np.unique(
        np.concatenate([first, *(run.steps.numbers for run in runs if not np.array_equal(run.steps.numbers, first))])
    )
    height = bin_size(len(order), _MOST_ROWS)
    width = bin_size(len(steps), max(20, int(_MOST_COLUMNS * scale)))
    shape = (bin_size(len(order), height), bin_size(len(steps), width))
    times, owners, slowest = np.full(shape, -np.inf), np.full(shape, -1), np.zeros(shape, np.int64)
    every_column = np.arange(len(steps)) // width
    for index, place in enumerate(order):
        own, row = runs[place].steps, index // height
        outside = np.fmax(own.durs - own.sum_of(_WAITING), -np.inf)
        columns = every_column if np.array_equal(own.numbers, steps) else np.searchsorted(steps, own.numbers) // width
        np.maximum.at(times[row], columns, outside)
        won = np.flatnonzero((outside == times[row][columns]) & np.isfinite(outside))
        owners[row][columns[won]] = place
        slowest[row][columns[won]] = own.numbers[won]
    return {
        "runsInCell": height,
        "stepsInCell": width,
        "rows": [short_label(runs[place]) for place in order[::height]],
        "firstRuns": order[::height],
        "columns": steps[::width].tolist(),
        "lastStep": int(steps[-1]),
        "times": [numbers(row, 4) for row in times],
        "ratios": _ratios(runs, times, owners),
        "runs": owners.tolist(),
        "steps": slowest.tolist(),
        "labels": {str(place): text(runs[place].label, 90) for place in np.unique(owners).tolist() if place >= 0},
    }


def _ratios(runs: list[Run], times: Floats, owners: Ints) -> list[list[float | None]] | None:
    """Of each cell to its own capture's median, if there are several. One job's times say nothing of another's."""
    names, groups = np.unique([run.group for run in runs], return_inverse=True)
    if len(names) < 2:
        return None
    ratios, cells = np.full(times.shape, np.nan), np.where(owners >= 0, groups[owners], -1)
    for group in np.unique(cells[cells >= 0]):
        own = cells == group
        ratios[own] = times[own] / max(np.median(times[own]), 1)
    return [numbers(row, 3) for row in ratios]


def short_label(run: Run) -> str:
    if (rank := run.identity.rank) is None:
        return text(run.file.rpartition("/")[2], 24)
    return f"rank {rank}" + f", {text(run.group, 24)}" * bool(run.group)
