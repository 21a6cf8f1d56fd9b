"""The Python processes of one job: the root and its descendants, as they come and go."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator

from profiler_daemon import clock
from profiler_daemon.stacks.interpreter import NotPythonError
from profiler_daemon.stacks.memory import Memory, TornError, UnreadableError
from profiler_daemon.stacks.process import PythonProcess

MOST_PROCESSES = 256
_FORKING_THREADS = 32  # Of a process: those whose children are sought.
_TRIES = 4  # One that is no Python may be about to become one, as a shell does.


class Tree:
    def __init__(self, root: int, root_memory: int, ask_for_memory: Callable[[int], None]) -> None:
        """Under Yama only an ancestor may open a process's memory. `ask_for_memory` leads to a call of `add`."""
        self.root, self._ask = root, ask_for_memory
        self.processes = {root: PythonProcess(root, Memory(root_memory))}
        self.born: dict[int, int] = {}  # By pid: when one that started after the root's first look was found.
        self.unread: dict[int, str] = {}  # By pid: why a Python has no stacks.
        self.gone: deque[tuple[int, int]] = deque(maxlen=8)  # The last Pythons to have ended: a pid and a time.
        self._tries: dict[int, int] = {}
        self._has_looked = False

    def look(self, now: int) -> None:
        alive = set(self.descendants())
        self._tries = {pid: tries for pid, tries in self._tries.items() if pid in alive}
        for pid in sorted(alive - self.processes.keys()):
            if self._has_looked and pid not in self._tries:
                self.born[pid] = now
            self._tries[pid] = self._tries.get(pid, 0) + 1
            if self._tries[pid] > _TRIES:
                continue
            if len(self.processes) >= MOST_PROCESSES:
                self.unread[pid] = f"only {MOST_PROCESSES} processes are read."
                continue
            try:
                self.add(pid, os.open(f"/proc/{pid}/mem", os.O_RDONLY))
            except PermissionError:
                self._ask(pid)
            except OSError:
                continue
        self.born = {pid: time for pid, time in self.born.items() if pid in alive or pid in self.processes}
        self._has_looked = True

    def add(self, pid: int, fd: int) -> None:
        """Takes `fd` over."""
        try:
            if pid not in self.processes:
                self.processes[pid] = PythonProcess(pid, Memory(fd))
                return
        except (NotPythonError, TornError, OSError):
            pass
        except UnreadableError as error:
            self.unread[pid], self._tries[pid] = str(error), _TRIES
        os.close(fd)

    def drop(self, process: PythonProcess) -> None:
        """It has exited, or called exec and will be found again."""
        self.processes.pop(process.pid).close()
        self._tries[process.pid] = 0
        self.gone.append((process.pid, clock.now()))

    def descendants(self) -> Iterator[int]:
        pending, own = [self.root], os.getpid()
        while pending:
            pid = pending.pop()
            threads = list(self.processes[pid].threads.values())[:_FORKING_THREADS] if pid in self.processes else []
            for tid in {pid, *(each.local_tid for each in threads)}:
                with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{tid}/children", "rb", 0) as file:
                    children = [each for each in map(int, file.readall().split()) if each != own]
                    pending += children
                    yield from children
