"""Starting a reader of one process's stacks, and answering it. It has the rights of whoever starts it."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgpack

from profiler_daemon import records
from profiler_daemon.client.descriptors import Descriptor
from profiler_daemon.client.main_thread import Finalizer
from profiler_daemon.errors import describe
from profiler_daemon.files import read_blocks
from profiler_daemon.jobs import OWN_THREADS
from profiler_daemon.stacks import messages

_START_TIME, _STOP_TIME = 1.0, 2.0  # Seconds that the job waits at most.
_MOST_NAMES = 600
# The fork makes the reader no child of the job, whose own wait() calls must not meet it.
_BOOT = """\
import os, sys
starter = os.getpid()
if os.fork():
    os._exit(0)
sys.path[:] = [entry for entry in sys.path if entry] + sys.argv[5:]
from profiler_daemon.stacks.main import main
main(*map(int, sys.argv[1:5]), starter)
"""
_HOW_TO_READ = (
    "this user may not read its memory. Call profiler_daemon.attach() in the job, start it with "
    "`profiler-daemon run`, or run this as root (in a container, with CAP_SYS_PTRACE)."
)


class StackReader:
    """It never raises. Without stacks, `trouble` says why."""

    def __init__(self, pid: int | None = None) -> None:
        """Of this process, or of another. The reader loads meanwhile, and samples from `start` on."""
        self._pid, self._is_own, self._owner = pid or os.getpid(), pid is None, os.getpid()
        self.trouble = ""
        self._control: Descriptor | None = None
        self._output: Descriptor | None = None
        self._thread: threading.Thread | None = None
        self._own_thread: records.Record | None = None
        self._started = threading.Event()
        try:
            self._spawn()
        except (OSError, RuntimeError, subprocess.SubprocessError) as error:
            is_denied = isinstance(error, PermissionError) and str(error.filename).endswith("/mem")
            self.trouble = _HOW_TO_READ if is_denied and not self._is_own else f"no reader started: {describe(error)}"
            self._close()

    def _spawn(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, memory := os.open(f"/proc/{self._pid}/mem", os.O_RDONLY))
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            stack.enter_context(theirs)
            self._control = Descriptor(ours.detach())
            _open.add(self)
            fd, path = tempfile.mkstemp(prefix="profiler-daemon-")
            os.unlink(path)
            self._output = Descriptor(fd)
            Finalizer(self, self._output.close, at_exit=False)
            numbers = (theirs.fileno(), self._pid, memory, self._output.fileno())
            paths = (str(Path(__file__).parents[2]), str(Path(msgpack.__file__).parents[1]))
            subprocess.run(
                [sys.executable, "-S", "-c", _BOOT, *map(str, numbers), *paths],
                env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
                pass_fds=(numbers[0], *numbers[2:]),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                timeout=30,
            )
        thread = threading.Thread(target=self._answer, name=f"{OWN_THREADS}-stacks", daemon=True)
        thread.start()
        self._thread = thread

    @contextlib.contextmanager
    def _socket(self) -> Iterator[socket.socket]:
        assert self._control is not None
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, self._control.fileno())
        try:
            yield connection
        finally:
            connection.detach()

    def _say(self, *message: object, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError), self._socket() as connection:
            messages.send(connection, message, fds)

    def _answer(self) -> None:
        kind = ""
        with contextlib.suppress(BaseException):  # The job may close our descriptors.
            while kind not in ("stopped", "failed"):
                poll = select.poll()
                poll.register(self._control or -1, select.POLLIN)
                if not poll.poll(1000):
                    continue
                with self._socket() as connection:
                    kind, *values = messages.receive(connection)[0]
                if kind == "started":
                    self._started.set()
                elif kind == "failed":
                    self.trouble = values[0]
                elif kind == "open":
                    self._open_memory(values[0])
                elif kind == "names" and self._is_own:
                    names = [(each.native_id, each.name[:80]) for each in threading.enumerate()]
                    for first in range(0, len(names), _MOST_NAMES):
                        self._say("names", self._pid, names[first : first + _MOST_NAMES])
        if kind not in ("stopped", "failed"):
            self.trouble = "their reader ended early."
        self._started.set()

    def _open_memory(self, pid: int) -> None:
        try:
            fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        except PermissionError:
            self._say("memory", pid, "its memory may not be read.")
        except OSError:
            return
        else:
            self._say("memory", pid, fds=[fd])
            os.close(fd)

    def start(self, rate: int, clock_offset: int) -> None:
        """Returns when the first sample has been taken, or after a second."""
        if self._thread:
            self._say("start", rate, clock_offset, True)
            self._started.wait(_START_TIME)

    def stop(self) -> None:
        if self._thread and self._owner == os.getpid():
            self._say("stop")
            self._thread.join(_STOP_TIME if self._control and self._control.is_open() else 0)
            if self._thread.is_alive():
                self.trouble = "their reader did not answer, so the last are missing."
                with contextlib.suppress(OSError), self._socket() as connection:
                    connection.shutdown(socket.SHUT_RDWR)
            self._own_thread = records.own_thread(self._owner, self._thread.native_id)
            self._thread = None  # Freeing a thread runs Python code that drops exceptions, so that happens here.
        self._close()

    def _close(self) -> None:
        _open.discard(self)
        if self._control:
            self._control.close()

    def blocks(self) -> Iterator[bytes]:
        """A recording's records, once it has stopped."""
        yield records.pack(records.hello())
        if self._is_own and self._own_thread:
            yield records.pack(self._own_thread)
        if self.trouble:
            yield records.pack(records.unavailable("stacks", self.trouble))
        if self._output and self._output.is_open():
            yield from _whole_records(self._output.fileno())


def _whole_records(fd: int) -> Iterator[bytes]:
    """A reader that was killed may have left a part of one."""
    unpacker, whole = msgpack.Unpacker(), 0
    for block in read_blocks(fd):
        unpacker.feed(block)
        with contextlib.suppress(msgpack.OutOfData):
            while True:
                unpacker.skip()
                whole = unpacker.tell()
    for block in read_blocks(fd):
        yield block[: max(whole, 0)]
        whole -= len(block)


_open: "weakref.WeakSet[StackReader]" = weakref.WeakSet()


def _close_in_child() -> None:
    for reader in list(_open):
        reader._close()


os.register_at_fork(after_in_child=_close_in_child)
