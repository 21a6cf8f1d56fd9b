"""The listening socket."""

import errno
import fcntl
import os
import socket
import stat
from pathlib import Path

from profiler_daemon.errors import ProfilerError


def bind_for_all(sock: socket.socket, path: str | bytes) -> None:
    """Anyone may connect: what each may see is decided from their credentials."""
    umask = os.umask(0o111)
    try:
        sock.bind(path)
    finally:
        os.umask(umask)


class Listener:
    """Owns a socket's path for the length of a `with` block."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).absolute()
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self._bind(path)
        except OSError as error:
            self.socket.close()
            remedy = "Choose a path that you can write to with --socket."
            if error.errno is None or error.errno == errno.ENAMETOOLONG:
                remedy = "A socket's path holds at most 107 bytes: choose a shorter one with --socket."
            raise ProfilerError(f"cannot listen on {path}: {error.strerror or error}. {remedy}") from error

    def _bind(self, path: str) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # The lock settles a race between two daemons that both find a stale socket.
        self._lock = os.open(f"{self._path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        taken = ProfilerError(f"another daemon is serving {path}. Stop it, or choose another path with --socket.")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise taken from None
        if not os.fstat(self._lock).st_nlink:  # Its last holder has just removed it.
            os.close(self._lock)
            return self._bind(path)
        if os.path.lexists(self._path):
            if not stat.S_ISSOCK(self._path.lstat().st_mode):
                raise ProfilerError(
                    f"{path} exists and is not a socket. Remove it, or choose another path with --socket."
                )
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(path) != errno.ECONNREFUSED:
                    raise taken
            self._path.unlink()
        bind_for_all(self.socket, path)
        return self.socket.listen(socket.SOMAXCONN)

    def __enter__(self) -> socket.socket:
        return self.socket

    def __exit__(self, *_: object) -> None:
        self._path.unlink(missing_ok=True)
        self.socket.close()
        Path(f"{self._path}.lock").unlink(missing_ok=True)
        os.close(self._lock)
