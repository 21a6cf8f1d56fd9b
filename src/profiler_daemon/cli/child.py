"""Running a command so that it inherits, stops and ends just as if it had been run directly."""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from profiler_daemon.cli.signal_relay import Relay, stop_signal
from profiler_daemon.cli.signal_witness import CATCHABLE, Inbox

_PR_SET_DUMPABLE = 4
# Once the job has ended, these interrupt our own work. Any other was meant for the job, and must not change its status.
_INTERRUPTS = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP}


class Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Call before any thread starts, so that all inherit the blocked signals. Raises OSError."""
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        ignores_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        self._borrower: int | None = None  # The job's own process group, once it has been given the terminal.
        inbox, environment = Inbox(), _with_original_locale(environment)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._pid = os.fork()
                if not self._pid:
                    ours.close()
                    _run_in_child(command, environment, self._mask, ignores_children, theirs)
            self._relay = Relay(inbox, self._pid, command)
            try:
                ours.send(b"\0")  # The witnesses are there, so it may start.
                failure = ours.recv(1)
            except ConnectionError:  # It was killed, as `wait` will find.
                failure = b""
        if failure:
            self.wait()
            raise OSError(failure[0], os.strerror(failure[0]), command[0])
        _let_go_of_inherited_files()

    def wait(self) -> int:
        """Its exit status, or minus the signal that ended it. We are stopped for as long as it is."""
        # It is reaped last, so that its pid is not reused while a witness could signal it.
        while not os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self._relay.poll()
            if (number := stop_signal(self._pid)) and self._relay.is_idle() and not self._lend_terminal(number):
                with self._relay.stopping():
                    if stop_signal(self._pid) and self._relay.is_idle():
                        _raise_with_default_action(number)
        if self._borrower:
            _move_terminal(self._borrower, os.getpgrp())
        self._relay.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS - self._mask)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def _lend_terminal(self, stopped_by: int) -> bool:
        """A job that made a group of its own would, in our place as the leader, have stayed in the foreground."""
        ours, group = os.getpgrp(), os.getpgid(self._pid)
        if stopped_by not in (signal.SIGTTIN, signal.SIGTTOU) or ours != os.getpid() or group == ours:
            return False
        if not _move_terminal(ours, group):
            return False
        self._borrower = group
        os.killpg(group, signal.SIGCONT)
        return True


def _run_in_child(
    command: Sequence[str],
    environment: Mapping[str, str],
    mask: Iterable[int],
    ignores_children: bool,
    parent: socket.socket,
) -> NoReturn:
    """In the forked process. posix_spawn cannot ignore SIGCHLD, and leaves glibc's own two signals ignored."""
    try:
        if parent.recv(1):
            for number in CATCHABLE:
                # Python ignores these two as it starts, and keeps no record of how they were.
                if callable(signal.getsignal(number)) or number in (signal.SIGPIPE, signal.SIGXFSZ):
                    signal.signal(number, signal.SIG_DFL)
            if ignores_children:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _execute(command, environment)
    except OSError as error:
        parent.send(bytes([error.errno or errno.EINVAL]))
    except ValueError:  # Its name is empty.
        parent.send(bytes([errno.ENOENT]))
    finally:
        os._exit(127)


def _execute(command: Sequence[str], environment: Mapping[str, str]) -> None:
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        script = shutil.which(command[0])
        if error.errno != errno.ENOEXEC or not script or script.endswith(".py"):
            raise
        with open(script, "rb") as file:
            if b"\0" in file.readline(80):  # A program for another machine.
                raise
        os.execve("/bin/sh", ["sh", script, *command[1:]], environment)  # As a shell runs a script with no #! line.


def _with_original_locale(environment: Mapping[str, str]) -> Mapping[str, str]:
    """Under the C locale, Python sets LC_CTYPE in its own environment as it starts."""
    with contextlib.suppress(OSError):
        if environment.get("LC_CTYPE") == os.environ.get("LC_CTYPE"):
            entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            original = dict(each.split("=", 1) for each in entries if each.startswith("LC_CTYPE="))
            return {name: value for name, value in environment.items() if name != "LC_CTYPE"} | original
    return environment


def _let_go_of_inherited_files() -> None:
    """So that a pipe or a lock that the job closes is closed. We still write to stdout and stderr."""
    with contextlib.suppress(OSError), open(os.devnull, "rb") as null:
        for fd in {*map(int, os.listdir("/proc/self/fd"))} - {1, 2}:
            with contextlib.suppress(OSError):
                if os.get_inheritable(fd):  # None that Python opens is.
                    os.dup2(null.fileno(), fd, inheritable=fd == 0)


def _move_terminal(holder: int, taker: int) -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == holder:
            os.tcsetpgrp(terminal.fileno(), taker)
            return True
    return False


def _raise_with_default_action(number: int) -> None:
    if number not in CATCHABLE:
        os.kill(os.getpid(), number)
        return
    handler = signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    signal.signal(number, handler or signal.SIG_DFL)


def end_like(status: int) -> int:
    """By the same signal if there was one, so that a shell or a scheduler sees the same."""
    if status < 0:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError):
                stream.flush()
        # Our core would replace the job's. RLIMIT_CORE does not stop one that is piped to a program.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))
        _raise_with_default_action(-status)
    return status if status >= 0 else 128 - status
