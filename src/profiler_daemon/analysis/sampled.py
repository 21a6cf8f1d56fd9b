"""Giving each moment of the stepping thread one of its sampled stacks.

The kernel says exactly when the thread slept, and the trace when it was in an op and in which phase. A moment gets the
nearest sample that was of the same kind, so the samples only divide time whose total is known.
"""

import numpy as np

from profiler_daemon.analysis.code import RUNNING, Samples
from profiler_daemon.analysis.slices import Grid
from profiler_daemon.formats.arrays import Floats, Ints, Mask

_REACH = 4  # Intervals. A moment that is farther from any sample of its kind gets none.


def nearest(positions: Floats, wanted: Floats, reach: float) -> Ints:
    """For each wanted position, the index of the nearest within reach, or -1. `positions` are in order."""
    if not len(positions):
        return np.full(len(wanted), -1)
    found = np.searchsorted((positions[1:] + positions[:-1]) / 2, wanted)
    return np.where(np.abs(positions[found] - wanted) <= reach, found, -1)


def sample_of_cells(grid: Grid, samples: Samples, interval: float, is_asleep: Mask, contexts: Ints) -> Ints:
    """For each cell, an index into `samples`, or -1. `contexts` tell cells apart, as by phase, from 0 up."""
    places = np.arange(*np.searchsorted(samples.times, grid.edges[[0, -1]]))
    cells = np.searchsorted(grid.edges, samples.times[places], "right") - 1
    kinds = 2 * contexts + is_asleep
    sample_kinds = 2 * contexts[cells] + (samples.states[places] != RUNNING)
    found = np.full(len(kinds), -1)
    for kind in np.unique(sample_kinds).tolist():
        # Distances are in time of this kind, so that each sample stands for about as much of it.
        mine, own = kinds == kind, places[sample_kinds == kind]
        totals = np.append(0, np.cumsum(grid.widths * mine))
        positions = np.interp(samples.times[own], grid.edges, totals)
        middles = (totals[:-1] + totals[1:])[mine] / 2
        found[mine] = np.append(own, -1)[nearest(positions, middles, _REACH * interval)]
    return found


def states_of_cells(grid: Grid, samples: Samples, interval: float) -> tuple[Mask, Mask]:
    """Without the kernel's states: whether the nearest sample was running, and whether it was asleep."""
    found = nearest(samples.times, grid.edges[:-1] + grid.widths / 2, _REACH * interval)
    is_running = np.append(samples.states, -1)[found] == RUNNING
    return is_running, (found >= 0) & ~is_running
