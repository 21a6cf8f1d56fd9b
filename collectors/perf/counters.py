"""Counting events, in groups that are read with one call.

A PMU has few counters. When more events are open than fit, the kernel rotates the groups
("multiplexing"), and reports for each how long it was enabled and how long it really ran. The count
over an interval is then estimated as Δvalue × Δenabled / Δrunning. If it never ran in the interval,
the count is unknown, not zero.
"""

import os
import struct
from collections.abc import Iterable, Sequence
from itertools import repeat

from profiler_daemon.collectors.perf import abi, access
from profiler_daemon.collectors.perf.encoding import Encoding
from profiler_daemon.units import MILLISECOND

READ_FORMAT = abi.FORMAT_GROUP | abi.FORMAT_TIMES
NEVER_RAN = "it got no hardware counter. Another program may hold them all."
LONGEST_TURN = 200 * MILLISECOND  # A multiplexed group gets its turn well within this.

Group = tuple[Encoding, ...]
Reading = tuple[int, ...]  # Member count, time enabled, time running, then each member's value.
HEADER = 3  # The words of a reading before its values.


def open_group(attrs: Sequence[abi.Attr], pid: int, cpu: int, flags: int = 0) -> list[int]:
    """Descriptors of a group that is still disabled. The first is its leader."""
    leader = attrs[0].with_flags(abi.DISABLED)._replace(read_format=READ_FORMAT)
    fds = [abi.open_event(leader, pid, cpu, flags=flags)]
    try:
        for attr in attrs[1:]:
            fds.append(abi.open_event(attr, pid, cpu, fds[0], flags))
    except OSError:
        abi.close_all(fds)
        raise
    return fds


def read_group(leader: int) -> Reading:
    return unpack(*read_packed([leader], 1024))


def read_packed(leaders: Iterable[int], most: int) -> list[bytes]:
    return list(map(os.read, leaders, repeat(most)))


def unpack(data: bytes) -> Reading:
    return struct.unpack(f"={len(data) // 8}Q", data)


def plan_groups(encodings: Iterable[Encoding]) -> list[Group]:
    """The fewest groups that the PMUs can each hold at once."""
    groups: list[Group] = []
    for encoding in encodings:
        for index, group in enumerate(groups):
            if group[0].pmu == encoding.pmu and _fits((*group, encoding)):
                groups[index] = (*group, encoding)
                break
        else:
            groups.append((encoding,))
    return groups


def _fits(group: Group) -> bool:
    """A group that needs the NMI watchdog's counter opens but never runs, so see that it does."""
    first = group[0]
    if first.stamped:
        return True
    try:
        fds = open_group(
            [encoding.attr for encoding in group], *((0, -1) if first.per_thread else (-1, min(first.cpus or [0])))
        )
    except OSError:
        return False
    affinity = os.sched_getaffinity(0)
    own_cores = first.per_thread and first.cpus and first.cpus & affinity
    try:
        if own_cores:
            os.sched_setaffinity(0, own_cores)
        abi.enable(fds[0])
        return read_group(fds[0])[2] > 0
    finally:
        if own_cores:
            os.sched_setaffinity(0, affinity)
        abi.close_all(fds)


