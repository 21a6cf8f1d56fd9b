"""Counters on every online CPU, whose totals carry on when a CPU leaves and returns."""

import errno
import os
from array import array
from itertools import chain
from operator import add, gt, mul, sub
from typing import NamedTuple

from profiler_daemon.collectors.perf import abi, counters
from profiler_daemon.collectors.perf.counters import HEADER, LONGEST_TURN, Counters, Group


class Totals(NamedTuple):
    """A row for each event on each CPU."""

    names: list[str]
    cpus: list[int]
    values: list[float]


class _Unscaled:
    """While no group is multiplexed, each total moves as the kernel's value does. That needs no step for each CPU."""

    def __init__(self, opened: dict[int, Counters], packed: list[bytes], totals: Totals) -> None:
        self.untallied: list[bytes] = []
        self._totals = totals
        self._starts, places, at = list[int](), dict[tuple[str, int], tuple[int, float]](), 0
        for cpu, each in opened.items():
            for group in each.groups:
                self._starts.append(at)
                places |= {(one.name, cpu): (place, one.scale) for place, one in enumerate(group, at + HEADER)}
                at += HEADER + len(group)
        self._size = at
        rows = zip(totals.names, totals.cpus, strict=True)
        self._places, self._scales = zip(*map(places.__getitem__, rows), strict=True)
        self._enabled, self._missed, counts = self._parse(array("Q", b"".join(packed)))
        self._offsets = list(map(sub, totals.values, counts))

    def _parse(self, words: "array[int]") -> tuple[list[int], list[int], list[float]]:
        """Each group's time enabled and time off a counter, and each row's count."""
        enabled = [words[at + 1] for at in self._starts]
        missed = [words[at + 1] - words[at + 2] for at in self._starts]
        return enabled, missed, list(map(mul, map(words.__getitem__, self._places), self._scales))

    def advance(self, packed: list[bytes]) -> Totals | None:
        """None if a group was multiplexed, stopped or detached."""
        words = array("Q", b"".join(packed))
        if len(words) != self._size:
            return None
        enabled, missed, counts = self._parse(words)
        if missed != self._missed or not all(map(gt, enabled, self._enabled)):
            return None
        self.untallied, self._enabled = packed, enabled
        return self._totals._replace(values=list(map(add, counts, self._offsets)))


class CpuCounters:
    def __init__(self, groups: list[Group], cgroup: int | None = None) -> None:
        """Of the whole host, or of the cgroup whose folder is open as `cgroup`, which is then closed here."""
        self._groups, self._cgroup = groups, cgroup
        self._size = 8 * (HEADER + max(map(len, groups), default=0))
        self._counters: dict[int, Counters] = {}
        self._earlier: dict[int, dict[str, float]] = {}
        self._totals: dict[int, dict[str, float]] = {}
        self._unscaled: _Unscaled | None = None

    def read(self, online: frozenset[int]) -> Totals:
        if online != self._counters.keys():
            self._catch_up()
            self._match(online)
        leaders = chain.from_iterable([each.leaders for each in self._counters.values()])
        packed = counters.read_packed(leaders, self._size)
        if self._unscaled and (totals := self._unscaled.advance(packed)):
            return totals
        self._catch_up()
        totals, is_settled = self._tally(packed)
        if is_settled and totals.values and self._cgroup is None:
            self._unscaled = _Unscaled(self._counters, packed, totals)
        return totals

    def cgroup_total(self, name: str) -> float | None:
        """Over all CPUs. None if a part that matters was not counted: idle CPUs alone would add up to zero."""
        total = sum(counts.get(name, 0) for counts in self._totals.values())
        # A CPU that a cgroup only touched may not give its events their turn until the cgroup runs there again.
        wait = max((each.tally.uncounted.get(name, 0) for each in self._counters.values()), default=0)
        return None if wait > LONGEST_TURN or (wait and not total) else total

    def _match(self, online: frozenset[int]) -> None:
        for cpu in self._counters.keys() - online:
            self._drop(cpu)
        pid, flags = (-1, 0) if self._cgroup is None else (self._cgroup, abi.FLAG_PID_CGROUP)
        for cpu in sorted(online - self._counters.keys()):
            try:
                self._counters[cpu] = Counters(self._groups, pid, cpu, flags)
            except OSError as error:
                if error.errno != errno.ENODEV:  # It has just gone offline.
                    raise

    def _catch_up(self) -> None:
        """Tell each tally how far it was counted in full, so that only what follows is scaled."""
        unscaled, self._unscaled = self._unscaled, None
        if unscaled and unscaled.untallied:
            self._tally(unscaled.untallied)

    def _tally(self, packed: list[bytes]) -> tuple[Totals, bool]:
        """With whether every total is final up to this reading."""
        found, is_settled, readings = Totals([], [], []), True, map(counters.unpack, packed)
        for cpu, each in list(self._counters.items()):
            counts = each.account([next(readings) for _ in each.leaders])
            is_settled &= counts is not None and each.tally.is_settled
            if counts is None:
                self._drop(cpu)
                continue
            earlier, totals = self._earlier.get(cpu, {}), self._totals.setdefault(cpu, {})
            for name, count in counts.items():
                totals[name] = count + earlier.get(name, 0)
                found.names.append(name)
                found.cpus.append(cpu)
                found.values.append(totals[name])
        return found, is_settled

    def _drop(self, cpu: int) -> None:
        self._counters.pop(cpu).close()
        self._earlier[cpu] = dict(self._totals.get(cpu, {}))

    def close(self) -> None:
        for cpu in list(self._counters):
            self._drop(cpu)
        if self._cgroup is not None:
            os.close(self._cgroup)
