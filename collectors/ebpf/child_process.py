"""A child process and the msgpack messages to and from it. Nothing here waits for it."""

import contextlib
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack

import profiler_daemon
from profiler_daemon import clock
from profiler_daemon.collectors.base import Watcher
from profiler_daemon.collectors.ebpf.child_supervisor import ChildSupervisor
from profiler_daemon.units import MIB, format_duration

_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from {} import main; main(int(sys.argv[1]), sys.argv[2])"


class ChildProcess:
    """Runs `main(fd, folder)` of a module of this package."""

    def __init__(
        self, module: str, folder: str, watcher: Watcher, receive: Callable[[Any], None], fail: Callable[[str], None]
    ) -> None:
        self._watcher, self._receive, self._fail = watcher, receive, fail
        self._unsent = bytearray()
        self._replies = msgpack.Unpacker(strict_map_key=False)
        self._heard_at = clock.now()
        self._socket, theirs = socket.socketpair()
        paths = [*filter(None, sys.path), str(Path(profiler_daemon.__file__).parents[1])]
        boot = _BOOT.format(f"{__package__}.{module}")
        try:
            self.supervisor = ChildSupervisor(
                [sys.executable, "-S", "-c", boot, str(theirs.fileno()), folder, *paths], theirs
            )
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        watcher.watch_edges(self._socket.fileno(), self._read)

    def send(self, message: object) -> None:
        self._unsent += msgpack.packb(message)
        self._write()

    def check(self, limit: int) -> None:
        """Fails it if it has been silent for longer."""
        self._read()  # It may be the daemon that stood still.
        if self._is_open and clock.now() - self._heard_at > limit:
            self._fail(f"it hung for over {format_duration(limit)}")

    def close(self) -> None:
        self._watcher.unwatch(self._socket.fileno())
        self._socket.close()
        self.supervisor.kill()

    @property
    def _is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def _write(self) -> None:
        if self._unsent and self._is_open:
            with contextlib.suppress(BlockingIOError, ConnectionError):  # Reading finds that it has gone.
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]

    def _read(self) -> None:
        while self._is_open:
            try:
                data = self._socket.recv(MIB // 16)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            if not data:
                self._fail(self.supervisor.cause_of_death())
                return
            self._heard_at = clock.now()
            self._replies.feed(data)
            for reply in self._replies:
                if not self._is_open:
                    break
                if isinstance(reply, str):
                    self._fail(f"bcc could not load its program ({reply.rstrip('.')})")
                else:
                    self._receive(reply)
        self._write()
