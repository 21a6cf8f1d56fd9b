"""Sampling a job's threads at a steady rate, within a budget of CPU time."""

import contextlib
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from profiler_daemon import clock, records
from profiler_daemon.records import Record
from profiler_daemon.stacks.batch import Batch
from profiler_daemon.stacks.cpus import Cpus, allowed_cpus
from profiler_daemon.stacks.leaves import Leaves
from profiler_daemon.stacks.memory import TornError
from profiler_daemon.stacks.process import PythonProcess, Thread
from profiler_daemon.stacks.tree import Tree
from profiler_daemon.units import MILLISECOND, SECOND

_CHORE_SHARE = 0.002  # Of a CPU, for each kind of search.
_BATCH_TIME, _BATCH_ROWS = 2 * SECOND, 5000
_CODES_CHECKED = 80
_ALWAYS_READ = 16  # Threads, between two looks at the budget.


class Pace(NamedTuple):
    budget: float  # Of each interval, for samples. Threads that do not fit take turns.
    children: int  # Between searches for them, and for their threads.
    native: int  # Between looks at native threads, CPUs and the children's memory.
    memory: int  # Between readings of the job's own.


OFTEN = Pace(0.1, 50 * MILLISECOND, SECOND // 4, 45 * MILLISECOND)
SELDOM = Pace(0.01, SECOND, SECOND, 50 * MILLISECOND)


class _Chore:
    """It is done less often if it takes long, as with thousands of threads."""

    def __init__(self, least_period: int) -> None:
        self._least, self.due = least_period, 0

    @contextlib.contextmanager
    def timed(self, now: int) -> Iterator[None]:
        began = time.thread_time_ns()
        with contextlib.suppress(TornError, OSError):
            yield
        self.due = now + min(max(self._least, int((time.thread_time_ns() - began) / _CHORE_SHARE)), 5 * SECOND)


class Sampler:
    def __init__(
        self, tree: Tree, interval: int, on_new_threads: Callable[[], None], has_leaves: bool, pace: Pace = OFTEN
    ) -> None:
        self._pace, self._memory_due = pace, 0
        self.tree, self._interval, self._on_new_threads = tree, interval, on_new_threads
        self.names: dict[tuple[int, int], str] = {}
        self._root = tree.processes[tree.root]
        self._batch, self._cpus = Batch(interval), Cpus(tree.root)
        self._leaves = Leaves(tree.root, self._root.own_pid, interval) if has_leaves else None
        self._seek_children, self._seek_native = _Chore(max(pace.children, interval)), _Chore(pace.native)
        self._seek_threads: dict[PythonProcess, _Chore] = {}
        self._turns: deque[tuple[PythonProcess, Thread]] = deque()
        self._seen: dict[int, tuple[int | None, set[int]]] = {}  # By own pid, in this batch: its birth and its CPUs.
        self._period_start = self._batch_start = self.due = clock.now()

    @property
    def has_ended(self) -> bool:
        return self.tree.root not in self.tree.processes

    def resume(self) -> None:
        """After a time in which no sample was wanted."""
        self._period_start = self.due = clock.now()

    def tick(self, with_children: bool = True) -> None:
        now = clock.now()
        self._sample_all(now, with_children)
        if not self.has_ended:
            self._do_chores(now)
        # At a random moment of each period, so that a job that keeps the same beat is not always seen in one place.
        missed = max((now - self._period_start) // self._interval - 1, 0)
        self._batch.skipped += missed * len(self._turns)
        self._period_start += (missed + 1) * self._interval
        self.due = self._period_start + int(random.random() * self._interval)

    def _sample_all(self, now: int, with_children: bool) -> None:
        for process in list(self.tree.processes.values()):
            self._find_threads(process, now)
        if self.has_ended:
            return
        root, turns = self._root, self._turns
        first = list(root.threads.values())[:1]
        if len(turns) >= _ALWAYS_READ and (holder := self._gil_holder()) and holder not in first:
            first.append(holder)
        deadline = time.thread_time_ns() + int(self._pace.budget * self._interval) if len(turns) >= _ALWAYS_READ else 0
        for thread in first:
            self._sample(root, thread)
        read_ahead = len(first)  # Of those whose turn has yet to come.
        for done in range(len(turns)):
            if done % _ALWAYS_READ == _ALWAYS_READ - 1 and time.thread_time_ns() > deadline:
                self._batch.skipped += len(turns) - done - read_ahead
                break
            process, thread = turns[0]
            turns.rotate(-1)
            if thread in first:
                read_ahead -= 1
            elif with_children or process is root:
                self._sample(process, thread)

    def _gil_holder(self) -> Thread | None:
        """Of the job's own process. It is followed from now on."""
        root = self._root
        try:
            address = root.interpreter.gil_holder()[0]
        except TornError:
            return None
        if address in root.unfollowed and root.follow(root.unfollowed[address]):
            self._turns.append((root, root.threads[address]))
            if root.threads[address].ids not in self.names:  # To answer, the job lists all its threads.
                self._on_new_threads()
        return root.threads.get(address)

    def _sample(self, process: PythonProcess, thread: Thread) -> None:
        if process.threads.get(thread.state.address) is thread:
            try:
                self._batch.add(thread.ids, process.sample(thread), clock.now())
            except TornError:
                self._batch.torn += 1
                process.newest = -1
            except OSError:
                process.drop(thread)
                process.newest = -1

    def _find_threads(self, process: PythonProcess, now: int) -> None:
        self._batch.skipped += len(process.unfollowed)
        if (chore := self._seek_threads.get(process)) is None:
            chore = self._seek_threads[process] = _Chore(0)
        if now < chore.due:
            return
        if not process.may_have_new_threads():
            chore.due = now + self._pace.children * (process is not self._root)
            return
        if not process.is_alive():
            self.tree.drop(process)
            del self._seek_threads[process]
        else:
            with chore.timed(now):
                if process.find_threads() and process is self._root:
                    self._on_new_threads()
            self._note(process)
        self._turns = deque((each, thread) for each in self.tree.processes.values() for thread in each.threads.values())

    def _note(self, process: PythonProcess) -> None:
        cpus = allowed_cpus(process.some_threads() if process is self._root else [process.pid])
        self._seen[process.own_pid] = (
            self.tree.born.get(process.pid),
            cpus or self._seen.get(process.own_pid, (0, cpus))[1],
        )

    def _note_memory(self, process: PythonProcess, now: int) -> None:
        if size := process.private_bytes():
            self._batch.memory.append((process.own_pid, now, size))

    def _do_chores(self, now: int) -> None:
        if now >= self._memory_due:
            self._memory_due = now + self._pace.memory
            self._note_memory(self._root, now)
        if now >= self._seek_children.due:
            with self._seek_children.timed(now):
                self.tree.look(now)
        if now >= self._seek_native.due:
            with self._seek_native.timed(now):
                for process in self.tree.processes.values():
                    self._note(process)
                    if process is not self._root:
                        self._note_memory(process, now)
                if self._leaves:
                    self._leaves.look()

    @property
    def has_batch(self) -> bool:
        return len(self._batch) >= _BATCH_ROWS or self.due - self._batch_start >= _BATCH_TIME

    def take_batch(self) -> Batch:
        batch, self._batch, self._batch_start = self._batch, Batch(self._interval), clock.now()
        self._seen = {
            pid: self._seen[pid] for pid in self._seen.keys() & {each.own_pid for each in self.tree.processes.values()}
        }
        for process in self.tree.processes.values():
            process.interpreter.forget_freed_code(_CODES_CHECKED // (1 if self._pace is OFTEN else 4))
        return batch

    def take(self, offset: int) -> list[Record]:
        """`offset` leads from our clock to the daemon's."""
        self._cpus.measure()
        processes = [
            {"pid": pid, "born": born and born + offset, **self._cpus.describe(cpus)}
            for pid, (born, cpus) in self._seen.items()
        ]
        found = [self.take_batch().record(offset, self.names) | {"pid": self._root.own_pid, "processes": processes}]
        if unread := self.tree.unread:
            found.append(records.unavailable("stacks.children", next(iter(unread.values()))))
        if not all(each.clean_up for each in self._root.threads.values()):
            found.append(
                records.unavailable("stacks.gil", "its C library is not glibc, whose threads say what they await.")
            )
        if self._leaves:
            found += filter(None, [self._leaves.take(offset, self._root.own_ids)])
            found += [records.unavailable("leaves", self._leaves.trouble)] * bool(self._leaves.trouble)
        return found