class Tally:
    """Running totals of scaled counts, from successive readings of some groups."""

    def __init__(self, groups: Sequence[Group], *, one_thread: bool) -> None:
        # A thread runs on one kind of core at a time, so an event's groups share its enabled time.
        # Otherwise each group is scaled alone.
        self._parts: dict[tuple[str, int], list[tuple[int, int]]] = {}
        self._scales = {}
        for index, group in enumerate(groups):
            for place, encoding in enumerate(group, HEADER):
                self._parts.setdefault((encoding.name, 0 if one_thread else index), []).append((index, place))
                self._scales[encoding.name] = encoding.scale
        # Value, time enabled and time running: at the last reading, when it had last run, and as far as is summed.
        self._latest, self._counted, self._summed = (dict.fromkeys(self._parts, (0, 0, 0)) for _ in range(3))
        self._sums = dict.fromkeys(self._parts, 0.0)
        self._estimates = dict.fromkeys(self._parts, 0.0)  # These never fall.
        self.uncounted: dict[str, int] = {}  # For each event that is missing: how long it has gone without a counter.

    @property
    def is_settled(self) -> bool:
        """Whether later readings will only add to the totals, and scale nothing that came before them."""
        return self._summed == self._latest

    def update(self, readings: Sequence[Reading]) -> dict[str, float]:
        """The totals, less any event that had no counter. Its next total covers the time that it missed."""
        missing = self.uncounted = {}
        for key, parts in self._parts.items():
            value = enabled = running = 0
            for index, place in parts:
                reading = readings[index]
                value += reading[place]
                enabled = max(enabled, reading[1])
                running += reading[2]
            self._latest[key] = (value, enabled, running)
            _, last_enabled, last_running = self._counted[key]
            if running > last_running:
                self._scale(key)
            elif enabled > last_enabled:
                missing[key[0]] = enabled - last_enabled
        return self._totals()

    def finish(self) -> dict[str, float]:
        """Last totals for the events that were still waiting for their turn, which no later reading will cover.

        Up to 200 ms is estimated at the event's mean rate. One that waited longer, or never ran, stays `uncounted`.
        """
        names = set()
        for key, (value, enabled, running) in self._latest.items():
            new_value, new_enabled, new_running = self._unsummed(key)
            if running and new_enabled > new_running and enabled - self._counted[key][1] <= LONGEST_TURN:
                estimate = self._sums[key] + new_value + (new_enabled - new_running) * value / running
                self._estimates[key] = max(self._estimates[key], estimate)
                self.uncounted.pop(key[0], None)
                names.add(key[0])
        return {name: total for name, total in self._totals().items() if name in names}

    def _scale(self, key: tuple[str, int]) -> None:
        value, enabled, running = self._unsummed(key)
        estimate = self._sums[key] + value * max(1.0, enabled / running)
        self._estimates[key] = max(self._estimates[key], estimate)
        self._counted[key] = self._latest[key]
        # A few microseconds on a counter, such as a wake-up in the kernel, say little about the milliseconds off it.
        # So an interval with under 1 ms and under 10% on a counter is scaled again, together with the next.
        if running >= MILLISECOND or 10 * running >= enabled:
            self._sums[key], self._summed[key] = estimate, self._latest[key]

    def _unsummed(self, key: tuple[str, int]) -> tuple[int, int, int]:
        latest, summed = self._latest[key], self._summed[key]
        return latest[0] - summed[0], latest[1] - summed[1], latest[2] - summed[2]

    def _totals(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for (name, _), estimate in self._estimates.items():
            if name not in self.uncounted:
                totals[name] = totals.get(name, 0.0) + estimate * self._scales[name]
        return totals


class Counters:
    """Some groups, counting one thread on any CPU, or one CPU. Never a thread on one CPU: that looks multiplexed."""

    def __init__(self, groups: Sequence[Group], pid: int, cpu: int, flags: int = 0) -> None:
        self.groups = groups = [group for group in groups if cpu < 0 or group[0].cpus is None or cpu in group[0].cpus]
        self.tally = Tally(groups, one_thread=cpu < 0)
        self._always_enabled = pid == -1 and bool(groups)
        self._sizes = [HEADER + len(group) for group in groups]
        self._attrs = [encoding.attr for group in groups for encoding in group]
        self.leaders: list[int] = []
        self._fds: list[int] = []
        self._readings: list[Reading] = []
        self._totals: dict[str, float] = {}
        try:
            for group in groups:
                fds = open_group([encoding.attr for encoding in group], pid, cpu, flags)
                self._fds += fds
                self.leaders.append(fds[0])
                abi.enable(fds[0])
        except OSError:
            self.close()
            raise

    def account(self, readings: list[Reading]) -> dict[str, float] | None:
        """Totals since opening. None if the kernel has detached the groups, as when their CPU went offline."""
        if readings != self._readings:
            if list(map(len, readings)) != self._sizes:
                return None
            self._readings, self._totals = readings, self.tally.update(readings)
        elif self._always_enabled:  # Its clock has stopped, so the CPU left and came back between two readings.
            return None
        return self._totals

    def close(self) -> None:
        for attr in self._attrs if self._fds else ():
            access.before_closing(attr)
        abi.close_all(self._fds)
