"""Everything that the merge needs to put counts on a job's ops: its threads, their switches, and their events."""

import functools
import struct
from collections.abc import Callable, Iterable

from profiler_daemon import clock, records
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.assignment import NO_DESCRIPTORS, Assignment
from profiler_daemon.collectors.base import Cost, UnavailableError
from profiler_daemon.collectors.perf import abi, access, strategy
from profiler_daemon.collectors.perf.counters import plan_groups
from profiler_daemon.collectors.perf.encoding import online_cpus
from profiler_daemon.collectors.perf.ring import Other
from profiler_daemon.collectors.perf.ring_strategies import CpuTap, InheritedTap, Tap, ThreadTap
from profiler_daemon.collectors.perf.sampler import Sampler
from profiler_daemon.collectors.perf.streams import SWITCH_STREAM, TASK_STREAM, TASKS, Batch, stamped
from profiler_daemon.collectors.perf.tid_filter import TidFilter
from profiler_daemon.collectors.processes import Process
from profiler_daemon.errors import describe
from profiler_daemon.records import FOREVER, THREAD_STATE, THREAD_STATES, declare
from profiler_daemon.units import SECOND

_STATES = declare(THREAD_STATE, "State", "", "state", "thread", states=THREAD_STATES)
# With exclude_kernel the context-switches counter always reads 0, so count the records. They also give CPU time.
_DERIVED = {
    name: declare(name, name, unit, "delta", "thread", accuracy="exact", derive=derive)
    for name, unit, derive in (
        ("context-switches", "events", "switches"),
        ("context-switches:k", "events", "switches"),
        ("task-clock", "nanoseconds", "on_cpu"),
        ("cpu-clock", "nanoseconds", "on_cpu"),
    )
}
_NOT_YET = "a new thread's events were not open yet"
_DETACHED = "the kernel detached its events, as it does at a setuid exec. Set collectors.perf.strategy to cpu."
_CROWDED = "the job made so many threads that its events were opened again, on fewer of them"
_CROWDED_PERIOD = 16  # A stamp costs the job half a microsecond, and a crowded one has no time to spare.
_PF_EXITING = 4
# Opening events slows the thread too. Past this many births in one poll, only those that live to the next get them.
_PROMPT_BIRTHS = 64


def _is_live(pid: int, tid: int) -> bool:
    """/proc goes on listing a thread for a while after its exit record."""
    try:
        return not int(processes.stat_fields(f"/proc/{pid}/task/{tid}/stat")[6]) & _PF_EXITING
    except (*processes.GONE, IndexError):
        return False


