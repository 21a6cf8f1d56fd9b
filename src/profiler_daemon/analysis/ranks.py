"""The steps of ranks that do the same work, side by side.

Ranks that train in step all take equally long. The late one is the one that waits least for the others.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import Steps, counted, excess, usual_steps
from profiler_daemon.formats.arrays import Floats, Ints, Mask


def peers(matrix: Floats, upper: bool = False) -> Floats:
    """Each column's median. Of two ranks, that must be the other one."""
    counts = (~np.isnan(matrix)).sum(axis=0)
    places = np.maximum(counts - (not upper), 0) // 2
    found: Floats = np.take_along_axis(np.sort(matrix, axis=0), places[None], axis=0)[0]
    return found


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
        self._places = [self._places_of(run) for run in runs] if len(self.numbers) else []
        self.has_kernels = all(run.steps.has_kernels for run in runs)
        # A recording does not show collectives. A thread that waits in one sleeps, or on a GPU it spins.
        self.is_spinning = all(run.steps.has_unseen_device for run in runs)
        self.shows_collectives = not self.is_spinning and any(
            "collective" in run.steps.parts or run.steps.has_kernels for run in runs
        )
        self.waiting = (
            ("device", "on_cpu") if self.is_spinning else ("collective",) if self.shows_collectives else ("blocked",)
        )
        self.step = peers(self.matrix(lambda steps: steps.durs)) if len(self.numbers) else np.zeros(0)

    @property
    def left_out(self) -> list[Run]:
        return [run for index, run in enumerate(self.runs) if not (self._places and self._places[index][1].any())]

    def _places_of(self, run: Run) -> tuple[Ints, Mask]:
        """The column of each of its steps, and which have one."""
        places = np.searchsorted(self.numbers, run.steps.numbers).clip(0, len(self.numbers) - 1)
        return places, (self.numbers[places] == run.steps.numbers) & counted(run.steps)

    def matrix(self, values: Callable[[Steps], Floats]) -> Floats:
        matrix = np.full((len(self.runs), len(self.numbers)), np.nan)
        for row, run, (places, has) in zip(matrix, self.runs, self._places, strict=True):
            row[places[has]] = values(run.steps)[has]
        return matrix

    def part(self, name: str) -> Floats:
        return self.matrix(lambda steps: steps.part(name))

    def measure(self, name: str) -> Floats:
        return self.matrix(lambda steps: steps.measure(name))

    def of_run(self, index: int, values: Floats) -> Floats:
        """From a value for each column, one for each of the run's steps."""
        places, has = self._places[index]
        return np.where(has, np.nan_to_num(values[places]), 0)

    def _sum(self, parts: Collection[str]) -> Floats:
        return self.matrix(
            lambda steps: sum((steps.parts[name] for name in parts if name in steps.parts), np.zeros(len(steps)))
        )

    def waits(self) -> Floats:
        """Those that no cause has explained yet."""
        return self._sum(self.waiting)

    def leads(self) -> Leads:
        """A rank must both wait less than the others and take longer by itself, or it only began the step late."""
        spared = self.waits()
        longer = self.matrix(lambda steps: steps.durs) - self._sum([*self.waiting, *self._claimed_waits])
        spared, longer = (
            np.nan_to_num(each).clip(0) for each in (peers(spared, upper=True) - spared, longer - peers(longer))
        )
        if self.is_spinning:
            return self._leads_while_spinning(spared, longer)
        same, carried = np.minimum(spared, longer), np.zeros_like(spared)
        carried[:, :-1] = np.minimum((longer - same)[:, :-1], (spared - same)[:, 1:]) * (np.diff(self.numbers) == 1)
        return Leads(same + carried, carried)

    def _leads_while_spinning(self, spared: Floats, longer: Floats) -> Leads:
        """A delay on one host may hide behind its device's queue. It counts as far as the others' steps grew by it."""
        grown = np.nan_to_num(
            peers(self.matrix(lambda steps: excess(steps.durs, usual_steps(steps))), upper=True)
        ).clip(0)
        same, carried = np.minimum(np.minimum(spared, longer), grown), np.zeros_like(spared)
        carried[:, :-1] = np.minimum((longer - same)[:, :-1], (grown - same)[:, 1:]) * (np.diff(self.numbers) == 1)
        # In every step, it counts if its own device idles while the others' stay busy, as they do in a collective.
        idle = self.matrix(lambda steps: (1 - steps.measure("device_utilization")) * steps.durs)
        is_idler = np.nansum(idle - peers(idle), axis=1) >= longer.sum(axis=1) / 2
        return Leads(
            np.where(is_idler[:, None], np.maximum(same + carried, np.minimum(spared, longer)), same + carried), carried
        )

    def claim_waits(self, part: str, leads: Leads) -> None:
        """Moves what each rank waited for those leads to a part."""
        explained = (leads.total - leads.carried).max(axis=0)
        explained[1:] += leads.carried.max(axis=0)[:-1]
        waits = self.waits()
        least = np.fmin.reduce(waits, axis=0)
        for index, run in enumerate(self.runs):
            waited = np.minimum(explained, np.nan_to_num(waits[index] - least))
            run.steps.move(part, self.of_run(index, waited), *self.waiting)
