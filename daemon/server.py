"""The daemon from its start to its stop, and who may connect to it."""

import contextlib
import fcntl
import gc
import logging
import os
import resource
import socket
import sys

from profiler_daemon import pods
from profiler_daemon.collectors.base import Roots
from profiler_daemon.collectors.processes import Container
from profiler_daemon.config.schema import Settings
from profiler_daemon.config.values import group_id
from profiler_daemon.daemon.acceptor import Acceptor
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.dispatcher import Dispatcher
from profiler_daemon.daemon.kubernetes import pod_spec
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.parts import Parts
from profiler_daemon.daemon.peer import SHARE_PIDS, Peer
from profiler_daemon.daemon.requests import (
    RefusedError,
)
from profiler_daemon.units import SECOND

log = logging.getLogger(__name__)

_TICK = 2 * SECOND
_SWITCH_INTERVAL = 0.001  # Seconds that the loop waits for the GIL after each system call, while a follower is busy.
_DESCRIPTOR_TABLE = 16384


class Server:
    def __init__(
        self, listener: socket.socket, settings: Settings, only_uid: int | None = None, roots: Roots | None = None
    ):
        _make_room_for_descriptors(listener)
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self.loop = Loop()
        self._only_uid, self._roots = only_uid, roots or Roots()
        self._has_met_stranger = False
        self.parts = Parts(self.loop, self._roots, settings, self._connect_as)
        self._budgets, self._dispatcher = self.parts.budgets, Dispatcher(self.parts)
        self._acceptor = Acceptor(self.loop, listener, self._admit)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Clients and history stay. A running subscription keeps the perf settings that it began with."""
        self._operators = None
        try:
            self._operators = group_id(settings.operators)
        except LookupError as error:
            log.warning("%s", error)
        self.parts.configure(settings)

    def check_pod(self) -> None:
        """For a daemon that serves a node from a pod."""
        self.parts.lacks = pod_spec.of_spec(self._roots)
        for lack in self.parts.lacks:
            log.warning("the daemon's pod lacks %s. %s %s", *lack)
        if pods.in_pod():
            self.parts.pods.refresh()

    def run(self) -> None:
        gc.freeze()  # A full collection holds the GIL, and most of its time would go to the modules.
        self._tick()
        self.loop.run()
        self.parts.close()

    def shut_down(self) -> None:
        """Give each subscriber its last records, then stop."""
        self._acceptor.close()
        for connection in list(self._budgets):
            connection.on_close.insert(0, self._stop_if_idle)
            connection.stop("shutdown")
        self.loop.call_later(SECOND, self.loop.stop)
        self._stop_if_idle()

    def _stop_if_idle(self) -> None:
        if not len(self._budgets):
            self.loop.stop()

    def _tick(self) -> None:
        self.loop.call_later(_TICK, self._tick)
        for callback in self.parts.on_tick:
            self.loop.soon(callback)

    def _admit(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as undo:
            peer = undo.enter_context(contextlib.closing(Peer(sock, lambda: self._operators)))
            if self._only_uid not in (None, peer.uid):
                raise RefusedError("not_yours", "this is another user's private daemon.")
            self._budgets.check_connection(peer)
            undo.pop_all()
        if not peer.pid and not self._has_met_stranger:
            self._has_met_stranger = True
            log.warning(
                "a client is outside the daemon's pid namespace, so it cannot attach (logged once). %s", SHARE_PIDS
            )
        # It counts against the limits at once, though a new pod's is served only when the pod has a name.
        self.parts.pods.when_known([peer.container], self._add(sock, peer).start)

    def _connect_as(self, uid: int, container: Container) -> socket.socket:
        """From any thread."""
        ours, theirs = socket.socketpair()
        peer = Peer(ours, lambda: None)
        peer.act_for(uid, container)
        self.loop.post(lambda: self._add(ours, peer).start())
        return theirs

    def _add(self, sock: socket.socket, peer: Peer) -> Connection:
        connection = Connection(self.loop, sock, peer, self._dispatcher.handle, self._budgets.queue_room)
        self._budgets.add(connection)
        return connection


def _make_room_for_descriptors(any_file: socket.socket) -> None:
    """Growing the table stalls each thread that opens a file for tens of milliseconds, unless there is only one."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.suppress(OSError):
        os.close(fcntl.fcntl(any_file, fcntl.F_DUPFD_CLOEXEC, min(hard, _DESCRIPTOR_TABLE) - 1))
