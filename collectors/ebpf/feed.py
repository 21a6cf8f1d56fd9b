"""One subscriber's share of the batches, as records. It names only the tasks that this subscriber may see."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

from profiler_daemon import records
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import Emit
from profiler_daemon.collectors.ebpf.batch import KERNEL_TASK, Batch, Seen, Who
from profiler_daemon.collectors.tree import Tree
from profiler_daemon.records import FOREVER, Record, Series, declare
from profiler_daemon.units import MILLISECOND, SECOND

_WATCHED = declare(records.WAITS_WATCHED, "Waits watched", "", "state", "host", states=("no", "yes"))
_WAKE_UP = declare(records.WAKE_UP, "Wake-up", "", "state", "thread", states=records.WAIT_REASONS)
_REQUESTS = declare("block_io_requests", "Block I/O requests", "events", "counter", "process")
_LATENCY = declare("block_io_latency_seconds", "Block I/O latency", "seconds", "gauge", "process")
_TITLES = {records.WOKEN_BY: "Woken by", records.HELD_BY: "CPU held by"}
_ALL = (_WAKE_UP.name, *_TITLES, _REQUESTS.name, _LATENCY.name)
_IO_INTERVAL = 100 * MILLISECOND
_MOST_NAMES = 2048  # Each is a series, which both ends keep.
_DROPPED = "threads switched faster than eBPF's events were read, or there were too many threads"
_MISSED = "the kernel did not report the end of a sleep to eBPF, so that sleep has no reason"
_MOST_GAPS = 8  # For one thread in one batch. More missed sleeps than that share a gap.


class _Member(NamedTuple):
    process: int
    pid: int | None  # As the job knows them.
    tid: int | None
    start: int
    end: int = FOREVER


class Feed:
    def __init__(self, tree: Tree, is_operator: Callable[[], bool], emit: Emit) -> None:
        self.has_changed = True  # Whether the tree's threads are others than when this was last cleared.
        self._tree, self._is_operator, self._emit = tree, is_operator, emit
        self._members: dict[int, _Member] = {}  # An ended thread stays until its last events have come.
        self._ended: set[int] = set()
        self._pending: list[Batch] = []
        self._watched_until: int | None = None
        self._requests: dict[int, int] = {}
        self._names: set[str] = set()
        tree.listeners.append(self._note)

    @property
    def tids(self) -> set[int]:
        return set(self._tree.threads)

    def take(self, batch: Batch) -> None:
        """It is held until `flush`, since the tree may not have heard of its newest threads yet."""
        if self._watched_until is None:
            self._sample(_WATCHED, batch.end, 0, 1)
        self._watched_until = batch.end
        self._pending.append(batch)

    def flush(self) -> None:
        names: dict[Who, str] = {}
        for batch in self._pending:
            if batch.drops:
                gap = records.gap("ebpf", batch.start, batch.end, _DROPPED, count=batch.drops, series=_ALL)
                self._emit(records.packet(gap))
            completed: dict[int, list[tuple[int, int]]] = {pid: [] for pid in self._tree.processes}
            for tid in batch.threads.keys() & self._members.keys():
                seen, member = Seen(*batch.threads[tid]), self._members[tid]
                self._send_waits(tid, member, seen, names)
                self._send_missed(tid, member, seen)
                own = [(end, end - start) for start, end in seen.block_io if member.start <= start <= member.end]
                completed.setdefault(member.process, []).extend(own)
            self._send_block_io(batch, completed)
        if self._pending or self._watched_until is None:
            self._drop_ended(self._pending[-1].start if self._pending else FOREVER)
        self._pending.clear()

    def interrupt(self, reason: str, until: int) -> None:
        if self._watched_until is not None:
            self._sample(_WATCHED, self._watched_until, 0, 0)
            self._emit(records.packet(records.gap("ebpf", self._watched_until, until, reason, series=_ALL)))
            self._watched_until = None

    def close(self) -> None:
        self._tree.listeners.remove(self._note)

    def _note(self, task: Record) -> None:
        key, self.has_changed = task["key"], True
        if "start" in task:
            self._members[key] = _Member(task["process"], task.get("pid"), task.get("tid"), task["start"])
            self._ended.discard(key)
        elif key in self._members:
            self._members[key] = self._members[key]._replace(end=task["end"])
            self._ended.add(key)

    def _drop_ended(self, before: int) -> None:
        # An exiting process still wakes others, as when its pipes close, after its end is recorded.
        for key in [key for key in self._ended if self._members[key].end < before - SECOND]:
            self._ended.remove(key)
            del self._members[key]

    def _send_waits(self, tid: int, member: _Member, seen: Seen, names: dict[Who, str]) -> None:
        first, last = _during(member, seen.wake_times)
        if first < last:
            times = seen.wake_times[8 * first : 8 * last]
            self._emit(records.samples(_WAKE_UP, times, tid, seen.reasons[first:last], "B"))
        for name, tasks in ((records.WOKEN_BY, seen.wakers), (records.HELD_BY, seen.holders)):
            for fields, times in tasks:
                first, last = _during(member, times)
                if first < last:
                    if (who := Who(*fields)) not in names:
                        names[who] = self._name(who)
                    series = declare(name, _TITLES[name], "events", "delta", "thread", labels=(("task", names[who]),))
                    self._emit(records.samples(series, times[8 * first : 8 * last], tid, 1.0))

    def _send_missed(self, tid: int, member: _Member, seen: Seen) -> None:
        spans = [(start, end, 1) for start, end in seen.missed if member.start <= start <= member.end]
        if len(spans) > _MOST_GAPS:
            spans = [(spans[0][0], spans[-1][1], len(spans))]
        for start, end, count in spans:
            gap = records.gap("ebpf", start, end, _MISSED, count=count, series=(_WAKE_UP.name, *_TITLES), key=tid)
            self._emit(records.packet(gap))

    def _name(self, who: Who) -> str:
        """A waker has a tid. A holder has only a pid, which is its main thread's tid."""
        number = who.tid or who.pid
        if (member := self._members.get(number)) and member.process == who.pid and self._is_current(member):
            number = member.tid or number
        elif not who.pid:
            return "a kernel thread" if who.kind == KERNEL_TASK else "a process outside the daemon's container"
        elif not self._is_operator():
            if who.kind == KERNEL_TASK:
                return "a kernel thread"
            if (process := processes.identify(who.pid)) is None:
                return "a process that has exited"
            if not self._tree.may_see(process):
                return "another pod's process" if process.container.pod else "another user's process"
        name = f"{who.name} ({number})"
        if len(self._names) < _MOST_NAMES:
            self._names.add(name)
        return name if name in self._names else "another task"

    def _is_current(self, member: _Member) -> bool:
        """False once it has become another's, as by a setuid exec."""
        process = None if member.end == FOREVER else processes.identify(member.process)
        return process is None or self._tree.may_see(process)

    def _send_block_io(self, batch: Batch, completed: dict[int, list[tuple[int, int]]]) -> None:
        before, self._requests = self._requests, {}
        for pid, requests in completed.items():
            if not requests and pid not in before:
                continue
            if pid not in before:
                self._sample(_REQUESTS, batch.start, pid, 0)
            requests.sort()
            for time in range(batch.start + _IO_INTERVAL, batch.end - _IO_INTERVAL // 2, _IO_INTERVAL):
                self._sample(_REQUESTS, time, pid, before.get(pid, 0) + bisect_left(requests, (time, 0)))
            self._requests[pid] = before.get(pid, 0) + len(requests)
            self._sample(_REQUESTS, batch.end, pid, self._requests[pid])
            if requests:
                times, latencies = zip(*requests, strict=True)
                seconds = array("d", [latency / SECOND for latency in latencies])
                self._emit(records.samples(_LATENCY, array("q", times).tobytes(), pid, seconds.tobytes()))

    def _sample(self, series: Series, time: int, key: int, value: float) -> None:
        # Without rows it is never dropped, which would turn the meaning of all that follows.
        packet = records.samples(series, array("q", [time]).tobytes(), key, float(value))
        self._emit(packet._replace(rows=0) if series is _WATCHED else packet)


def _during(member: _Member, packed: bytes) -> tuple[int, int]:
    """The range of the times at which the thread was this subscriber's to see."""
    times = memoryview(packed).cast("q")
    return bisect_left(times, member.start), bisect_right(times, member.end)
