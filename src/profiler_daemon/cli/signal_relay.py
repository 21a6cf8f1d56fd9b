"""Passing each signal that `run` gets on to the job, unless the job got it too."""

import atexit
import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from profiler_daemon.cli import signal_witness
from profiler_daemon.cli.signal_witness import Caught, Inbox, readable

_TOGETHER = 0.15  # Seconds within which a signal to many processes has reached all of them.
_IDLE_POLL, _BUSY_POLL = 0.1, 0.01
_PATIENCE = 200  # Polls of _IDLE_POLL for a witness's answer. Not a deadline, which would pass while we are stopped.
_SI_QUEUE = -1
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *_STOPS}


class _Held(NamedTuple):
    caught: Caught
    sent_after: float  # Long before it was read, if we were stopped.
    due: float


class _Witness:
    """If it cannot start, or dies, it has seen nothing."""

    def __init__(self, job: int, command: Sequence[str], place: str) -> None:
        self._unmatched = defaultdict[int, deque[float]](deque)  # When it got each signal, by number.
        self._latest: dict[int, float] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self.pid: int | None = None
        with contextlib.suppress(OSError), open(signal_witness.__file__, "rb") as program:
            # Its command line holds the job's and not our name, so that `pkill -f` finds both or neither.
            python = [os.path.realpath(sys.executable), "-IS", f"/proc/self/fd/{program.fileno()}"]
            self._process = subprocess.Popen(
                [*python, str(os.getpid()), str(job), place, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=[program.fileno()],
                preexec_fn=os.setpgrp if place == "outside" else None,
            )
            self.pid = self._process.pid
        atexit.register(self.close)  # An error of ours must not make it kill the job.

    def tell(self, word: bytes) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(word)

    def update(self) -> None:
        """Learn of every signal that it has been sent so far, however slow it is to run."""
        self.tell(signal_witness.REPORT)
        for number, moment in json.loads(self._read_line() or b"[]"):
            self._unmatched[number].append(moment)
            self._latest[number] = moment

    def _read_line(self) -> bytes:
        line, polls = b"", 0
        while self._process and self._process.stdout and not line.endswith(b"\n"):
            if readable([self._process.stdout.fileno()], _IDLE_POLL):
                line += (part := self._process.stdout.read(1 << 16))
                if not part:
                    self.close()
            elif (polls := polls + 1) > _PATIENCE:
                self.close()
            elif stop_signal(self._process.pid):  # The group was stopped, and we alone were continued.
                self._process.send_signal(signal.SIGCONT)
        return line if self._process else b""

    def has_had(self, held: _Held) -> bool:
        return self._latest.get(held.caught.number, -1) >= held.sent_after

    def match(self, held: _Held) -> bool:
        """Whether it got that signal too. Each that it got answers for one of ours."""
        moments = self._unmatched[held.caught.number]
        while moments:
            if moments.popleft() >= held.sent_after - _TOGETHER:
                return True
        return held.caught.number < signal.SIGRTMIN and self.has_had(held)  # The kernel may have merged two of its.

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:
                process.kill()


def stop_signal(child: int) -> int | None:
    """The signal that stopped it, for as long as it is stopped."""
    with contextlib.suppress(ChildProcessError):  # It has ended.
        if found := os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
            return found.si_status
    return None


class Relay:
    """Every signal must be blocked in every thread."""

    def __init__(self, inbox: Inbox, job: int, command: Sequence[str]) -> None:
        self._inbox, self._job = inbox, job
        self._held = deque[_Held]()
        self._empty_at = time.monotonic()
        self._inside = _Witness(job, command, "inside")
        # A job that leads its group stays in it. Under us it can leave, as `timeout` does, and a second witness then
        # tells a signal to the group, which missed the job, from one to every process.
        self._outside = _Witness(job, command, "outside") if os.getpgrp() == os.getpid() else None
        self._witnesses = [each for each in (self._inside, self._outside) if each]

    def poll(self) -> None:
        """Wait a moment for signals, and pass on those that are due."""
        readable([self._inbox.fd], _BUSY_POLL if self._held else _IDLE_POLL)
        now = time.monotonic()
        self._take()
        if self._held and self._held[0].due <= now:
            for witness in self._witnesses:
                witness.update()
            self._take()
            while self._held and self._held[0].due <= now:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    self._pass_on(self._held.popleft())

    def is_idle(self) -> bool:
        self._take()
        return not self._held

    @contextlib.contextmanager
    def stopping(self) -> Iterator[None]:
        """While we are stopped in here, the witness wakes us if the job goes on."""
        self._inside.tell(signal_witness.STOPPING)
        yield
        self._inside.tell(signal_witness.RUNNING)

    def close(self) -> None:
        for witness in self._witnesses:
            witness.close()
        self._inbox.take()  # They were for the job.
        os.close(self._inbox.fd)

    def _take(self) -> None:
        before = time.monotonic()
        for caught in self._inbox.take():
            is_about_us = caught.code > 0 and caught.number in (signal.SIGCHLD, signal.SIGXCPU)
            if not is_about_us and caught.sender not in (os.getpid(), self._inside.pid):
                self._held.append(_Held(caught, self._empty_at, time.monotonic() + _TOGETHER))
        self._empty_at = before

    def _pass_on(self, held: _Held) -> None:
        caught = held.caught
        to_group = self._inside.match(held) or (caught.code > 0 and caught.number in _FROM_TERMINAL)
        to_all = self._outside is not None and self._outside.match(held)
        if self._was_undone(caught.number):
            return
        if to_group:
            if self._outside and not to_all and (group := os.getpgid(self._job)) != os.getpgrp():
                os.killpg(group, caught.number)
            return
        target = os.getppid() if caught.sender == self._job else self._job  # The job meant its parent.
        if target and caught.code == _SI_QUEUE:
            ctypes.CDLL(None).sigqueue(target, caught.number, ctypes.c_void_p(caught.value))
        elif target:  # A parent in another pid namespace is 0.
            os.kill(target, caught.number)

    def _was_undone(self, number: int) -> bool:
        """A stop and a SIGCONT discard each other while pending, so the witness may have seen only the later."""
        opposite = {signal.SIGCONT} if number in _STOPS else _STOPS if number == signal.SIGCONT else None
        return bool(opposite and any(e.caught.number in opposite and self._inside.has_had(e) for e in self._held))
