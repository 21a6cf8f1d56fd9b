"""Starting a daemon for this process alone, when no service is running."""

import contextlib
import os
import socket
import subprocess
import sys
import threading

from profiler_daemon.client.connection import COMMAND_PATIENCE, Connection, LostDaemonError, NoDaemonError
from profiler_daemon.client.descriptors import Descriptor
from profiler_daemon.client.import_paths import import_paths

_START_TIME = 30.0  # Seconds. Imports can be slow on a network file system, and the job does not wait for this.

# The fork makes the daemon no child of the job, whose own wait() calls must not meet it.
_BOOT = """\
import os, sys
if os.fork():
    os._exit(0)
sys.path[:] = [entry for entry in sys.path if entry] + sys.argv[3:]
from profiler_daemon.daemon.private import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""

_lock = threading.Lock()
_running: tuple[bytes, Descriptor] | None = None  # Its address, and the pipe whose closing ends it.


def connect() -> Connection:
    """One daemon serves all of this process's recordings, and sleeps between them."""
    with _lock:
        if _running:
            try:
                return Connection(_running[0])
            except (NoDaemonError, LostDaemonError):
                _let_go()
        address = _start()
    try:
        return Connection(address, _START_TIME)
    except (NoDaemonError, LostDaemonError) as error:
        raise LostDaemonError(
            f"a private daemon did not start. Run `{sys.executable} -m profiler_daemon serve --socket /tmp/test.sock` "
            "to see why."
        ) from error


def or_service(path: str) -> str | bytes:
    """The address of the daemon at `path`, or else of a private one."""
    try:
        Connection(path, COMMAND_PATIENCE).close()
    except NoDaemonError:
        with contextlib.closing(connect()) as connection:
            return connection.address
    except LostDaemonError:
        pass  # Whoever uses it will say so, or get round it.
    return path


def _start() -> bytes:
    global _running
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")  # An unused abstract name: no file to clean up. The daemon admits only this user.
        listener.listen()
        address: bytes = listener.getsockname()
        theirs, ours = os.pipe()
        _running = (address, Descriptor(ours))
        try:
            subprocess.run(
                [sys.executable, "-c", _BOOT, str(listener.fileno()), str(theirs), *import_paths()],
                pass_fds=(listener.fileno(), theirs),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the job, which then still gets its counters.
                timeout=_START_TIME,
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise LostDaemonError(f"cannot start a private daemon: {error}") from error
        finally:
            os.close(theirs)
    return address


def _let_go() -> None:
    global _running
    if _running:
        _running[1].close()
    _running = None


def _reset_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _let_go()


os.register_at_fork(after_in_child=_reset_in_child)
