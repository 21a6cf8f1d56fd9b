"""A child process that its own thread starts, kills and reaps, since those can wait for a disk or a CPU."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path

from profiler_daemon.errors import describe


class ChildSupervisor:
    """It takes over `inherited`, whose other end reads end of file if the process dies or cannot be started."""

    def __init__(self, command: list[str], inherited: socket.socket) -> None:
        self._start_error: OSError | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._actions: queue.SimpleQueue[Callable[[int], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, args=(command, inherited), name="ebpf", daemon=True)
        try:
            self.thread.start()
        except RuntimeError as error:  # The limit on tasks is reached.
            inherited.close()
            raise OSError(str(error)) from None

    def lower_priority(self) -> None:
        """For good: a priority cannot be raised again without CAP_SYS_NICE."""
        self._actions.put(_lower_priority)

    def kill(self) -> None:
        """`thread` ends once the process is reaped."""
        self._actions.put(None)

    def cause_of_death(self) -> str:
        if self._start_error:
            return f"it could not be started ({describe(self._start_error)})"
        with contextlib.suppress(ValueError):
            if self._child and (status := self._child.poll()):
                return f"it crashed with {signal.Signals(-status).name}" if status < 0 else f"it exited with {status}"
        return "it crashed"

    def _run(self, command: list[str], inherited: socket.socket) -> None:
        with inherited:
            try:
                self._child = child = subprocess.Popen(
                    command,
                    pass_fds=[inherited.fileno()],
                    stdin=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,  # Ctrl-C and SIGHUP are for the daemon.
                )
            except OSError as error:
                self._start_error = error
                return
        while action := self._actions.get():
            if child.returncode is None:
                action(child.pid)
        child.kill()
        child.wait()


def _lower_priority(pid: int) -> None:
    with contextlib.suppress(OSError):  # The unit forbids it, and there its cgroup's weight decides.
        os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))
    with contextlib.suppress(OSError):  # With autogroups, sessions share the CPU whatever their priorities.
        Path(f"/proc/{pid}/autogroup").write_text("19")
