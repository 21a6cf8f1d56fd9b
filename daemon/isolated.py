"""A collector in a child process, where a crash ends nothing else and a hang can be killed."""

import contextlib
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from profiler_daemon.collectors.base import Collector, Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.processes import Process
from profiler_daemon.collectors.registry import collector_class
from profiler_daemon.daemon.runner import DEADLINE, MAX_STUCK
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.records import Series, redeclare
from profiler_daemon.units import SECOND

_START_TIME = 30 * SECOND  # A driver can take many seconds to wake a host's devices.
_BOOT = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(sys.argv[1], int(sys.argv[2]))"

_unkillable: dict[str, list["subprocess.Popen[bytes]"]] = {}  # A call that is stuck in a driver outlasts SIGKILL.


class IsolatedCollector(Collector):
    def __init__(self, name: str, settings: Any, roots: Roots) -> None:
        self._stuck = _unkillable.setdefault(name, [])
        self._stuck[:] = [child for child in self._stuck if child.poll() is None]
        if len(self._stuck) >= MAX_STUCK:
            raise ProfilerError(f"{MAX_STUCK} of its processes are stuck in the kernel. See `dmesg`.")
        self._series: dict[int, list[Series]] = {}
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _BOOT, name, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C and SIGHUP are for the daemon.
            )
        self._replies = self._socket.makefile("rb")
        try:
            self._call((settings, roots), _START_TIME)
        except BaseException:
            self.close()
            raise

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        found: SampleBatch = self._call(processes, DEADLINE)
        for about, rows in found.rows.items():
            rows.series = list(map(redeclare, rows.series)) or self._series.get(about, [])
        self._series = {about: rows.series for about, rows in found.rows.items()}
        vars(batch).update(vars(found))

    def _call(self, request: object, deadline: int) -> Any:
        self._socket.settimeout(deadline / SECOND)
        try:
            self._socket.sendall(pickle.dumps(request), socket.MSG_NOSIGNAL)
            reply = pickle.load(self._replies)
        except TimeoutError:
            raise ProfilerError(f"it hung for over {deadline // SECOND} s") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            raise ProfilerError(self._cause_of_death()) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
            status = self._child.wait(1)
            return f"it crashed with {signal.Signals(-status).name}" if status < 0 else f"it exited with {status}"
        return "it crashed"

    def close(self) -> None:
        self._replies.close()
        self._socket.close()
        self._child.kill()
        try:
            self._child.wait(1)
        except subprocess.TimeoutExpired:
            self._stuck.append(self._child)


def _omit_repeats(batch: SampleBatch, sent: dict[int, list[Series]]) -> dict[int, list[Series]]:
    """Pickling the declarations costs more than a reading, so rows whose series are the last reading's go without."""
    whole = {about: rows.series for about, rows in batch.rows.items()}
    for about, rows in batch.rows.items():
        if rows.series == sent.get(about):
            rows.series = []
    return whole


def main(name: str, fd: int) -> None:
    """The child's side. It ends when the daemon does."""
    connection = socket.socket(fileno=fd)
    requests = connection.makefile("rb")
    collector = None
    sent: dict[int, list[Series]] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = pickle.load(requests)
            batch = SampleBatch()
            reply: SampleBatch | Exception = batch
            try:
                if collector is None:
                    collector = collector_class(name)(*request)
                else:
                    collector.sample(batch, request)
                    sent = _omit_repeats(batch, sent)
            except Exception as error:
                reply = (UnavailableError if isinstance(error, UnavailableError) else ProfilerError)(describe(error))
            connection.sendall(pickle.dumps(reply))
