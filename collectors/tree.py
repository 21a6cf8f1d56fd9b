"""The threads of a process and its descendants, as far as one user may see them."""

import os
from collections.abc import Callable

from profiler_daemon import clock, records
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import Emit
from profiler_daemon.collectors.processes import Process, Task
from profiler_daemon.collectors.shedding import Shedding, ThreadLimits
from profiler_daemon.units import SECOND


class Tree:
    """Holds who is followed, and tells the subscriber with `task` records."""

    def __init__(
        self, root: Process, may_see: Callable[[Process], bool], emit: Emit, limits: ThreadLimits | None = None
    ) -> None:
        self.shedding = Shedding(limits, emit)
        self._listed = 0
        self.root = root
        self.may_see = may_see
        self.processes: dict[int, Process] = {}
        self.threads: dict[int, int] = {}  # tid: pid
        self._members: dict[int, set[int]] = {}
        self._emit = emit
        self._newest: bytes | None = None
        self._childless_until = 0
        self.listeners: list[Callable[[records.Record], None]] = []  # Each hears of every thread's start and end.
        task = processes.read_task(root.pid, root.pid)
        self._depth = len(task.pids) - 1 if task else 0  # The job's pid namespace, counted from ours.

    def find(self, *, new_children: bool = True) -> dict[int, tuple[int, Process]]:
        """Every thread that /proc lists now and that is not shed, with its pid and process. Orphans stay in."""
        found, now = {}, clock.now()
        since, self._listed = self._listed or now, now
        pending = [self.root.pid, *self.processes]
        seen = {os.getpid()}  # A private daemon can be its job's child.
        while pending:
            pid = pending.pop()
            if pid in seen:
                continue
            seen.add(pid)
            process = processes.identify(pid)
            known = self.root if pid == self.root.pid else self.processes.get(pid)
            if process is None or (known and known.started != process.started) or not self.may_see(process):
                continue
            if pid in self.processes:
                self.processes[pid] = process  # Its owner may have changed.
            threads = processes.list_threads(pid)
            # A listing can skip a live thread while others exit.
            unlisted = self._members.get(pid, set()).difference(threads)
            threads += [tid for tid in unlisted if os.path.exists(f"/proc/{pid}/task/{tid}")]
            threads, parents = self.shedding.select(pid, threads, since)
            found.update(dict.fromkeys(threads, (pid, process)))
            if new_children:
                pending += processes.list_children(pid, parents)
        if self.shedding.is_active:
            self.shedding.keep_only({*self.processes, *(pid for pid, _ in found.values())}, now)
        return found

    def has_processes(self) -> bool:
        return any(map(self.is_visible, (self.root, *self.processes.values())))

    def is_visible(self, process: Process) -> bool:
        """Whether it still is the same process, and still the subscriber's to see."""
        now = processes.identify(process.pid)
        return now is not None and now.started == process.started and self.may_see(now)

    def holds(self, tid: int) -> bool:
        """Ask after opening an event on a thread: CAP_PERFMON skips the kernel's own check of who owns it."""
        pid = self.threads[tid]
        return os.path.exists(f"/proc/{pid}/task/{tid}") and self.is_visible(self.processes[pid])

    def add(self, tid: int, process: Process, since: int, task: Task | None, **details: object) -> None:
        """`task` is None for a thread that ended before /proc could be read."""
        pid = process.pid
        self._insert(tid, process)
        record = {"type": "task", "key": tid, "process": pid, "start": since, **details}
        if task:
            record.setdefault("parent", task.parent)
        if task and len(task.tids) > self._depth:
            record |= {"pid": task.pids[self._depth], "tid": task.tids[self._depth], "name": task.name}
        elif self._depth == 0:
            record |= {"pid": pid, "tid": tid}
        self.on_task(record)
        self._emit(records.packet(record))

    def on_task(self, record: records.Record) -> None:
        for listener in self.listeners:
            listener(record)

    def rename(self, tid: int, name: str) -> None:
        self._emit(records.packet({"type": "task", "key": tid, "process": self.threads[tid], "name": name}))

    def remove(self, tid: int, time: int) -> None:
        if tid not in self.threads:
            return
        pid = self._delete(tid)
        record = {"type": "task", "key": tid, "process": pid, "end": time}
        self.on_task(record)
        self._emit(records.packet(record))
        if pid not in self.processes:
            self.shedding.forget(pid, time)

    def copy_change(self, record: records.Record, process: Process | None) -> None:
        """Apply what another thread's tree told its listeners. Emits nothing."""
        if "end" in record:
            self._delete(record["key"])
        elif process:
            self._insert(record["key"], process)
        self.on_task(record)

    def _insert(self, tid: int, process: Process) -> None:
        self.threads[tid] = process.pid
        self.processes[process.pid] = process
        self._members.setdefault(process.pid, set()).add(tid)

    def _delete(self, tid: int) -> int:
        pid = self.threads.pop(tid)
        self._members[pid].discard(tid)
        if not self._members[pid]:
            del self._members[pid], self.processes[pid]
        return pid

    def threads_of(self, pid: int) -> list[int]:
        return list(self._members.get(pid, ()))

    def refresh(self) -> list[int]:
        """Match /proc, for a follower that hears of no forks and exits. Returns the new threads."""
        found = self.find(new_children=self._may_have_new_children())
        now = clock.now()
        self.shedding.poll(now)
        for tid in self.threads.keys() - found.keys():
            self.remove(tid, now)
        new = []
        for tid in found.keys() - self.threads.keys():
            pid, process = found[tid]
            if task := processes.read_task(pid, tid):
                self.add(tid, process, now, task)
                new.append(tid)
        return new

    def _may_have_new_children(self) -> bool:
        """Looking takes a file for each thread, and is in vain while nothing on the host is born."""
        before, self._newest, now = self._newest, processes.newest_pid(), clock.now()
        if self._newest is None or self._newest != before:
            self._childless_until = 0  # Look next time too: a child gets its id before /proc lists it.
        elif now < self._childless_until:
            return False
        else:
            self._childless_until = now + SECOND  # One that was another user's may have changed owner.
        return True
