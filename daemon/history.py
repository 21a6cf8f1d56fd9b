"""The shared collectors' recent readings, bounded in time and in bytes.

The host and each user have a share of the memory. Room that one leaves unused is lent to the others, and taken back
first: the host is sure of half, and the users divide what it leaves equally.
"""

import contextlib
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import msgpack

from profiler_daemon import clock, records
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import EVERYONE, OPERATORS
from profiler_daemon.collectors.processes import Container, Process, Task, Tenant
from profiler_daemon.config.schema import MAX_INTERVAL, HistorySettings
from profiler_daemon.daemon.collector_scheduler import Delivery
from profiler_daemon.daemon.peer import Peer
from profiler_daemon.records import Packet, Record, Series

_OVERHEAD = 300  # Bytes of Python objects around an entry's data.

NamePod = Callable[[Container, int], Record | None]


@dataclass(eq=False)
class _Sighting:
    """A process as it was when it was read. Whoever takes its pid later inherits nothing."""

    process: Process
    task: Task
    first: int
    last: int


class _Entry(NamedTuple):
    time: int
    about: _Sighting | int  # EVERYONE or OPERATORS, if not a process.
    packet: Packet
    is_clock_pair: bool


@dataclass(eq=False)
class _Share:
    entries: deque[_Entry] = field(default_factory=deque)
    size: int = 0
    cut_at: int = 0  # The time of the newest entry that was dropped for want of memory.


class Reach(NamedTuple):
    """How far back history is whole, and why no further."""

    span: int
    bound: str


