"""One Python process's threads, and a sample of each."""

import contextlib
import itertools
import mmap
import os
from typing import NamedTuple

from profiler_daemon.stacks import waits
from profiler_daemon.stacks.interpreter import Interpreter, Stack, ThreadState
from profiler_daemon.stacks.memory import Memory, TornError, read_mappings

MOST_THREADS = 128  # Of one process. Another is followed from when it is seen to take the GIL.
_TRIES = 8  # A tight generator tears a third of the reads, and dropping those would hide it.


class Sample(NamedTuple):
    stack: Stack
    state: int  # One of STACK_STATES.
    holds_gil: bool


class Thread:
    def __init__(self, pid: int, local_tid: int, own_ids: tuple[int, int], state: ThreadState, clean_up: int) -> None:
        self.ids = own_ids  # Its pid and tid, as it knows them.
        self.local_tid, self.state, self.clean_up = local_tid, state, clean_up
        self.task = waits.Task(pid, local_tid)
        self.last: Sample | None = None
        self.progress = b""  # When `last` was taken, if the thread slept then.


class PythonProcess:
    def __init__(self, pid: int, memory: Memory) -> None:
        """Raises UnreadableError or OSError."""
        self.pid, self.own_pid, self.memory = pid, _own_id(f"/proc/{pid}"), memory
        self.interpreter = Interpreter(memory, read_mappings(pid))
        self.threads: dict[int, Thread] = {}  # By the address of its state. The first is the main one.
        self.unfollowed: dict[int, ThreadState] = {}
        self.newest = -1  # The newest thread state when all were last known.
        self._local_ids: dict[int, int] = {}
        self._statm = 0

    def is_alive(self) -> bool:
        """False once it has exited or called exec."""
        try:
            self.memory.read(self.interpreter.runtime, 1)
        except TornError:
            return False
        return True

    def may_have_new_threads(self) -> bool:
        try:
            return self.newest < 0 or self.interpreter.newest_thread() != self.newest
        except TornError:
            return True

    def private_bytes(self) -> int:
        """Resident, and neither shared memory nor a file's. 0 once it has exited."""
        try:
            self._statm = self._statm or os.open(f"/proc/{self.pid}/statm", os.O_RDONLY)
            _, resident, shared, *_ = os.pread(self._statm, 200, 0).split()
        except OSError:
            return 0
        return (int(resident) - int(shared)) * mmap.PAGESIZE

    def some_threads(self) -> list[int]:
        """Our ids of its threads, Python's and others."""
        return [self.pid, *itertools.islice(self._local_ids.values(), MOST_THREADS)]

    @property
    def own_ids(self) -> dict[int, int]:
        """From our id of each thread to its own."""
        with contextlib.suppress(OSError):
            self._local_ids = self._read_ids() if self.own_pid != self.pid else self._local_ids
        return {ours: own for own, ours in self._local_ids.items()}

    def find_threads(self) -> bool:
        """Whether there are new ones. Raises TornError or OSError."""
        states = self.interpreter.threads()
        self._local_ids = self._read_ids()
        known = set(states)
        for thread in [each for each in self.threads.values() if each.state not in known]:
            self.drop(thread)
        self.unfollowed = {each.address: each for each in states if each.address not in self.threads}
        new = list(self.unfollowed.values())[: max(MOST_THREADS - len(self.threads), 0)]
        followed = [self.follow(each, is_first=each is states[0]) for each in new]
        # A thread has its state before it has its id, so one that is starting is sought again.
        self.newest = states[-1].address if states and all(followed) else -1
        return any(followed)

    def _read_ids(self) -> dict[int, int]:
        """From the ids that its threads know, to ours. They differ if it is in a container."""
        ours, before = map(int, os.listdir(f"/proc/{self.pid}/task")), {b: a for a, b in self._local_ids.items()}
        if self.own_pid == self.pid:
            return {tid: tid for tid in ours}
        found = {}
        for tid in ours:
            with contextlib.suppress(OSError):
                found[before.get(tid) or _own_id(f"/proc/{self.pid}/task/{tid}")] = tid
        return found

    def follow(self, state: ThreadState, is_first: bool = False) -> bool:
        tid, clean_up = waits.find_id(self.memory, state.pthread, self._local_ids) or (state.native_id, 0)
        if tid not in self._local_ids and is_first:  # Some versions keep the parent's id after a fork.
            tid = self.own_pid
        if tid not in self._local_ids or any(each.ids[1] == tid for each in self.threads.values()):
            return False
        self.threads[state.address] = Thread(self.pid, self._local_ids[tid], (self.own_pid, tid), state, clean_up)
        del self.unfollowed[state.address]
        return True

    def drop(self, thread: Thread) -> None:
        self.threads.pop(thread.state.address).task.close()

    def sample(self, thread: Thread) -> Sample:
        """Raises TornError, or OSError if the thread has exited. One that has not run since gives the same object."""
        was_running = thread.last is not None and thread.last.state == waits.RUNNING
        progress = b"" if was_running else thread.task.progress()
        if thread.last and progress and progress == thread.progress:
            return thread.last
        for _ in range(_TRIES):
            try:
                state = thread.task.state()
                stack, (holder, is_locked) = self.interpreter.stack(thread.state), self.interpreter.gil_holder()
                break
            except TornError:  # On caches as cold as these, contextlib.suppress would cost more than a read.
                continue
        else:
            raise TornError
        holds_gil = is_locked and holder == thread.state.address
        if state != waits.RUNNING and not holds_gil and thread.clean_up:
            state = waits.GIL if waits.awaits_gil(self.memory, thread.clean_up, self.interpreter.gil) else state
        thread.last = Sample(stack, state, holds_gil)
        # One that was woken meanwhile may be running still, with its count not yet brought up to date.
        is_asleep = state not in (waits.RUNNING, waits.GIL, waits.STOPPED) and thread.task.progress() == progress
        thread.progress = progress * is_asleep
        return thread.last

    def close(self) -> None:
        for thread in list(self.threads.values()):
            self.drop(thread)
        for fd in filter(None, (self.memory.fd, self._statm)):
            os.close(fd)


def _own_id(folder: str) -> int:
    with open(f"{folder}/status", "rb") as file:
        line = next((each for each in file if each.startswith(b"NSpid:")), b"")
    return int(line.split()[-1] if line else folder.rpartition("/")[2])
