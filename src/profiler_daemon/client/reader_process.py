"""Starting a reader's process, and talking to it. It has the rights of whoever starts it."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgpack

from profiler_daemon.client.descriptors import Descriptor
from profiler_daemon.stacks import messages

_MOST_NAMES = 600
# The fork makes the reader no child of the job, whose own wait() calls must not meet it.
_BOOT = """\
import os, sys
starter = os.getpid()
if os.fork():
    os._exit(0)
sys.path[:] = [entry for entry in sys.path if entry] + sys.argv[1:3]
from profiler_daemon.stacks.{module} import main
main(starter, *map(int, sys.argv[3:]))
"""


class ReaderProcess:
    def __init__(self, module: str, pid: int, *fds: int) -> None:
        """`module` is in `stacks`, and its `main` also gets `fds`. Raises OSError or SubprocessError."""
        self._pid = pid
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, memory := os.open(f"/proc/{pid}/mem", os.O_RDONLY))
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            stack.enter_context(theirs)
            self._control, fds = Descriptor(ours.detach()), (theirs.fileno(), memory, *fds)
            _open.add(self)
            paths = (str(Path(__file__).parents[2]), str(Path(msgpack.__file__).parents[1]))
            try:
                subprocess.run(
                    [sys.executable, "-S", "-c", _BOOT.format(module=module), *paths, *map(str, (pid, *fds))],
                    env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
                    pass_fds=fds,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                    timeout=30,
                )
            except BaseException:
                self.close()
                raise

    @property
    def is_open(self) -> bool:
        """The job may close our descriptors."""
        return self._control.is_open()

    @contextlib.contextmanager
    def _socket(self) -> Iterator[socket.socket]:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, self._control.fileno())
        try:
            yield connection
        finally:
            connection.detach()

    def say(self, *message: object, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError), self._socket() as connection:
            messages.send(connection, message, fds)

    def hear(self, seconds: float) -> list[Any] | None:
        """Its next message, or None. What every reader asks is answered here. Raises OSError once it has gone."""
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        if not poll.poll(1000 * seconds):
            return None
        with self._socket() as connection:
            message = messages.receive(connection)[0]
        if not message:
            raise BrokenPipeError
        if message[0] == "open":
            self._open_memory(message[1])
        elif message[0] == "names" and self._pid == os.getpid():
            names = [(each.native_id, each.name[:80]) for each in threading.enumerate()]
            for first in range(0, len(names), _MOST_NAMES):
                self.say("names", self._pid, names[first : first + _MOST_NAMES])
        return message

    def _open_memory(self, pid: int) -> None:
        try:
            fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        except PermissionError:
            self.say("memory", pid, "its memory may not be read.")
        except OSError:
            return
        else:
            self.say("memory", pid, fds=[fd])
            os.close(fd)

    def interrupt(self) -> None:
        """From another thread: make `hear` fail now."""
        with contextlib.suppress(OSError), self._socket() as connection:
            connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """The reader then ends."""
        _open.discard(self)
        self._control.close()


_open: "weakref.WeakSet[ReaderProcess]" = weakref.WeakSet()


def _close_in_child() -> None:
    for reader in list(_open):
        reader.close()


os.register_at_fork(after_in_child=_close_in_child)
