"""A connection to a daemon, on which every wait has a deadline."""

import contextlib
import os
import select
import socket
import sys
import time
from collections.abc import Callable, Sequence

import msgpack

from profiler_daemon import clock, pods, records
from profiler_daemon.client.descriptors import Descriptor
from profiler_daemon.errors import ProfilerError
from profiler_daemon.records import Record
from profiler_daemon.units import KIB

ANSWER_TIME = 1.0  # Seconds that a running daemon gets to say hello.
COMMAND_PATIENCE = 5.0  # The same for a command, which keeps no job waiting.
_FLOOD = 128 * KIB  # After a read of this much, a reader does not rest for a second. A full socket holds more.
_ONE_FD = socket.CMSG_SPACE(4)


class NoDaemonError(ProfilerError):
    """Nothing listens on the socket."""


class LostDaemonError(ProfilerError):
    """The daemon has gone, is stuck, or is none."""


class QuietDaemonError(LostDaemonError):
    """Nothing came in time. The connection can still be used."""


class RefusedError(ProfilerError):
    def __init__(self, record: Record) -> None:
        super().__init__(str(record.get("message")))
        self.code = record.get("code")


def service_path(flag: str | None = None) -> str:
    return records.chosen_socket(flag) or records.DEFAULT_SOCKET


class Connection:
    def __init__(self, address: str | bytes, timeout: float = ANSWER_TIME) -> None:
        self.name = f"the daemon at {address}" if isinstance(address, str) else "the private daemon"
        self.address = address
        self._descriptor = Descriptor(socket.socket(socket.AF_UNIX).detach())
        self._socket = socket.socket(fileno=self._descriptor.number)
        self._is_broken = False
        self._unpacker = msgpack.Unpacker()
        self._buffer = bytearray(256 * KIB)
        self._passed: list[int] = []
        self._busy_until = 0.0
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        _open.add(self)
        try:
            self._greet(address, timeout)
        except BaseException:
            self.close()
            raise

    def _greet(self, address: str | bytes, timeout: float) -> None:
        self._socket.setblocking(False)
        before = clock.now()
        try:
            self._socket.connect(address)
        except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError):
            advice = pods.remedy(
                "Start one with `systemctl start profiler-daemon` or `profiler-daemon serve`",
                "Install the daemon's Helm chart and mount the node's /run/profiler-daemon in this pod's spec",
            )
            raise NoDaemonError(
                f"no daemon is listening on {address!s}. {advice}, or name its socket with --socket."
            ) from None
        except BlockingIOError:
            raise LostDaemonError(f"{self.name} takes no more clients. It may be stuck: restart it.") from None
        except OSError as error:
            raise LostDaemonError(f"cannot connect to {self.name}: {error.strerror or error}.") from None
        self.send(records.hello())
        self.hello = self.receive(timeout)
        after = clock.now()
        if self.hello["type"] != "hello" or not isinstance(self.hello.get("time"), int):
            raise LostDaemonError(f"{self.name} is not a profiler-daemon. Check the socket's path.")
        # Both sides undo their time namespace. If this process could not, the daemon's time falls outside ours.
        agrees = before <= self.hello["time"] <= after
        self.clock_offset: int = 0 if agrees else self.hello["time"] - (before + after) // 2
        self.clock_uncertainty = 0 if agrees else (after - before) // 2

    @property
    def is_open(self) -> bool:
        """A job may close our socket, and open a file of its own under the same number."""
        return not self._is_broken and self._descriptor.is_open()

    def enlarge_send_buffer(self) -> None:
        """Makes room in a socket that is full. Linux doubles the size that it is given."""
        if self.is_open:
            size = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size)

    def send(self, record: Record, fds: Sequence[int] = ()) -> bool:
        """From any thread, and without waiting. A failure also shows in `receive`, after what the daemon last said."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder)) for fd in fds]
        data = records.pack(record)
        try:
            self._descriptor.fileno()
            sent = self._socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
        except OSError as error:
            self._is_broken |= isinstance(error, ConnectionError)
            return False
        if sent < len(data):
            self.interrupt()
        return sent == len(data)

    def take_descriptor(self) -> int:
        """The one that came with the record just received. The caller closes it."""
        if not self._passed:
            raise LostDaemonError("a file from the daemon did not arrive. Raise `ulimit -n`.")
        return self._passed.pop(0)

    def send_about(self, request: Record) -> None:
        """With a pidfd, which names the request's `pid` in any pid namespace."""
        with contextlib.ExitStack() as stack:
            fds = []
            with contextlib.suppress(KeyError, OSError, AttributeError):
                fds.append(os.pidfd_open(request["pid"]))
                stack.callback(os.close, fds[0])
            self.send(request, fds)

    def receive(self, timeout: float, rest: Callable[[], object] | None = None) -> Record:
        """The next record. Raises `RefusedError` for an `error` record.

        While little is coming, `rest` is called before each read, so that one read takes in many records.
        """
        deadline = time.monotonic() + timeout
        while (record := self._next()) is None:
            if rest and time.monotonic() >= self._busy_until:
                rest()
            is_ready = self._poller.poll(max(0.0, deadline - time.monotonic()) * 1000)
            if not self._descriptor.is_open():
                raise LostDaemonError(f"this process has closed its connection to {self.name}.")
            if not is_ready:
                raise QuietDaemonError(f"{self.name} did not answer in {timeout:g} s. It may be stuck: restart it.")
            try:
                size, rights, _, _ = self._socket.recvmsg_into([self._buffer], _ONE_FD, socket.MSG_CMSG_CLOEXEC)
                self._passed += [fd for _, _, data in rights for fd in memoryview(data).cast("i")]
                self._unpacker.feed(memoryview(self._buffer)[:size])
            except (OSError, msgpack.BufferFull):
                size = 0
            if not size:
                raise LostDaemonError(f"{self.name} closed the connection. See its log.")
            if size >= _FLOOD:
                self._busy_until = time.monotonic() + 1
        if record["type"] == "error":
            raise RefusedError(record)
        return record

    def _next(self) -> Record | None:
        try:
            record = self._unpacker.unpack()
        except msgpack.OutOfData:
            return None
        except (ValueError, TypeError):
            record = None
        if not isinstance(record, dict) or not isinstance(record.get("type"), str):
            raise LostDaemonError(f"{self.name} sent something that is no record. Check the socket's path.")
        return record

    def interrupt(self) -> None:
        """From another thread: make `receive` fail now."""
        with contextlib.suppress(OSError):
            self._descriptor.fileno()
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        _open.discard(self)
        self._socket.detach()
        self._descriptor.close()
        while self._passed:
            os.close(self._passed.pop())


def fetch_status(path: str | bytes, settings: bool = False, pid: int | None = None) -> Record:
    """The daemon's `status` record. A service that its socket has yet to start needs a moment."""
    with contextlib.closing(Connection(path, COMMAND_PATIENCE)) as connection:
        connection.send_about({"type": "status", "settings": settings} | ({"pid": pid} if pid else {}))
        return connection.receive(COMMAND_PATIENCE)


_open: set[Connection] = set()


def _close_in_child() -> None:
    """A DataLoader worker that kept its parent's socket would keep the subscription alive."""
    for connection in list(_open):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)