class History:
    is_waiting = False

    def __init__(self) -> None:
        self.settings = HistorySettings()
        self.size = 0
        self.busy: Iterable[Process] = ()
        self._host = _Share()
        self._users: dict[Tenant, _Share] = {}
        self._sightings: weakref.WeakValueDictionary[Process, _Sighting] = weakref.WeakValueDictionary()
        self._declarations: dict[tuple[str, bool], tuple[Series, ...]] = {}
        self._last_kept: dict[str, int] = {}
        self._unavailable: dict[str, dict[str, str]] = {}
        self._bound = "the daemon started"  # Why the host's entries go no further back.

    def reach(self, owners: Iterable[Tenant]) -> Reach:
        """Of the host's entries and those users', whichever end first."""
        if not self._host.entries:
            return Reach(0, self._bound)
        oldest = self._host.entries[0].time
        cut_at = max((self._users[owner].cut_at for owner in owners if owner in self._users), default=0)
        if cut_at > oldest:
            return Reach(clock.now() - cut_at, "the user's share of history.memory is full")
        return Reach(clock.now() - oldest, self._bound)

    def interval_for(self, source: str) -> int | None:
        return MAX_INTERVAL if self.settings.duration else None

    def followed(self) -> Iterable[Process]:
        return self.busy

    def receive(self, delivery: Delivery) -> None:
        source, reading = delivery.source, delivery.reading
        if not self.settings.duration:
            return
        self._unavailable[source] = delivery.unavailable
        if delivery.gap:
            self._keep(reading.time, EVERYONE, delivery.gap)
        # A subscriber's faster pace would only push older readings out.
        is_due = reading.time - self._last_kept.get(source, -records.FOREVER) >= delivery.interval * 0.9
        if not (is_due or delivery.was_asked_for):
            return
        self._last_kept[source] = reading.time
        by_pid = {process.pid: process for process in reading.processes}
        for about, packet in delivery.packets.items():
            # One tuple of declarations serves every reading that has the same ones.
            known = self._declarations.get((source, about > 0))
            series = self._declarations[source, about > 0] = known if known == packet.series else packet.series
            if about in (EVERYONE, OPERATORS):
                self._keep(reading.time, about, packet._replace(series=series))
            elif sighting := self._sight(by_pid[about], reading.time):
                self._keep(reading.time, sighting, packet._replace(series=series))

    def receive_spans(self, process: Process, packet: Packet, task: Task | None = None) -> None:
        """`task` is the job as it attached. It may have exited by the time that its last steps are read."""
        if self.settings.duration and (sighting := self._sight(process, packet.end, task)):
            sighting.first = min(sighting.first, packet.start)
            self._keep(clock.now(), sighting, packet)

    def _sight(self, process: Process, time: int, task: Task | None = None) -> _Sighting | None:
        sighting = self._sightings.get(process)
        if sighting is None:
            with contextlib.suppress(OSError):  # No descriptor is left, so its history begins with a later reading.
                current = processes.read_task(process.pid, process.pid)
                if current and processes.identify(process.pid) == process:
                    task = current
            if task is None:
                return None
            sighting = self._sightings[process] = _Sighting(process, task, time, time)
        sighting.last = max(sighting.last, time)
        return sighting

    def tick(self) -> None:
        if self.settings.duration:
            pair = clock.pair()
            self._keep(pair["monotonic"], EVERYONE, records.packet(pair), is_clock_pair=True)
        oldest = clock.now() - self.settings.duration
        for share in (self._host, *self._users.values()):
            self._expire(share, oldest)
        self._users = {owner: share for owner, share in self._users.items() if share.entries or share.cut_at > oldest}
        self._make_room()

    def _keep(self, time: int, about: _Sighting | int, packet: Packet, is_clock_pair: bool = False) -> None:
        share = self._users.setdefault(about.process.tenant, _Share()) if isinstance(about, _Sighting) else self._host
        share.entries.append(_Entry(time, about, packet, is_clock_pair))
        share.size += _weight(packet)
        self.size += _weight(packet)
        self._expire(share, time - self.settings.duration)
        self._make_room()

    def _expire(self, share: _Share, oldest: int) -> None:
        while share.entries and share.entries[0].time <= oldest:
            self._drop_oldest(share, "history.duration ends")

    def _make_room(self) -> None:
        memory = self.settings.memory
        while self.size > memory:
            share = self._host if 2 * self._host.size > memory else max(self._users.values(), key=attrgetter("size"))
            share.cut_at = max(share.cut_at, share.entries[0].time)
            self._drop_oldest(share, "history.memory is full")

    def _drop_oldest(self, share: _Share, why: str) -> None:
        weight = _weight(share.entries.popleft().packet)
        share.size -= weight
        self.size -= weight
        if share is self._host:
            self._bound = why

    def has_seen(self, pid: int, peer: Peer) -> bool:
        return any(process.pid == pid and peer.may_see(process) for process in list(self._sightings))

    def replay(
        self, peer: Peer, last: int | None, pid: int | None, name_pod: NamePod = lambda *_: None
    ) -> Iterator[Packet]:
        """What this peer may see of the `last` nanoseconds. With `pid`, of no process but that one's family."""
        self.tick()
        since = -records.FOREVER if last is None else clock.now() - last
        # Start at a clock pair, since a recording covers the time between its first and its last.
        pairs = (entry.time for entry in reversed(self._host.entries) if entry.is_clock_pair and entry.time <= since)
        since = next(pairs, since)
        owners = {owner for owner in self._users if peer.is_operator or owner == peer.tenant}
        shares = (self._host, *(self._users[owner] for owner in owners))
        entries = [entry for share in shares for entry in share.entries if entry.time >= since]
        entries.sort(key=attrgetter("time"))
        sighted = {entry.about: None for entry in entries if isinstance(entry.about, _Sighting)}
        shown = [each for each in sighted if peer.may_see(each.process)]
        if pid is not None:
            shown = _family(shown, pid)
            owners = {each.process.tenant for each in shown} or owners
        allowed = {EVERYONE, *shown, *([OPERATORS] if peer.is_operator else [])}

        yield records.packet({"type": "note", "source": "history", **self.reach(owners)._asdict()})
        for unavailable in list(self._unavailable.values()):
            for name, reason in unavailable.items():
                yield records.packet(records.unavailable(name, reason))
        # Each pod's job may be its pid 1. A recording tells jobs apart by pid, so these go by the node's.
        claims = Counter(inner for inner, _ in {(each.task.pids[-1], each.process.container) for each in shown})
        renamed = {each for each in shown if claims[each.task.pids[-1]] > 1}
        for each in sorted(shown, key=lambda each: each.first):
            key, task = each.process.pid, each.task
            own = key if each in renamed else task.pids[-1]
            ids = {"key": key, "process": key, "pid": own, "tid": own, "parent": task.parent}
            yield records.packet({"type": "task", **ids, "name": task.name, "start": each.first, "end": each.last})
            if named := name_pod(each.process.container, own):
                yield records.packet(named)
        for entry in (each for each in entries if each.about in allowed):
            yield (
                _by_outer_pid(entry.packet, entry.about)
                if isinstance(entry.about, _Sighting) and entry.about in renamed
                else entry.packet
            )
        yield records.packet({"type": "end", "reason": "stopped"})


def _by_outer_pid(packet: Packet, sighting: _Sighting) -> Packet:
    record = msgpack.unpackb(packet.data)
    return packet._replace(data=records.pack(record | {"pid": sighting.process.pid})) if "pid" in record else packet


def _weight(packet: Packet) -> int:
    return len(packet.data) + _OVERHEAD


def _family(sightings: list[_Sighting], pid: int) -> list[_Sighting]:
    found = [each for each in sightings if each.process.pid == pid]
    for member in found:
        found += [each for each in sightings if each.task.parent == member.process.pid and each not in found]
    return found
