"""Accepting connections, also when no descriptor is left for them."""

import contextlib
import errno
import logging
import os
import select
import socket
from collections.abc import Callable

from profiler_daemon import clock, records
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.requests import RefusedError
from profiler_daemon.units import MILLISECOND, MINUTE

log = logging.getLogger(__name__)

_PAUSE = 100 * MILLISECOND


class Acceptor:
    def __init__(self, loop: Loop, listener: socket.socket, admit: Callable[[socket.socket], None]) -> None:
        """`admit` takes the socket over, or raises `RefusedError`."""
        self._loop, self._listener, self._admit = loop, listener, admit
        self._reserve: int | None = None  # Given up for a moment, to tell a client why it is turned away.
        self._quiet_until = 0
        self._is_open = True
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._is_open = False
        self._loop.unwatch(self._listener.fileno())

    def _listen(self) -> None:
        """Only with the reserve in hand. Another thread may have taken its place for a moment, and no client must."""
        if not self._is_open:
            return
        try:
            self._reserve = os.dup(self._listener.fileno())
        except OSError:
            self._pause()
        else:
            self._loop.watch(self._listener.fileno(), select.EPOLLIN, self._accept)

    def _pause(self) -> None:
        """A client that stays in the backlog would spin the loop."""
        self._loop.unwatch(self._listener.fileno())
        self._loop.call_later(_PAUSE, self._listen)

    def _accept(self, _: int) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            self._overloaded(error)
            return
        try:
            self._admit(connection)
        except RefusedError as error:
            self._turn_away(connection, error)
        except OSError as error:  # Finding out who it is takes descriptors too.
            self._turn_away(connection, _overload(error))

    def _overloaded(self, error: OSError) -> None:
        if self._reserve is not None:
            os.close(self._reserve)
            self._reserve = None
        try:
            self._turn_away(self._listener.accept()[0], _overload(error))
        except OSError:
            self._pause()
        else:
            self._listen()

    def _turn_away(self, connection: socket.socket, error: RefusedError) -> None:
        if (now := clock.now()) >= self._quiet_until:
            self._quiet_until = now + MINUTE
            log.warning("turned a client away (logged once a minute): %s", error)
        with connection, contextlib.suppress(OSError):
            data = records.pack(records.hello(time=now)) + records.pack(error.record())
            connection.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _overload(error: OSError) -> RefusedError:
    remedy = "Raise its `ulimit -n`, or the unit's LimitNOFILE." if error.errno == errno.EMFILE else "Try later."
    return RefusedError("limit", f"the daemon cannot take a client: {error.strerror}. {remedy}")
