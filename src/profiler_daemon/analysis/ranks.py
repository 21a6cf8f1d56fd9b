"""The steps of ranks that do the same work, side by side.

Ranks that train in step all take equally long. The late one is the one that waits least for the others.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import Steps, counted, excess, usual_steps
from profiler_daemon.formats.arrays import Floats, Ints

_CELLS_AT_ONCE = 1 << 17  # As many as stay in the CPU's cache.
_LEAST_STALL = 0.1  # Of a step.


def peers(matrix: Floats, upper: bool = False) -> Floats:
    """Each column's median. Of two ranks, that must be the other one."""
    found = np.empty(matrix.shape[1])
    width = max(_CELLS_AT_ONCE // len(matrix), 8)
    for first in range(0, len(found), width):
        columns = matrix[:, first : first + width].T.copy()
        columns.sort()
        counts = len(matrix) - np.count_nonzero(np.isnan(columns), axis=1)
        found[first : first + width] = columns[np.arange(len(columns)), np.maximum(counts - (not upper), 0) // 2]
    return found


def _as_slice(indices: Ints) -> Ints | slice:
    """Where they have no holes, which takes no memory and is quicker to index by."""
    is_whole = len(indices) and (indices[1:] - indices[:-1] == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_whole else indices


def _positive(matrix: Floats) -> Floats:
    """In place. NaN becomes 0."""
    return np.fmax(matrix, 0, out=matrix)


class _Places(NamedTuple):
    """The steps of a run that are compared, and their columns."""

    rows: Ints | slice
    columns: Ints | slice


class Leads(NamedTuple):
    """By how much each rank held the others up, in the step in which it took longer."""

    total: Floats
    carried: Floats  # The part that they waited for only in their next step, as after a `loss.item()`.


class Ranks:
    """Its matrices have a row for each run, and a column for each step that two or more of them have."""

    def __init__(self, runs: list[Run], claimed_waits: Collection[str]) -> None:
        """`claimed_waits` are the parts to which causes move the waits that they explain."""
        self.runs, self._claimed_waits = runs, claimed_waits
        numbers, counts = np.unique(np.concatenate([run.steps.numbers for run in runs]), return_counts=True)
        self.numbers: Ints = numbers[counts >= max(2, len(runs) // 2)]
        self._places = [self._places_of(run.steps) for run in runs]
        self.has_kernels = all(run.steps.has_kernels for run in runs)
        # A recording does not show collectives. A thread that waits in one sleeps, or on a GPU it spins.
        self.is_spinning = all(run.steps.has_unseen_device for run in runs)
        self.shows_collectives = not self.is_spinning and any(
            "collective" in run.steps.parts or run.steps.has_kernels for run in runs
        )
        self.waiting = (
            ("device", "on_cpu") if self.is_spinning else ("collective",) if self.shows_collectives else ("blocked",)
        )
        self.step = peers(self.matrix(lambda steps: steps.durs))

    @property
    def left_out(self) -> list[Run]:
        return [
            run for run, places in zip(self.runs, self._places, strict=True) if not run.steps.durs[places.rows].size
        ]

    def _places_of(self, steps: Steps) -> _Places:
        if np.array_equal(steps.numbers, self.numbers):
            rows = _as_slice(np.flatnonzero(counted(steps)))
            return _Places(rows, rows)
        rows = np.flatnonzero(np.isin(steps.numbers, self.numbers) & counted(steps))
        return _Places(_as_slice(rows), _as_slice(np.searchsorted(self.numbers, steps.numbers[rows])))

    def matrix(self, values: Callable[[Steps], Floats]) -> Floats:
        matrix = np.full((len(self.runs), len(self.numbers)), np.nan)
        for row, run, places in zip(matrix, self.runs, self._places, strict=True):
            row[places.columns] = values(run.steps)[places.rows]
        return matrix

    def part(self, name: str) -> Floats:
        return self.matrix(lambda steps: steps.part(name))

    def measure(self, name: str) -> Floats:
        return self.matrix(lambda steps: steps.measure(name))

    def of_run(self, index: int, values: Floats) -> Floats:
        """From a value for each column, one for each of the run's steps."""
        places, found = self._places[index], np.zeros(len(self.runs[index].steps))
        found[places.rows] = values[places.columns]
        found[np.isnan(found)] = 0
        return found

    def waits(self) -> Floats:
        """Those that no cause has explained yet."""
        return self.matrix(lambda steps: steps.sum_of(self.waiting))

    def leads(self) -> Leads:
        """A rank must both wait less than the others and take longer by itself, or it only began the step late."""
        spared = self.waits()
        spared = _positive(np.subtract(peers(spared, upper=True), spared, out=spared))
        longer = self.matrix(lambda steps: steps.durs - steps.sum_of([*self.waiting, *self._claimed_waits]))
        longer = _positive(np.subtract(longer, peers(longer), out=longer))
        if self.is_spinning:
            return self._leads_while_spinning(spared, longer)
        return self._matched(longer, spared, np.minimum(spared, longer))

    def _matched(self, longer: Floats, room: Floats, same: Floats) -> Leads:
        """What is left of `longer` after `same` is carried, as far as the next step has `room`. It reuses all three."""
        longer -= same
        room -= same
        is_followed = np.append(np.diff(self.numbers) == 1, False)
        # Of stalls in a row, each is waited for in the next step, so that wait is not for the next stall.
        for column in np.flatnonzero(is_followed).tolist():
            unmatched = longer[:, column] - room[:, column + 1]
            rows = np.flatnonzero(unmatched >= _LEAST_STALL * self.step[column])
            taken = np.minimum(unmatched[rows], same[rows, column + 1])
            same[rows, column + 1] -= taken
            longer[rows, column + 1] += taken
            room[rows, column + 1] += taken
        carried = longer
        np.minimum(longer[:, :-1], room[:, 1:], out=carried[:, :-1])
        carried *= is_followed
        same += carried
        return Leads(same, carried)

    def _leads_while_spinning(self, spared: Floats, longer: Floats) -> Leads:
        """A delay on one host may hide behind its device's queue. It counts as far as the others' steps grew by it."""
        grown = _positive(peers(self.matrix(lambda steps: excess(steps.durs, usual_steps(steps))), upper=True))
        # In every step, it counts if its own device idles while the others' stay busy, as they do in a collective.
        idle = self.matrix(lambda steps: (1 - steps.measure("device_utilization")) * steps.durs)
        is_idler = np.nansum(idle - peers(idle), axis=1) >= longer.sum(axis=1) / 2
        whole = np.minimum(spared, longer)
        total, carried = self._matched(longer, np.tile(grown, (len(longer), 1)), np.minimum(whole, grown))
        return Leads(np.where(is_idler[:, None], np.maximum(total, whole), total), carried)

    def claim_waits(self, part: str, leads: Leads) -> None:
        """Moves what each rank waited for those leads to a part."""
        explained = (leads.total - leads.carried).max(axis=0)
        explained[1:] += leads.carried.max(axis=0)[:-1]
        waits = self.waits()
        least = np.fmin.reduce(waits, axis=0)
        for index, run in enumerate(self.runs):
            waited = np.minimum(explained, waits[index] - least)
            run.steps.move(part, self.of_run(index, waited), *self.waiting)
