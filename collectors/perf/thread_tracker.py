"""Keeps a job's tree, and the events that each thread needs, in step with its forks and exits."""

import functools
import struct
from collections.abc import Callable, Iterable

from profiler_daemon import clock, records
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.assignment import NO_DESCRIPTORS, Assignment
from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf import abi, access
from profiler_daemon.collectors.perf.ring import Other
from profiler_daemon.collectors.perf.ring_strategies import InheritedRings, Rings, ThreadRings
from profiler_daemon.collectors.perf.sampler import Sampler
from profiler_daemon.collectors.perf.streams import TASKS, Batch
from profiler_daemon.collectors.processes import Process
from profiler_daemon.errors import describe
from profiler_daemon.records import FOREVER
from profiler_daemon.units import SECOND

_NOT_YET = "a new thread's events were not open yet"
_DETACHED = "the kernel detached its events, as it does at a setuid exec. Set collectors.perf.strategy to cpu."
_PF_EXITING = 4
# Opening events slows the thread too. Past this many births in one poll, only those that live to the next get them.
_PROMPT_BIRTHS = 64


def _is_live(pid: int, tid: int) -> bool:
    """/proc goes on listing a thread for a while after its exit record."""
    try:
        return not int(processes.stat_fields(f"/proc/{pid}/task/{tid}/stat")[6]) & _PF_EXITING
    except (*processes.GONE, IndexError):
        return False


