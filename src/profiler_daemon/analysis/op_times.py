"""The ops of a trace by name and by step: their totals, what each part hit, and what their sizes say."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.moments import RUNNING
from profiler_daemon.analysis.profile import IS_RANGE, VOLUME, Profile
from profiler_daemon.analysis.slices import Slices, without_children
from profiler_daemon.analysis.states import Indices
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.formats.chrome.events import ALL_THREADS, ENERGY_KEY, STEP_PREFIX, is_time

_MOST_CELLS = 4_000_000
STEP_RANGES = "ProfilerStep*"
# Columns of the totals by step, which leave children out: what an op cost its step, how much of that on a CPU,
OWN, OWN_RUNNING = "own_us", "own_running_us"
ELEMENTS = "input_elements"  # and the size of its inputs.


class Hits(NamedTuple):
    """Where a part's time fell: `amounts[i]` of it in an op named `names[i]`, in the step at `rows[i]`."""

    rows: Ints
    names: Ints  # Indices into the run's `ops.names`.
    amounts: Floats


@dataclass
class OpTotals:
    """One row for each op name, or for each of `cells`. Children are included."""

    names: list[str] = field(default_factory=list)
    columns: dict[str, Floats] = field(default_factory=dict)  # `calls`, `dur`, and each key that the merge adds.
    estimates: set[str] = field(default_factory=set)  # The columns that were sampled.
    cells: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # A step's row × len(names) + a name's index.

    def tally(self, key: str) -> Tally[str]:
        """Of totals by step."""
        return Tally(self.names, *np.divmod(self.cells, len(self.names)), self.columns[key])

    def matrix(self, key: str, steps: int) -> Floats:
        """Of totals by step: a row for each step and a column for each name. What is not known is 0."""
        values = np.nan_to_num(self.columns.get(key, np.zeros(len(self.cells))))
        return np.bincount(self.cells, values, steps * len(self.names)).reshape(steps, -1).astype(float)


def count_of(slices: Slices, event: str) -> Floats:
    """Over all threads. The merge leaves that out where it is the thread's own count."""
    of_all = slices.column(event + ALL_THREADS)
    return np.where(np.isnan(of_all), slices.column(event), of_all)


