"""One client's socket: requests in, records out, and never a wait."""

import fcntl
import logging
import os
import select
import socket
import sys
import termios
from collections.abc import Callable, Iterator
from typing import Protocol

from profiler_daemon import __version__, clock, pods, records
from profiler_daemon.collectors.base import Cost
from profiler_daemon.daemon.loop import Loop, Timer
from profiler_daemon.daemon.outbox import Outbox
from profiler_daemon.daemon.peer import Peer
from profiler_daemon.daemon.requests import RefusedError, Request, RequestReader
from profiler_daemon.errors import describe
from profiler_daemon.records import Packet, Record
from profiler_daemon.units import KIB, MIB, SECOND

log = logging.getLogger(__name__)

_PATIENCE = 10 * SECOND  # For the rest of a request, and for a leaving client to take what is queued.
_STREAM_TIME = 60 * SECOND  # For a whole stream, whose source is kept in memory meanwhile.
_STREAM_AHEAD = 256 * KIB


class Holder(Protocol):
    """What a connection's request has set going."""

    def cost(self) -> Cost: ...

    def stop(self, reason: str) -> None:
        """Send the last records, and finish the connection."""


class Connection:
    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        peer: Peer,
        handle: Callable[["Connection", Request], None],
        room: Callable[["Connection"], int],
    ) -> None:
        self.peer = peer
        self.outbox = Outbox(lambda: room(self))
        self.on_close: list[Callable[[], None]] = []
        self.version = 0  # Until its hello.
        self.is_closed = False
        self.has_asked = False
        self.bytes_read = 0
        self.holder: Holder | None = None
        self._stream: Iterator[Packet] | None = None
        self._loop, self._socket, self._handle = loop, sock, handle
        self._reader = RequestReader()
        self._passed: list[int] = []
        self._reading = True
        self._leaving = self._flush_posted = self._is_handling = False
        self._is_polled = False
        self._handled = 0
        self._watched = -1
        self._deadline: Timer | None = loop.call_later(_PATIENCE, self._timed_out)
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)

    def start(self) -> None:
        """Say hello, and read requests from then on."""
        self.send(records.hello(software=__version__, host=pods.host_name(), time=clock.now()))

    def send(self, record: Record) -> None:
        self.put(records.packet(record))

    def put(self, packet: Packet) -> None:
        """Queue it. All that is queued in one turn of the loop is sent together."""
        if self.is_closed or self._leaving:
            return
        self._is_polled = False  # It may answer.
        self.outbox.put(packet)
        if not self._flush_posted:
            self._flush_posted = True
            self._loop.soon(self._flush)

    def send_file(self, record: Record, fd: int) -> None:
        """The descriptor goes with the record, and is closed here."""
        if self.is_closed or self._leaving:
            os.close(fd)
        else:
            self.outbox.append_file(records.pack(record), fd)
            self._loop.soon(self._flush)

    def stream(self, packets: Iterator[Packet]) -> None:
        """Send them as fast as the client reads, then finish."""
        if not self.is_closed:
            self._stream, self._reading = packets, False
            self.on_close.append(self._loop.call_later(_STREAM_TIME, self.close).cancel)
            self._loop.soon(self._flush)

    def take_descriptor(self) -> int | None:
        """The descriptor that came with the request. The caller closes it."""
        return self._passed.pop(0) if self._passed else None

    def catch_up(self) -> None:
        """Handle all that the client has sent so far, such as what a job left in its socket when it exited."""
        if self.is_closed or self._is_handling:
            return
        left = int.from_bytes(fcntl.ioctl(self._socket, termios.FIONREAD, bytes(4)), sys.byteorder)
        while left > 0 and self._reading and not self.is_closed and (size := self._read()):
            left -= size

    def set_polled(self, is_polled: bool) -> None:
        """If so, what it sends waits for `catch_up`, until it hangs up or is sent something."""
        if not self.is_closed:
            self._is_polled = is_polled
            self._watch()

    def stop(self, reason: str) -> None:
        """Send the last records of its request, if it has made one, and finish."""
        if self.holder:
            self.holder.stop(reason)
        else:
            self.finish()

    def refuse(self, error: RefusedError) -> None:
        self.send(error.record())
        self.finish()

    def finish(self) -> None:
        """Close once the client has all that is queued."""
        if not self.is_closed:
            self._leaving, self._reading = True, False
            self._loop.soon(self._flush)

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._set_deadline(None)
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        self.peer.close()
        while self._passed:
            os.close(self._passed.pop())
        self._stream = self.holder = None
        self.outbox.close()
        while self.on_close:
            self.on_close.pop()()

    def _watch(self) -> None:
        reading = select.EPOLLRDHUP if self._is_polled else select.EPOLLIN
        events = (reading if self._reading else 0) | (select.EPOLLOUT if self.outbox.size or self._stream else 0)
        if events != self._watched:
            self._watched = events
            self._loop.watch(self._socket.fileno(), events, self._ready)

    def _ready(self, events: int) -> None:
        if events & select.EPOLLRDHUP and self._reading:
            self.set_polled(False)
            self.catch_up()
        elif events & select.EPOLLIN and self._reading:
            self._read()
        elif events & (select.EPOLLHUP | select.EPOLLERR):
            self.close()
        if events & select.EPOLLOUT:
            self._flush()

    def _read(self) -> int:
        """Returns how many bytes it took."""
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, 16 * KIB, 1, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return 0
        except OSError:
            self.close()
            return 0
        self._passed += fds
        self.bytes_read += len(data)
        while len(self._passed) > 2:  # One's request may be whole only when the next arrives.
            os.close(self._passed.pop(0))
        if not data:  # It may have closed only its sending half, and still be reading.
            self._reading = False
            self._watch()
            return 0
        self._is_handling = True
        try:
            self._take(data)
        finally:
            self._is_handling = False
        return len(data)

    def _take(self, data: bytes) -> None:
        try:
            for request in self._reader.feed(data):
                self._set_deadline(None)
                self._handled += 1
                self._handle(self, request)
                if self._leaving or self.is_closed:
                    return
        except RefusedError as error:
            self.refuse(error)
            return
        except Exception as error:
            log.exception("cannot serve uid %d", self.peer.uid)
            self.refuse(RefusedError("failed", f"the daemon failed ({describe(error)}). See its log."))
            return
        if self._reader.is_midway and self._deadline is None:
            self._set_deadline(self._timed_out)
        elif not self._reader.is_midway and self.version:
            self._set_deadline(None)

    def _timed_out(self) -> None:
        self._deadline, handled = None, self._handled
        self.catch_up()  # It may be the daemon that was held up.
        if self._handled == handled:
            self.refuse(RefusedError("bad_request", f"no whole request came in {_PATIENCE // SECOND} s."))

    def _set_deadline(self, callback: Callable[[], None] | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = callback and self._loop.call_later(_PATIENCE, callback)

    def _flush(self) -> None:
        self._flush_posted = False
        if self.is_closed:
            return
        while self._stream and self.outbox.size < _STREAM_AHEAD:
            if packet := next(self._stream, None):
                self.outbox.append(packet)
            else:
                self._stream, self._leaving = None, True
        try:
            self.outbox.send(self._socket)
        except OSError:
            self.catch_up()
            self.close()
            return
        if self.outbox.is_hopeless:
            log.warning("dropping a client of uid %d that does not read", self.peer.uid)
        if self.outbox.is_hopeless or (self._leaving and not self.outbox.size):
            self.close()
            return
        if self._leaving:
            self._set_deadline(self.close)
        self._watch()
