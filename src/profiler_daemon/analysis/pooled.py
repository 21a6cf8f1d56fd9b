"""Splitting a journal's steps by stacks. A step has few samples, so steps of one length and time share theirs."""

from collections.abc import Callable

import numpy as np

from profiler_daemon.analysis.code import RUNNING, Code, Site
from profiler_daemon.analysis.profile import Life
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.steps import RUNNABLE, Steps
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.witnesses import Witness
from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.formats.stacks import Stacks
from profiler_daemon.jobs import STEPPING_THREAD
from profiler_daemon.journal.thinning import CLASSES_PER_DOUBLING
from profiler_daemon.places import Place

_WINDOW_US = 600e6
_CLASSES = 1000  # More than there are of length.
_ENOUGH, _ENOUGH_ALONE, _FEWEST = 12, 3, 2  # Samples. A pool with less than enough borrows from the next lengths.


class Pooled:
    """Each mask has a value for each of the stacks' rows."""

    def __init__(self, steps: Steps, totals: Slices, life: Life, stacks: Stacks) -> None:
        self.steps, self.totals, self.stacks, self.code = steps, totals, stacks, Code(stacks)
        self.is_stepping: Mask = stacks.threads == STEPPING_THREAD
        self.is_running: Mask = stacks.states == RUNNING
        self.is_after_start: Mask = steps.numbers[life.sample_rows] != 0
        self.places: dict[str, Tally[Site]] = {}
        self.witnesses: list[Witness] = []
        self._rows, self._unclaimed = life.sample_rows, self.is_stepping.copy()
        keys = steps.starts // _WINDOW_US * _CLASSES + np.floor(CLASSES_PER_DOUBLING * np.log2(steps.durs.clip(1))) + 1
        # A long step has enough samples of its own, and may be long for another reason than the others like it.
        own = np.bincount(self._rows[self.is_stepping], stacks.counts[self.is_stepping], len(steps))
        is_long = (own >= _ENOUGH_ALONE) & (steps.durs >= 2 * steps.quantiles(steps.weights > 0, [0.5])[0])
        keys = np.where(is_long | (steps.numbers == 0), -2 - 2 * np.arange(len(steps)), keys)
        self._keys, self._pools = np.unique(keys, return_inverse=True)
        self._is_small = self._own_counts(self.is_stepping) < _ENOUGH
        self._on_cpu = np.nan_to_num(totals.column("on_cpu_us"))
        self._asleep = np.nan_to_num(steps.durs - totals.column("on_cpu_us") - totals.column("runnable_us")).clip(0)
        for part in ("on_cpu", RUNNABLE, "blocked"):
            self.place(part, self.is_stepping & (self.is_running != (part == "blocked")))

    def through(self, test: Callable[[Place], object]) -> Mask:
        return self.code.through(test)[self.stacks.stacks]

    def _own_counts(self, chosen: Mask) -> Floats:
        return np.bincount(self._pools[self._rows[chosen]], self.stacks.counts[chosen], len(self._keys)).astype(float)

    def _counts(self, chosen: Mask) -> Floats:
        own = self._own_counts(chosen)
        is_next = np.diff(self._keys) == 1
        beside = np.append(0, own[:-1] * is_next) + np.append(own[1:] * is_next, 0)
        found: Floats = (own + beside * self._is_small)[self._pools]
        return found

    def share(self, chosen: Mask, among: Mask) -> Floats:
        """For each step. One sample alone is no evidence."""
        counts = self._counts(chosen & among)
        found: Floats = counts * (counts >= _FEWEST) / np.maximum(self._counts(among), 1)
        return found

    def _times(self, chosen: Mask) -> tuple[Floats, Floats]:
        """The totals say how long the thread ran and slept, and the samples where."""
        chosen, own = chosen & self._unclaimed, self.is_stepping
        return self._on_cpu * self.share(chosen, own & self.is_running), self._asleep * self.share(
            chosen, own & ~self.is_running
        )

    def time(self, chosen: Mask) -> Floats:
        return np.add(*self._times(chosen))

    def move(self, name: str, chosen: Mask) -> None:
        for time, source in zip(self._times(chosen), ("on_cpu", "blocked"), strict=True):
            self.steps.move(name, time, source)
        self.place(name, chosen & self._unclaimed)
        self._unclaimed &= ~chosen

    def measure(self, name: str, chosen: Mask) -> None:
        self.steps.measures[name] = self.time(chosen)
        self.place(name, chosen & self._unclaimed)

    def place(self, name: str, chosen: Mask) -> None:
        self.places[name] = self.tally(chosen)

    def tally(self, chosen: Mask, nodes: Ints | None = None) -> Tally[Site]:
        rows, weights = self._rows[chosen], self.steps.weights
        amounts = self.stacks.counts[chosen] * self.stacks.interval / weights[rows]
        found = Tally.of(self.code.sites, rows, (self.stacks.stacks if nodes is None else nodes)[chosen], amounts)
        found.weights = weights
        return found
