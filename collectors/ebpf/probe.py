"""The daemon's ends of the eBPF process, which all subscribers share, and of the compiler's."""

from collections.abc import Callable
from typing import Any

from profiler_daemon.collectors.base import Watcher
from profiler_daemon.collectors.ebpf.batch import Batch, Order
from profiler_daemon.collectors.ebpf.child_process import ChildProcess
from profiler_daemon.units import MINUTE, SECOND

_START_TIME = 10 * MINUTE  # Unless a job waits, it compiles only on a CPU that nothing else wants.
_DEADLINE = 3 * SECOND


class Probe:
    def __init__(
        self,
        folder: str,
        watcher: Watcher,
        deliver: Callable[[Batch], None],
        fail: Callable[[str], None],
        compile_anew: Callable[[], None],
    ) -> None:
        self.is_ready = self.needs_program = False
        self._deliver, self._compile = deliver, compile_anew
        self._followed: set[int] = set()
        self._serial = 0
        self.process = ChildProcess("child", folder, watcher, self._receive, fail)

    def offer(self, program: bytes) -> None:
        """Once at the start, when it may be empty, and once more if it `needs_program`."""
        self.needs_program = False
        self.process.send(program)

    def follow(self, tids: set[int]) -> int:
        """These and no others. Returns the serial of the batch that will answer."""
        self._serial += 1
        self.process.send(Order(self._serial, list(tids - self._followed), list(self._followed - tids)))
        self._followed = tids
        return self._serial

    def check(self) -> None:
        self.process.check(_DEADLINE if self.is_ready else _START_TIME)

    def _receive(self, reply: Any) -> None:
        if reply is None:
            self.needs_program = True
            self._compile()
        else:
            self.is_ready = True
            self._deliver(Batch(*reply))


class Compilation:
    def __init__(
        self, folder: str, watcher: Watcher, done: Callable[[bytes], None], fail: Callable[[str], None]
    ) -> None:
        self.process = ChildProcess("compiler", folder, watcher, done, fail)

    def check(self) -> None:
        self.process.check(_START_TIME)

    def give_way(self) -> None:
        self.process.supervisor.lower_priority()
