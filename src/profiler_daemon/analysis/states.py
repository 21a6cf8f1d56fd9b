"""What one thread was doing at each moment."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from profiler_daemon.formats.arrays import Floats, Mask
from profiler_daemon.records import BLOCKED, ON_CPU, RUNNABLE, THREAD_STATES, WAIT_REASONS

UNKNOWN = len(THREAD_STATES)
NONE = -1
DISK = WAIT_REASONS.index("disk")
Indices = npt.NDArray[np.signedinteger[Any]]


class Shares(NamedTuple):
    """Of each interval. What they leave is not known. Summed over threads, they are how many."""

    on_cpu: Floats
    runnable: Floats
    disk: Floats
    blocked: Floats  # On anything else.


class Mixture(NamedTuple):
    """The shares of intervals that hold several states."""

    runnable: Floats
    blocked: Floats
    unknown: Floats
    disk: Floats  # A part of `blocked`. NaN where eBPF did not say.


@dataclass
class States:
    """Interval `i` runs from `knots[i]` to `knots[i + 1]`."""

    knots: Floats
    kinds: npt.NDArray[np.uint8]  # One of THREAD_STATES, or UNKNOWN. In a mixture, the one that took longest.
    reasons: Indices  # Why it slept: one of WAIT_REASONS, or NONE.
    tasks: Indices  # Who ended a sleep or held the CPU, in `names`, or NONE. In a mixture, who held the CPU longest.
    names: list[str] = field(default_factory=list)
    mixture: Mixture | None = None  # Only where there were too many intervals to keep.
    unwatched: list[tuple[float, float]] | None = None  # When eBPF did not see it. None if it never did.

    def __len__(self) -> int:
        return len(self.kinds)

    def between(self, start: float, end: float) -> "States":
        """The intervals that reach into that time, whole."""
        first = max(0, int(np.searchsorted(self.knots, start, "right")) - 1)
        chosen = slice(first, max(first, min(len(self), int(np.searchsorted(self.knots, end)))))
        mixture = self.mixture and Mixture(*(each[chosen] for each in self.mixture))
        columns = (self.kinds[chosen], self.reasons[chosen], self.tasks[chosen])
        return States(self.knots[first : chosen.stop + 1], *columns, self.names, mixture, self.unwatched)

    def shares(self) -> Shares:
        if self.mixture:
            runnable, blocked, unknown, disk = self.mixture
            disk = np.minimum(np.nan_to_num(disk), blocked)
            return Shares((1 - runnable - blocked - unknown).clip(0), runnable, disk, blocked - disk)
        on_cpu, runnable, blocked = ((self.kinds == kind).astype(float) for kind in (ON_CPU, RUNNABLE, BLOCKED))
        disk = blocked * (self.reasons == DISK)
        return Shares(on_cpu, runnable, disk, blocked - disk)

    def has_reason(self) -> Mask:
        """Whether it is known why the thread slept in each interval."""
        found: Mask = ~np.isnan(self.mixture.disk) if self.mixture else self.reasons != NONE
        return found

    def time(self, share: Floats | Mask, starts: Floats, ends: Floats) -> Floats:
        """How long a share of each interval amounts to between each start and end."""
        totals = np.concatenate([[0], np.cumsum(share * np.diff(self.knots))])
        amounts: Floats = np.interp(ends, self.knots, totals) - np.interp(starts, self.knots, totals)
        return amounts.clip(0)

    def thinned(self, count: int) -> "States":
        """As that many mixtures of equal length. Neighbours that hold nothing but the same state become one."""
        edges = np.linspace(self.knots[0], self.knots[-1], count + 1)
        shares, disk = self._mixed(edges)
        is_present = shares * np.diff(edges) >= 0.0005
        disk = np.where(np.isnan(disk), -1, disk.round(6))
        is_same = (is_present[:, 1:] == is_present[:, :-1]).all(axis=0) & (disk[1:] == disk[:-1])
        edges = np.delete(edges, np.flatnonzero(is_same & (is_present[:, 1:].sum(axis=0) == 1)) + 1)
        shares, disk = self._mixed(edges)
        holders = self.tasks if self.mixture else np.where(self.kinds == RUNNABLE, self.tasks, NONE)
        reasons, tasks = (self._longest(each, edges) for each in (self.reasons, holders))
        mixture = Mixture(shares[RUNNABLE], shares[BLOCKED], shares[UNKNOWN], disk)
        kinds = shares.argmax(axis=0).astype(np.uint8)
        return States(edges, kinds, reasons, tasks, self.names, mixture, self.unwatched)

    def _mixed(self, edges: Floats) -> tuple[Floats, Floats]:
        """Between the edges: a row of shares for each state, and the disk's share."""
        own, starts, ends = self.shares(), edges[:-1], edges[1:]
        widths, asleep = np.maximum(ends - starts, 1e-9), own.disk + own.blocked
        rows = (own.on_cpu, own.runnable, asleep, 1 - own.on_cpu - own.runnable - asleep)
        shares = np.array([self.time(each, starts, ends) for each in rows]) / widths
        if self.unwatched is None:
            return shares, np.full(len(starts), np.nan)
        is_unexplained = self.time((asleep + rows[UNKNOWN]) * ~self.has_reason(), starts, ends) > 0
        for since, until in self.unwatched:
            is_unexplained |= (since < ends) & (until > starts)
        return shares, np.where(is_unexplained, np.nan, self.time(own.disk, starts, ends) / widths)

    def _longest(self, indices: Indices, edges: Floats) -> Indices:
        """Between each two edges, the index whose intervals take the most time."""
        longest = np.full(len(edges) - 1, NONE)
        if (size := int(indices.max(initial=NONE)) + 1) > 0:
            cuts = np.unique(np.concatenate([self.knots, edges]))
            found = indices[np.searchsorted(self.knots, cuts[:-1], "right") - 1]
            bins = np.searchsorted(edges, cuts[:-1], "right") - 1
            pairs, places = np.unique((bins * size + found)[found != NONE], return_inverse=True)
            for pair in pairs[np.argsort(np.bincount(places, np.diff(cuts)[found != NONE]))].tolist():
                longest[pair // size] = pair % size
        return longest


def total_time(threads: Iterable[States], state: str, starts: Floats, ends: Floats) -> Floats:
    """The time that some threads together spent in one of the fields of `Shares`."""
    return sum((each.time(getattr(each.shares(), state), starts, ends) for each in threads), np.zeros(len(starts)))