class PerfFollower:
    def __init__(self, job: Assignment) -> None:
        self._job = job
        self._tree = job.tree
        counted = [event for event in job.events if event.name not in _DERIVED]
        encodings, reasons = access.usable(counted, job.roots.sys, per_thread=True)
        for encoding in encodings:
            if encoding.is_clock:  # Stamping it would interrupt the job every 10 µs.
                reasons[encoding.name] = "it is CPU time. Ask for it as task-clock."
        encodings = [encoding for encoding in encodings if encoding.name not in reasons]
        exact = [encoding for encoding in encodings if encoding.stamped]
        groups = plan_groups(encoding for encoding in encodings if not encoding.stamped)

        self._tree.find()  # Which finds out whether the job is crowded.
        streams = [stamped(each, _CROWDED_PERIOD if self._tree.shedding.is_active else 1) for each in exact]
        self._streams = [TASK_STREAM, SWITCH_STREAM, *streams]
        self._periods = {each.name: each.attr.period for each in streams}
        self._series = {THREAD_STATE: _STATES} | {
            each.name: each.series("delta", "thread", accuracy="exact" if self._periods[each.name] == 1 else "sampled")
            for each in exact
        }
        self._sampler = Sampler(groups, job.settings.sample_period, job.emit)
        self._ended: dict[int, int] = {}  # When each thread ended whose last records may still be in a ring.
        self._early: list[Other] = []
        self._tid_filter = TidFilter(())
        self._births = 0
        self._deferred: dict[int, Callable[[], None]] = {}
        self._strays: set[int] = set()
        self._note: records.Record = {}
        self._failure: Exception | None = None
        self._lost_tasks = False
        self._reconciled = self._whole_until = clock.now()
        self._tap: Tap = Tap((), job.watcher)
        try:
            self._open(online_cpus(job.roots.sys))
        except BaseException:
            self.close()
            raise
        for name, reason in reasons.items():
            self._emit(records.unavailable(name, reason))
        # A series is declared even if it gets no sample: that is how a count of zero differs from no count.
        declared = [*self._series.values(), *(_DERIVED[each.name] for each in job.events if each.name in _DERIVED)]
        declared += [each.series("rate", "thread", accuracy="sampled") for group in groups for each in group]
        job.emit(records.Packet(b"", tuple(declared)))

    def _open(self, cpus: frozenset[int]) -> None:
        self._cpus = cpus
        self._tap = strategy.open_tap(self._job, self._streams, cpus, sampled=bool(self._sampler.names))
        self._tap.listeners.append(self._receive)
        for tid, (_, process) in self._tree.find().items():
            if self._add(tid, process, None, 0):  # After a hotplug it is in the tree already.
                self._sample(tid, None)
        if isinstance(self._tap, ThreadTap):  # It did not hear of a thread whose parent was not open yet.
            self._reconcile(final=False)
        self._describe()

    def _describe(self) -> None:
        shrunk = self._tap.shrunk or self._sampler.shrunk
        note = {"type": "note", "source": "perf", "strategy": self._tap.name, "rings_shrunk": shrunk}
        if note != self._note:
            self._note = note
            self._emit(note)

    def poll(self, final: bool = False) -> None:
        now = clock.now()
        shedding = self._tree.shedding
        may_be_crowded = self._births > _PROMPT_BIRTHS and not shedding.is_active
        if not (final or self._lost_tasks or may_be_crowded) and now - self._reconciled < SECOND:
            self._tap.drain(final)
        else:
            self._reconcile(final)
        if self._failure:
            raise self._failure
        deferred, self._deferred, self._births = self._deferred, {}, 0
        for start in deferred.values():
            start()
        self._sampler.drain(final)
        if not isinstance(self._tap, ThreadTap):
            if (cpus := online_cpus(self._job.roots.sys)) != self._cpus:
                self._reopen(cpus, self._whole_until, "a CPU went online or offline")
            elif shedding.is_active and not final:
                self._reopen(cpus, now, _CROWDED, count=0)
        shedding.poll(self._whole_until)
        self._describe()
        self._whole_until = now

    @property
    def has_samplers(self) -> bool:
        """Their rings are small, and wake nobody when they fill."""
        return bool(self._sampler.names)

    def drain_samplers(self) -> None:
        self._sampler.drain()

    def _reopen(self, cpus: frozenset[int], since: int, reason: str, count: int | None = None) -> None:
        self._sampler.drain(final=True)
        self.close()
        self._open(cpus)
        self._emit(records.gap("perf", since, clock.now(), reason, count=count))

    def cost(self) -> Cost:
        sharers = max(1, len(self._tap.listeners))
        descriptors = self._tap.descriptors() // sharers + self._sampler.descriptors()
        return Cost(descriptors, self._tap.memory // sharers + self._sampler.memory)

    def close(self) -> None:
        if self._receive in self._tap.listeners:
            self._tap.listeners.remove(self._receive)
        strategy.release(self._tap)
        self._sampler.close()

    def _reconcile(self, final: bool) -> None:
        """Mend what lost or reordered fork and exit records left wrong."""
        known, lost, since = set(self._tree.threads), self._lost_tasks, self._reconciled
        self._reconciled, self._lost_tasks = clock.now(), False
        found = self._tree.find()
        self._tap.drain(final)
        for tid in known - found.keys():  # It has ended, or has been shed.
            self._end(tid, self._whole_until)
        known.update(self._tree.threads, self._deferred)
        unknown = {tid for tid in found.keys() - known if _is_live(found[tid][0], tid)}
        # Unless its fork was lost, a thread that is unknown to inherited events does not have them.
        # /proc lists a thread just before its fork is recorded, so give that until the next round.
        detached = isinstance(self._tap, InheritedTap) and not lost and not self._lost_tasks
        suspects, self._strays = self._strays, unknown if detached else set()
        for tid in unknown & suspects if detached else unknown:
            self._adopt(tid, found[tid][1])
            end, reason = (FOREVER, _DETACHED) if detached else (clock.now(), _NOT_YET)
            self._emit(records.gap("perf", since, end, reason, count=None if detached else 0, key=tid))

    def _receive(self, batches: list[Batch]) -> None:
        """The tap calls this, also from its watcher and on another subscription's behalf, so it must not raise."""
        try:
            ended_earlier, self._ended = self._ended, {}
            tasks = [batch for batch in batches if batch.stream == TASKS]
            self._follow_tasks([other for batch in tasks for other in batch.others])
            if not isinstance(self._tap, CpuTap):
                self._forward(batches)
                return
            if any(batch.losses for batch in tasks):
                self._end_invisible()
            ended = ended_earlier | self._ended
            self._forward(self._own_part(batch, ended) for batch in batches)
        except Exception as error:
            self._failure = error

    def _own_part(self, batch: Batch, ended: dict[int, int]) -> Batch:
        """A CPU's events go on recording a task after a setuid exec, but the kernel marks that with an exit record."""
        threads = self._tree.threads
        if not ended:
            if self._tid_filter.tids != threads.keys():
                self._tid_filter = TidFilter(threads)
            return batch.only(self._tid_filter.mask(batch.tids))
        rows = zip(batch.tids, batch.times, strict=True)
        return batch.only(bytes([tid in threads or time <= ended.get(tid, 0) for tid, time in rows]))

    def _end_invisible(self) -> None:
        """The exit record of a setuid exec may be among those that were lost."""
        for pid, process in list(self._tree.processes.items()):
            if not self._tree.is_visible(process):
                for tid in self._tree.threads_of(pid):
                    self._end(tid, self._whole_until)

    def _forward(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            for loss in batch.losses:
                names = [batch.stream]
                if batch.stream == TASKS:
                    # Threads may have come and gone unseen, so that a sum over all threads would be too low.
                    self._lost_tasks = True
                    names = [name for name in (*self._series, *self._sampler.names) if name != THREAD_STATE]
                self._emit(records.gap("perf", loss.start, loss.end, loss.reason, count=loss.count, series=names))
            if batch.times and (series := self._series.get(batch.stream)):
                each = self._periods.get(batch.stream, 1)
                values, code = (each, "d") if batch.values is None else (batch.values.tobytes(), batch.values.typecode)
                self._job.emit(records.samples(series, batch.times.tobytes(), batch.tids.tobytes(), values, code))

    def _follow_tasks(self, new: list[Other]) -> None:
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
        elif isinstance(self._tap, ThreadTap):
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
        """Put it in the tree and the tap. False if it was found, but is gone."""
        own_rings = isinstance(self._tap, ThreadTap)
        failure = self._try(self._tap, tid, 2 * len(self._streams)) if own_rings else None
        opened = clock.now()
        task = processes.read_task(process.pid, tid)
        if task is None and born is None:
            self._tap.forget(tid)
            return False
        if born is not None and not own_rings:
            start, state = born, "runnable"
        else:
            start, state = opened, "on_cpu" if task and task.state == "R" else "blocked"
        details = {"parent": parent} if tid == process.pid and parent else {}
        self._tree.add(tid, process, start, task, state=state, **details)
        if own_rings:
            if not self._tree.holds(tid):
                self._tap.forget(tid)
                failure = _NOT_YET
            self._say_missed(tid, self._series, born, opened, failure)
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

    def _try(self, target: Tap | Sampler, tid: int, cost: int) -> str | None:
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
        if isinstance(self._tap, ThreadTap):
            last = self._tap.take_last(tid)
            self._forward(last)
            self._lost_tasks |= any(batch.others for batch in last if batch.stream == TASKS)
        self._sampler.forget(tid, time)
        self._tap.forget(tid)
        self._tree.remove(tid, time)
        self._ended[tid] = time

    def _emit(self, record: records.Record) -> None:
        self._job.emit(records.packet(record))
