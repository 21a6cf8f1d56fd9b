"""What eBPF adds to a thread's states: when and why each sleep ended, and who was in the way."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from profiler_daemon.analysis.attribution.meters import Holes
from profiler_daemon.analysis.states import NONE
from profiler_daemon.formats.arrays import Floats, Mask
from profiler_daemon.formats.recording.model import NO_POINTS, Points, Segment, Series, Thread
from profiler_daemon.records import BLOCKED, HELD_BY, RUNNABLE, WAIT_REASONS, WAITS_WATCHED, WAKE_UP, WOKEN_BY

StateKinds = npt.NDArray[np.uint8]
Indices = npt.NDArray[np.intp]


class Causes(NamedTuple):
    """For each interval of a timeline. Either index may be NONE."""

    reasons: Indices  # Into WAIT_REASONS, for a sleep.
    tasks: Indices  # Into `names`: who ended a sleep, or who held the CPU.
    names: list[str]
    holes: Holes  # When eBPF was not watching, and the sleeps whose end it did not see.


class Waits:
    """One segment's eBPF series."""

    def __init__(self, segment: Segment, watched: Series) -> None:
        times, values = watched.points.get(0, NO_POINTS)
        edges = np.concatenate([[-math.inf], times, [math.inf]])
        off = np.flatnonzero(np.append(0, values) == 0)
        self.unwatched = list(zip(edges[off].tolist(), edges[off + 1].tolist(), strict=True))
        self._wake_ups = next((each for each in segment.series if each.about.name == WAKE_UP), None)
        self._names: list[str] = []
        self._named: dict[tuple[str, int], list[tuple[int, Series]]] = {}
        for series in segment.series:
            if series.about.name in (WOKEN_BY, HELD_BY) and (name := series.about.labels.get("task")):
                for key in series.points:
                    self._named.setdefault((series.about.name, key), []).append((len(self._names), series))
                self._names.append(name)

    def refine(self, thread: Thread, knots: Floats, states: StateKinds) -> tuple[Floats, StateKinds, Causes]:
        """Each sleep is cut at its wake-up, and the rest of it is runnable."""
        times, values = self._wake_ups.of(thread) if self._wake_ups else NO_POINTS
        is_known = (values >= 0) & (values < len(WAIT_REASONS))
        times, values = times[is_known], values[is_known]
        wake_ups = _last_in_each(knots, states == BLOCKED, times)
        woken = np.flatnonzero(wake_ups != NONE)
        reasons = np.full(len(states), NONE, np.intp)
        reasons[woken] = values[wake_ups[woken]]
        knots = np.insert(knots, woken + 1, times[wake_ups[woken]])
        states, reasons = np.insert(states, woken + 1, RUNNABLE), np.insert(reasons, woken + 1, NONE)

        # A waker's sample has the time of the wake-up, which is now the knot that ends the sleep.
        wakers = self._tasks(WOKEN_BY, thread, knots + 0.5, reasons != NONE)
        tasks = np.where(states == RUNNABLE, self._tasks(HELD_BY, thread, knots, states == RUNNABLE), wakers)
        unexplained = np.flatnonzero((states > RUNNABLE) & (reasons == NONE))
        holes = [*self.unwatched, *zip(knots[unexplained].tolist(), knots[unexplained + 1].tolist(), strict=True)]
        return knots, states, Causes(reasons, tasks, self._names, Holes(holes))

    def _tasks(self, name: str, thread: Thread, knots: Floats, wanted: Mask) -> Indices:
        parts: list[Points] = [NO_POINTS]
        for index, series in self._named.get((name, thread.key), ()):
            times = series.of(thread)[0]
            parts.append((times, np.full(len(times), float(index))))
        times, indices = map(np.concatenate, zip(*parts, strict=True))
        found: Indices = np.append(indices, NONE).astype(np.intp)[_last_in_each(knots, wanted, times)]
        return found


def waits_of(segment: Segment) -> Waits | None:
    watched = next((each for each in segment.series if each.about.name == WAITS_WATCHED), None)
    return Waits(segment, watched) if watched else None


def _last_in_each(knots: Floats, wanted: Mask, times: Floats) -> Indices:
    """For each wanted interval, the highest index of a time that lies in it."""
    places = np.searchsorted(knots, times, "right") - 1
    inside = np.flatnonzero(np.append(wanted, False)[places])  # Before the first knot is -1, and so False too.
    found = np.full(len(wanted), NONE, np.intp)
    np.maximum.at(found, places[inside], inside)
    return found
