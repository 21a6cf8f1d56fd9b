"""Merging in a process of its own. A merge holds the whole recording in memory, which the job may not have to spare."""

import _thread
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from profiler_daemon.client.import_paths import import_paths
from profiler_daemon.errors import ProfilerError, describe

T = TypeVar("T")

_CLEAN_UP_TIME = 2.0  # Seconds that an interrupted merge gets to remove what it has written.
# Slurm signals all of a job's processes, but this one is to end only when its socket closes.
_BOOT = """\
import _signal, sys
_signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
sys.path[:] = [entry for entry in sys.path if entry] + sys.argv[1:]
from profiler_daemon.client.merge_process import main
main()
"""


def run_here(work: Callable[..., T], blocks: Iterable[bytes]) -> T:
    """`work` gets the recording whose bytes are `blocks`."""
    from profiler_daemon.formats.recording import reader as recordings

    return work(recording=recordings.parse(blocks, "the recording"))


def run_apart(work: Callable[..., T], blocks: Iterable[bytes]) -> T:
    """As `run_here`, which it falls back on if no process can be started. `work` and its result are pickled."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with contextlib.ExitStack() as stack:
        try:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *import_paths()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            )
        except OSError:
            return run_here(work, blocks)
        theirs.close()
        ours.settimeout(None)  # The job may have set a default.
        try:
            answer = _ask(ours, work, blocks)
        finally:
            ours.shutdown(socket.SHUT_RDWR)
            try:
                process.wait(_CLEAN_UP_TIME)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
    if answer is None:
        raise ProfilerError(f"the merge's process ended with status {process.returncode}. It may have lacked memory.")
    if isinstance(answer, ProfilerError):
        raise answer
    result: T = answer
    return result


def _ask(connection: socket.socket, work: object, blocks: Iterable[bytes]) -> Any:
    """None if the process died."""
    with contextlib.suppress(ConnectionError):  # It has failed early, and may have said why.
        connection.sendall(pickle.dumps(work), socket.MSG_NOSIGNAL)
        for block in blocks:
            connection.sendall(pickle.dumps(block), socket.MSG_NOSIGNAL)
        connection.sendall(pickle.dumps(None), socket.MSG_NOSIGNAL)
    with contextlib.suppress(EOFError, ConnectionError, pickle.UnpicklingError), connection.makefile("rb") as file:
        return pickle.load(file)
    return None


def main() -> None:
    os.set_blocking(0, True)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def end_with_job() -> None:
        with contextlib.suppress(OSError):
            os.read(0, 1)
        _thread.interrupt_main()

    def blocks() -> Iterator[bytes]:
        yield from iter(lambda: pickle.load(sys.stdin.buffer), None)
        threading.Thread(target=end_with_job, daemon=True).start()

    answer: object
    try:
        answer = run_here(pickle.load(sys.stdin.buffer), blocks())
    except Exception as error:
        answer = ProfilerError(describe(error))
    socket.socket(fileno=0).sendall(pickle.dumps(answer))
    os._exit(0)
