"""A process beside the job that records the signals it gets, and does what `run` cannot once stopped or killed.

A terminal, `kill -- -PGID` and Slurm signal many processes at once, and nothing in a signal says so. What the witness
got, the job got too. This file is also the witness's program, so it imports only the standard library.
"""

import collections
import contextlib
import ctypes
import json
import os
import select
import signal
import struct
import sys
import time
from typing import NamedTuple

CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
REPORT, STOPPING, RUNNING = b"?", b"s", b"r"  # What `run` sends.
_SIGINFO = struct.Struct("=I4xiI32xQ72x")  # From struct signalfd_siginfo.
_STATE, _START_TIME = 0, 19  # In /proc/PID/stat, after the name.
_POLL = 0.1
_MOST_KEPT = 1 << 16


class Caught(NamedTuple):
    number: int
    code: int  # si_code: above 0 if the kernel sent it.
    sender: int
    value: int  # sigqueue's.


class Inbox:
    """This process's signals, which must be blocked. Unlike Python's sigtimedwait, a signalfd gives their values."""

    def __init__(self) -> None:
        libc, every = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(128)
        libc.sigfillset(every)
        self.fd: int = libc.signalfd(-1, every, os.O_CLOEXEC | os.O_NONBLOCK)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def take(self) -> list[Caught]:
        found: list[Caught] = []
        with contextlib.suppress(BlockingIOError):
            while True:
                found += map(Caught._make, _SIGINFO.iter_unpack(os.read(self.fd, 64 * _SIGINFO.size)))
        return found


def readable(fds: list[int], timeout: float) -> list[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(1000 * timeout)]


def _stat(pid: int, field: int) -> bytes | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].split()[field]
    except (OSError, IndexError):
        return None


def _main(runner: int, job: int, shares_stops: bool) -> None:
    inbox, started = Inbox(), _stat(job, _START_TIME)
    seen = collections.deque[tuple[int, float]](maxlen=_MOST_KEPT)
    follows_job, differs_since = False, None
    while True:
        words = os.read(0, 4096) if 0 in readable([0, inbox.fd], _POLL) else None
        if words == b"":  # `run` ends its witnesses before it exits, so it was killed.
            if _stat(job, _START_TIME) == started:  # If this was stopped, the pid may be another's by now.
                os.kill(job, signal.SIGKILL)
            return
        seen.extend((each.number, time.monotonic()) for each in inbox.take() if each.sender != runner)
        for word in words or b"":
            follows_job = word in STOPPING  # Any other word shows that `run` is running.
            if word in REPORT:
                with contextlib.suppress(BrokenPipeError):
                    print(json.dumps(list(seen)), flush=True)
                seen.clear()
        if words or not (shares_stops and _stat(runner, _STATE) == b"T" and _stat(job, _STATE) not in (b"T", b"t")):
            differs_since = None
        elif differs_since is None:  # Look twice: a signal to many does not reach all at one instant.
            differs_since = time.monotonic()
        elif time.monotonic() - differs_since >= _POLL:
            differs_since = None
            if follows_job:  # The job was continued or killed by its own pid.
                os.kill(runner, signal.SIGCONT)
            else:  # `run` got a SIGSTOP, which it cannot pass on.
                os.kill(job, signal.SIGSTOP)
                follows_job = True  # From here on, `run` is to wake if the job does.


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "inside")
