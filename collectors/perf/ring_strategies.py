"""Three ways to get a job's switch records and stamped events into rings.

`InheritedRings` needs no privilege and misses no thread, but takes threads × CPUs × streams descriptors.
`CpuRings` takes CPUs × streams, but needs CAP_PERFMON and records the whole host, which is then filtered.
`ThreadRings` takes threads × streams, but starts on a new thread only once the daemon has seen it.
"""

import mmap
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple

from profiler_daemon.collectors.base import UnavailableError, Watcher
from profiler_daemon.collectors.perf import abi, access
from profiler_daemon.collectors.perf.streams import TASKS, Batch, Stream, StreamRing, attr_of, take_batch
from profiler_daemon.units import MIB

NO_LOCKED_MEMORY = (
    "there is no locked memory left for perf's ring buffers. "
    "Raise `ulimit -l` or kernel.perf_event_mlock_kb, or give the daemon CAP_IPC_LOCK."
)


class RingMemory(NamedTuple):
    """The most that one job's rings may take."""

    configured: int
    lockable: int | None


class Rings:
    """Hands what its rings hold to each listener."""

    name: ClassVar[str]

    def __init__(self, streams: Sequence[Stream], watcher: Watcher) -> None:
        self.streams = tuple(streams)
        self.listeners: list[Callable[[list[Batch]], None]] = []
        self.shrunk = False  # Whether the limit on locked memory made its rings smaller.
        self.memory = 0
        self._sizes: dict[int, int] = {}
        self._watcher = watcher
        self._rings: dict[int, list[StreamRing]] = {}  # By CPU, or by thread: one for each stream.

    def follow(self, tid: int) -> None:
        """Start on a thread that nothing covers yet."""

    def forget(self, tid: int) -> None:
        """The thread has ended and its records were taken."""

    def descriptors(self) -> int:
        """From any thread."""
        return sum(len(ring.fds) + 1 for rings in self._rings.copy().values() for ring in rings)

    def drain(self, final: bool = False) -> None:
        if batches := self._take(self._rings.values(), final):
            for listener in list(self.listeners):
                listener(batches)

    def _take(self, places: Iterable[list[StreamRing]], final: bool) -> list[Batch]:
        # A thread's fork is recorded before it runs. Taken last, the forks cover every record taken before.
        by_stream = sorted(zip(*places, strict=True), key=lambda rings: rings[0].stream.name == TASKS)
        return [batch for rings in by_stream if (batch := take_batch(rings, isinstance(self, CpuRings), final))]

    def close(self) -> None:
        for place in list(self._rings):
            self._close(place)

    def _close(self, place: int) -> None:
        self.memory -= self._sizes.pop(place, 0)
        for ring in self._rings.pop(place, ()):
            self._watcher.unwatch(ring.fds[0])
            ring.close()

    def _map(self, places: Sequence[int], shift: int, open_owner: Callable[[Stream, int, int], int]) -> int:
        """Make each place's rings, 2**shift times smaller than the streams ask, or smaller if need be."""
        while True:
            sizes = [max(stream.ring_size >> shift, mmap.PAGESIZE) for stream in self.streams]
            if all(self._map_one(place, sizes, open_owner) for place in places):
                return shift
            for place in places:
                self._close(place)
            if max(sizes) == mmap.PAGESIZE:
                raise UnavailableError(NO_LOCKED_MEMORY)
            shift += 1
            self.shrunk = True

    def _map_one(self, place: int, sizes: list[int], open_owner: Callable[[Stream, int, int], int]) -> bool:
        rings = self._rings[place] = []
        self._sizes[place] = sum(sizes)
        self.memory += sum(sizes)
        for stream, size in zip(self.streams, sizes, strict=True):
            owner = open_owner(stream, place, size)
            try:
                rings.append(StreamRing(stream, owner, size))
            except PermissionError:
                return False
            self._watcher.watch_edges(owner, self.drain)
        return True

    def _shift_to_fit(self, places: int, memory: RingMemory) -> int:
        wanted = places * sum(stream.ring_size for stream in self.streams)
        configured, lockable = (((wanted - 1) // (limit or wanted)).bit_length() for limit in memory)
        self.shrunk = lockable > configured
        return max(configured, lockable)


class InheritedRings(Rings):
    name = "inherit"

    def open(self, cpus: Sequence[int], memory: RingMemory) -> None:
        # The rings belong to idle events on the daemon itself, so that they outlive any thread of the job.
        self._map(
            cpus,
            self._shift_to_fit(len(cpus), memory),
            lambda stream, cpu, size: abi.open_event(attr_of(stream._replace(attr=access.DUMMY), 0, size), 0, cpu),
        )

    def follow(self, tid: int) -> None:
        # An inherited event that is not bound to a CPU cannot have a ring.
        for cpu, rings in self._rings.items():
            for ring in rings:
                ring.fds.append(abi.open_event(attr_of(ring.stream, abi.INHERIT), tid, cpu))
                abi.set_output(ring.fds[-1], ring.fds[0])
                abi.enable(ring.fds[-1])


class CpuRings(Rings):
    """Shared by a user's subscriptions with the same streams, so that eight ranks record the host only once."""

    name = "cpu"

    def open(self, cpus: Sequence[int], memory: RingMemory) -> None:
        self._map(
            cpus,
            self._shift_to_fit(len(cpus), memory),
            lambda stream, cpu, size: abi.open_event(attr_of(stream, 0, size), -1, cpu),
        )
        for rings in self._rings.values():
            for ring in rings:
                abi.enable(ring.fds[0])


class ThreadRings(Rings):
    name = "thread"

    def open(self, threads: int, memory: RingMemory) -> None:
        """Size the rings so that as many threads again can be born."""
        self._shift = self._shift_to_fit(2 * threads + 8, memory._replace(configured=min(memory.configured, 64 * MIB)))

    def descriptors(self) -> int:
        return 2 * len(self.streams) * len(self._rings)  # Asked for each new thread, so not a sum over all.

    def follow(self, tid: int) -> None:
        try:
            self._shift = self._map(
                [tid], self._shift, lambda stream, tid, size: abi.open_event(attr_of(stream, 0, size), tid, -1)
            )
        except OSError:
            self._close(tid)
            raise
        for ring in self._rings[tid]:
            abi.enable(ring.fds[0])

    def forget(self, tid: int) -> None:
        self._close(tid)

    def take_last(self, tid: int) -> list[Batch]:
        return self._take([self._rings.get(tid, [])], final=True)