class ThreadTracker:
    def __init__(
        self, job: Assignment, stamped: Iterable[str], sampler: Sampler, forward: Callable[[list[Batch]], None]
    ) -> None:
        """`stamped` names the series that come through the rings. `forward` gets an ended thread's last records."""
        self.rings: Rings = Rings((), job.watcher)
        self.ended: dict[int, int] = {}  # When each thread ended whose last records may still be in a ring.
        self.has_lost_records = False  # Of forks and exits, since the last comparison with /proc.
        self._job, self._tree = job, job.tree
        self._stamped, self._sampler, self._forward = list(stamped), sampler, forward
        self._early: list[Other] = []
        self._births = 0
        self._deferred: dict[int, Callable[[], None]] = {}
        self._strays: set[int] = set()
        self._reconciled = clock.now()

    def start(self, rings: Rings, whole_until: int) -> None:
        """On the threads that exist already."""
        self.rings = rings
        for tid, (_, process) in self._tree.find().items():
            if self._add(tid, process, None, 0):  # After a hotplug it is in the tree already.
                self._sample(tid, None)
        if isinstance(rings, ThreadRings):  # It did not hear of a thread whose parent was not open yet.
            self.reconcile(whole_until, final=False)

    def needs_reconciling(self, now: int) -> bool:
        may_be_crowded = self._births > _PROMPT_BIRTHS and not self._tree.shedding.is_active
        return self.has_lost_records or may_be_crowded or now - self._reconciled >= SECOND

    def start_deferred(self) -> None:
        """Call at each poll."""
        deferred, self._deferred, self._births = self._deferred, {}, 0
        for start in deferred.values():
            start()

    def reconcile(self, whole_until: int, final: bool) -> None:
        """Drain the rings, and mend from /proc what lost or reordered fork and exit records left wrong."""
        known, lost, since = set(self._tree.threads), self.has_lost_records, self._reconciled
        self._reconciled, self.has_lost_records = clock.now(), False
        found = self._tree.find()
        self.rings.drain(final)
        for tid in known - found.keys():  # It has ended, or has been shed.
            self._end(tid, whole_until)
        known.update(self._tree.threads, self._deferred)
        unknown = {tid for tid in found.keys() - known if _is_live(found[tid][0], tid)}
        # Unless its fork was lost, a thread that is unknown to inherited events does not have them.
        # /proc lists a thread just before its fork is recorded, so give that until the next round.
        detached = isinstance(self.rings, InheritedRings) and not lost and not self.has_lost_records
        suspects, self._strays = self._strays, unknown if detached else set()
        for tid in unknown & suspects if detached else unknown:
            self._adopt(tid, found[tid][1])
            end, reason = (FOREVER, _DETACHED) if detached else (clock.now(), _NOT_YET)
            self._emit(records.gap("perf", since, end, reason, count=None if detached else 0, key=tid))

    def end_invisible(self, whole_until: int) -> None:
        """The exit record of a setuid exec may be among those that were lost."""
        for pid, process in list(self._tree.processes.items()):
            if not self._tree.is_visible(process):
                for tid in self._tree.threads_of(pid):
                    self._end(tid, whole_until)

    def receive(self, new: list[Other]) -> None:
        """Fork, exit and rename records."""
        # The CPUs' rings are taken one by one, so a record can come one round before the fork that it follows.
        early, self._early = set(self._early), []
        for record in sorted([*early, *new], key=lambda record: record.time):
            if not self._task_record(record) and record not in early:
                self._early.append(record)

    def _task_record(self, record: Other) -> bool:
        """Whether it is about the job."""
        tree = self._tree
        if record.type == abi.RECORD_FORK:
            pid, parent, tid = struct.unpack_from("=III", record.body)
            if pid not in tree.processes and parent not in tree.processes:
                return False
            # Until it execs, a child has its parent's owner, even if it is gone by now.
            process = tree.processes.get(pid) or processes.identify(pid) or tree.processes[parent]._replace(pid=pid)
            if tid not in tree.threads and tree.may_see(process):
                self._born(tid, process, record.time, parent)
        elif record.type == abi.RECORD_EXIT:
            (tid,) = struct.unpack_from("=8xI", record.body)
            if tid not in tree.threads:
                return False
            self._end(tid, record.time)
        elif record.type == abi.RECORD_COMM:
            pid, tid = struct.unpack_from("=II", record.body)
            if record.misc & abi.MISC_COMM_EXEC and tid not in tree.threads and pid in tree.processes:
                self._take_over(tree.processes[pid], record.time)
            if tid not in tree.threads:
                return False
            tree.rename(tid, record.body[8:-16].partition(b"\0")[0].decode(errors="replace"))
        return True

    def _take_over(self, process: Process, time: int) -> None:
        """A thread that execs takes the main thread's id, and its own ends with no record."""
        for tid in self._tree.threads_of(process.pid):
            self._end(tid, time)
        if self._tree.is_visible(process):
            self._adopt(process.pid, process, time)

    def _born(self, tid: int, process: Process, time: int, parent: int) -> None:
        if not self._tree.shedding.admit(process.pid, tid):
            return
        self._births += 1
        if self._births <= _PROMPT_BIRTHS:
            self._adopt(tid, process, time, parent)
        elif isinstance(self.rings, ThreadRings):
            self._deferred[tid] = functools.partial(self._adopt, tid, process, time, parent)
        else:
            self._add(tid, process, time, parent)
            self._deferred[tid] = functools.partial(self._sample, tid, time)

    def _adopt(self, tid: int, process: Process, born: int | None = None, parent: int = 0) -> None:
        """Start on a thread: one that has just been `born`, or one that was found."""
        is_wanted = tid not in self._tree.threads and self._tree.shedding.admit(process.pid, tid)
        if is_wanted and self._add(tid, process, born, parent):
            self._sample(tid, born)

    def _add(self, tid: int, process: Process, born: int | None, parent: int) -> bool:
        """Put it in the tree and the rings. False if it was found, but is gone."""
        own_rings = isinstance(self.rings, ThreadRings)
        failure = self._try(self.rings, tid, 2 * len(self.rings.streams)) if own_rings else None
        opened = clock.now()
        task = processes.read_task(process.pid, tid)
        if task is None and born is None:
            self.rings.forget(tid)
            return False
        if born is not None and not own_rings:
            start, state = born, "runnable"
        else:
            start, state = opened, "on_cpu" if task and task.state == "R" else "blocked"
        details = {"parent": parent} if tid == process.pid and parent else {}
        self._tree.add(tid, process, start, task, state=state, **details)
        if own_rings:
            if not self._tree.holds(tid):
                self.rings.forget(tid)
                failure = _NOT_YET
            self._say_missed(tid, self._stamped, born, opened, failure)
            if failure == _NOT_YET:  # It ended unseen, so no exit record will come.
                self._end(tid, opened)
        return True

    def _sample(self, tid: int, born: int | None) -> None:
        if not self._sampler.names or self._sampler.follows(tid):
            return
        failure: str | None = _NOT_YET
        if tid in self._tree.threads:
            failure = self._try(self._sampler, tid, self._sampler.cost)
            if not self._tree.holds(tid):
                self._sampler.forget(tid)
                failure = _NOT_YET
        self._say_missed(tid, self._sampler.names, born, clock.now(), failure)

    def _say_missed(self, tid: int, names: Iterable[str], born: int | None, opened: int, failure: str | None) -> None:
        if failure or born is not None:
            reason = failure or _NOT_YET
            end, count = (opened, 0) if reason == _NOT_YET else (FOREVER, None)
            self._emit(records.gap("perf", born or opened, end, reason, count=count, series=names, key=tid))

    def _try(self, target: Rings | Sampler, tid: int, cost: int) -> str | None:
        """Why the thread cannot be followed, if it cannot."""
        if self._job.spare() < cost:
            return NO_DESCRIPTORS
        try:
            target.follow(tid)
        except ProcessLookupError:
            return _NOT_YET
        except OSError as error:
            return access.explain_for_thread(error, tid)
        except UnavailableError as error:
            return describe(error)
        return None

    def _end(self, tid: int, time: int) -> None:
        if tid not in self._tree.threads:
            return
        if isinstance(self.rings, ThreadRings):
            last = self.rings.take_last(tid)
            self._forward(last)
            self.has_lost_records |= any(batch.others for batch in last if batch.stream == TASKS)
        self._sampler.forget(tid, time)
        self.rings.forget(tid)
        self._tree.remove(tid, time)
        self.ended[tid] = time

    def _emit(self, record: records.Record) -> None:
        self._job.emit(records.packet(record))