class OpTimes:
    """Its matrices have a row for each step and a column for each name, and leave children out."""

    def __init__(self, profile: Profile, ops: Slices, steps: Slices, times: dict[str, Floats], costs: Floats) -> None:
        """`times` holds some parts' microseconds in each op, and `costs` what each cost its step."""
        assert profile.trace is not None
        self._trace_names, self._estimated = profile.trace.names, profile.coverage.estimated if profile.coverage else {}
        self.slices, self._times, self._costs, self._parents = ops, times, costs, ops.parents()
        shown = [STEP_RANGES if name.startswith(STEP_PREFIX) else name for name in self._trace_names]
        self.names = list(dict.fromkeys(shown[index] for index in np.flatnonzero(np.bincount(ops.names)).tolist()))
        places = {name: place for place, name in enumerate(self.names)}
        self._place_of = np.array([places.get(name, 0) for name in shown], np.int32)
        self._name_of = self._place_of[ops.names]
        self._rows = (np.searchsorted(steps.starts, ops.starts, "right") - 1).astype(np.int32)
        self._in_step: Mask = (self._rows >= 0) & (ops.starts < steps.ends[self._rows])
        self._is_op: Mask = self._in_step & (ops.column(IS_RANGE) == 0)
        self._count = len(steps)

        self.own_running, self.own_faults = self.own(self.time(RUNNING)), self.own(count_of(ops, "page-faults"))
        self.has_shapes = bool(np.nansum(ops.column(VOLUME)) > 0)
        totals = np.bincount(self._name_of[self._is_op], self.own_running[self._is_op], len(self.names))
        self._kept: Ints = np.argsort(-totals, kind="stable")[: max(1, _MOST_CELLS // len(steps))]
        self.running, self.faults = self._matrix(self.own_running), self._matrix(self.own_faults)
        self.calls, self.volumes = self._matrix(np.ones(len(ops))), self._matrix(ops.column(VOLUME))

    def time(self, part: str) -> Floats:
        """In each op, children included. The part must be one of some cause's `op_parts`."""
        return self._times.get(part, np.broadcast_to(0.0, len(self.slices)))

    def own(self, amounts: Floats) -> Floats:
        return without_children(amounts, self._parents)

    def starting_with(self, prefix: str) -> Mask:
        return self.slices.named(self._trace_names, lambda name: name.startswith(prefix))

    def by_step(self, values: Floats, chosen: Mask | bool = True) -> Floats:
        chosen = self._in_step & chosen
        return np.bincount(self._rows[chosen], np.nan_to_num(values[chosen]), self._count).astype(float)

    def _matrix(self, values: Floats) -> Floats:
        columns = np.full(len(self.names), -1)
        columns[self._kept] = np.arange(len(self._kept))
        chosen = self._is_op & (columns >= 0)[self._name_of]
        cells = self._rows[chosen] * np.int64(len(self._kept)) + columns[self._name_of[chosen]]
        sums = np.bincount(cells, np.nan_to_num(values[chosen], copy=False), self._count * len(self._kept))
        return sums.reshape(self._count, -1).astype(float)

    def _column(self, key: str) -> Floats:
        ops = self.slices
        if key in ("calls", "dur"):
            return np.ones(len(ops)) if key == "calls" else ops.durs
        if key.endswith(ALL_THREADS):
            return count_of(ops, key.removesuffix(ALL_THREADS))
        if key in ("runnable_us", "blocked_us", "lazy_tracing_us"):  # These are left out where they are zero.
            return np.where(np.isnan(ops.column("on_cpu_us")), ops.columns[key], np.nan_to_num(ops.columns[key]))
        return ops.columns[key]

    def totals(self, by_step: bool = False) -> OpTotals:
        events = (*self._estimated, ENERGY_KEY)
        keys = [key for key in self.slices.columns if is_time(key) or key.removesuffix(ALL_THREADS) in events]
        found, size = OpTotals(self.names), len(self.names)
        groups: Indices = self._name_of
        chosen = self._in_step if by_step else slice(None)
        if by_step:
            found.cells, groups = np.unique((self._rows * np.int64(size) + groups)[chosen], return_inverse=True)
            size = len(found.cells)
        own = {OWN: self.own(self._costs), OWN_RUNNING: self.own_running} if by_step else {}
        own |= {ELEMENTS: self.slices.column(VOLUME)} if by_step and self.has_shapes else {}
        for key in ("calls", "dur", *keys, *own):
            values = (own[key] if key in own else self._column(key))[chosen]
            is_known = ~np.isnan(values)
            sums, counts = (np.bincount(groups[is_known], weights, size) for weights in (values[is_known], None))
            found.columns[key] = np.where(counts > 0, sums, np.nan)
            if key == ENERGY_KEY or self._estimated.get(key.removesuffix(ALL_THREADS)):
                found.estimates.add(key)
        return found

    def costs(self) -> Tally[str]:
        """Children are left out."""
        return Tally(self.names, *self.hits(self.own(self._costs)))

    def hits(self, amounts: Floats) -> Hits:
        """From each op's own amount. They are summed by step and name where that makes them fewer."""
        is_step = np.array([name == STEP_RANGES for name in self.names], bool)[self._name_of]
        chosen = self._in_step & (amounts > 0.5) & ~is_step
        rows, names, size = self._rows[chosen].astype(np.int64), self._name_of[chosen].astype(np.int64), len(self.names)
        if len(rows) <= self._count * size:
            return Hits(rows, names, amounts[chosen])
        sums = np.bincount(rows * size + names, amounts[chosen]).astype(float)
        cells = np.flatnonzero(sums)
        return Hits(cells // size, cells % size, sums[cells])

    def hits_by_name(self, rows: Ints, names: Ints, amounts: Floats) -> Hits:
        """`names` are the trace's. What has the row or the name -1 is left out."""
        chosen = (rows >= 0) & (names >= 0)
        return Hits(rows[chosen], self._place_of[names[chosen]].astype(np.int64), amounts[chosen])

    def matrix_hits(self, amounts: Floats) -> Hits:
        rows, columns = np.nonzero(amounts > 0)
        return Hits(rows, self._kept[columns], amounts[rows, columns])

    def growth(self, usual: Mask) -> Floats:
        """A matrix: how many times the usual calls, or the usual elements in its inputs, each op had."""

        def ratios(matrix: Floats) -> Floats:
            typical = np.median(matrix[usual], axis=0)
            return np.where(typical > 0, matrix / np.maximum(typical, 1e-9), np.where(matrix > 0, np.inf, 1))

        return np.maximum(ratios(self.calls), ratios(self.volumes)) if self.has_shapes else ratios(self.calls)
