"""Sampling one process's stacks for the length of a capture."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Iterator

import msgpack

from profiler_daemon import pods, records
from profiler_daemon.client.descriptors import Descriptor, unnamed_file
from profiler_daemon.client.main_thread import Finalizer
from profiler_daemon.client.reader_process import ReaderProcess
from profiler_daemon.errors import describe
from profiler_daemon.files import read_blocks
from profiler_daemon.jobs import OWN_THREADS

_START_TIME, _STOP_TIME = 1.0, 2.0  # Seconds that the job waits at most.
HOW_TO_READ = (
    "this user may not read its memory. Call profiler_daemon.attach() in the job, start it with "
    "`profiler-daemon run`, or "
) + pods.remedy(
    "run this as root (in a container, with CAP_SYS_PTRACE).",
    "run this as root with SYS_PTRACE and DAC_OVERRIDE in the pod's securityContext.capabilities.add.",
)


class StackReader:
    """It never raises. Without stacks, `trouble` says why."""

    def __init__(self, pid: int | None = None) -> None:
        """Of this process, or of another. The reader loads meanwhile, and samples from `start` on."""
        self._pid, self._is_own, self._owner = pid or os.getpid(), pid is None, os.getpid()
        self.trouble = ""
        self._process: ReaderProcess | None = None
        self._output: Descriptor | None = None
        self._thread: threading.Thread | None = None
        self._own_thread: records.Record | None = None
        self._started = threading.Event()
        self._asked: float | None = None
        try:
            self._spawn()
        except (OSError, RuntimeError, subprocess.SubprocessError) as error:
            is_denied = isinstance(error, PermissionError) and str(error.filename).endswith("/mem")
            self.trouble = HOW_TO_READ if is_denied and not self._is_own else f"no reader started: {describe(error)}"
            self._close()

    def _spawn(self) -> None:
        self._output = unnamed_file()
        Finalizer(self, self._output.close, at_exit=False)
        self._process = ReaderProcess("main", self._pid, self._output.fileno())
        thread = threading.Thread(target=self._answer, args=(self._process,), name=f"{OWN_THREADS}-stacks", daemon=True)
        thread.start()
        self._thread = thread

    def _answer(self, process: ReaderProcess) -> None:
        kind = ""
        with contextlib.suppress(BaseException):  # The job may close our descriptors.
            while kind not in ("stopped", "failed"):
                kind, *values = process.hear(1) or [""]
                if kind == "started":
                    self._started.set()
                elif kind == "failed":
                    self.trouble = values[0]
        if kind not in ("stopped", "failed"):
            self.trouble = "their reader ended early."
        self._started.set()

    def start(self, rate: int, clock_offset: int) -> None:
        """Returns when the first sample has been taken, or after a second."""
        self.ask_to_start(rate, clock_offset)
        if self._thread:
            self._started.wait(_START_TIME)

    def ask_to_start(self, rate: int, clock_offset: int) -> None:
        if self._thread and self._process and self._asked is None:
            self._asked = time.monotonic()
            self._process.say("start", rate, clock_offset, True)

    @property
    def is_starting(self) -> bool:
        """It has been asked to, and is not overdue."""
        return self._asked is not None and not self._started.is_set() and time.monotonic() < self._asked + _START_TIME

    def ask_to_stop(self) -> None:
        if self._thread and self._process and self._owner == os.getpid():
            self._process.say("stop")

    def stop(self) -> None:
        if self._thread and self._process and self._owner == os.getpid():
            self._process.say("stop")
            self._thread.join(_STOP_TIME if self._process.is_open else 0)
            if self._thread.is_alive():
                self.trouble = "their reader did not answer, so the last are missing."
                self._process.interrupt()
            self._own_thread = records.own_thread(self._owner, self._thread.native_id)
            self._thread = None  # Freeing a thread runs Python code that drops exceptions, so that happens here.
        self._close()

    def _close(self) -> None:
        if self._process:
            self._process.close()

    def blocks(self) -> Iterator[bytes]:
        """A recording's records, once it has stopped."""
        yield records.pack(records.hello())
        if self._is_own and self._own_thread:
            yield records.pack(self._own_thread)
        if self.trouble:
            yield records.pack(records.unavailable("stacks", self.trouble))
        if self._output and self._output.is_open():
            yield from _whole_records(self._output.fileno())


def _whole_records(fd: int) -> Iterator[bytes]:
    """A reader that was killed may have left a part of one."""
    unpacker, whole = msgpack.Unpacker(), 0
    for block in read_blocks(fd):
        unpacker.feed(block)
        with contextlib.suppress(msgpack.OutOfData):
            while True:
                unpacker.skip()
                whole = unpacker.tell()
    for block in read_blocks(fd):
        yield block[: max(whole, 0)]
        whole -= len(block)
