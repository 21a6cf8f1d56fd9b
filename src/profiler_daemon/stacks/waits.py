"""What a thread is doing: the kernel says what it sleeps on, and glibc says whether that is the GIL."""

import functools
import os
import re
import struct
from collections.abc import Collection

from profiler_daemon.records import STACK_STATES
from profiler_daemon.stacks.layouts import GIL_SIZE
from profiler_daemon.stacks.memory import Memory, TornError

RUNNING, GIL, OTHER, DISK, STOPPED = map(STACK_STATES.index, ("running", "gil", "other", "disk", "stopped"))
# By the kernel function that it sleeps in.
_SLEEPS = {
    "lock": "futex",
    "sleep": "nanosleep",
    "pipe": "pipe",
    "socket": r"^sk_|^__skb_|^unix_|^inet_|^tcp_|sock|^wait_woken",
    "poll": r"poll|select|^schedule_hrtimeout",
    "child": r"^do_wait|^kernel_wait|^kernel_clone|vfork",
    "disk": r"io_schedule|folio_wait|wait_on_|_bio_|^blk_|jbd2|^ext4|^xfs|^xlog|^btrfs"
    r"|^nfs|^rpc_|fuse|^request_wait|dirty_pages",
    "stopped": r"signal_stop|ptrace_stop|freez",
}
_STATE_LETTERS = {b"R": RUNNING, b"D": DISK, b"T": STOPPED, b"t": STOPPED}
# In glibc's struct pthread, on x86-64 and on aarch64. The list of clean-up handlers lies this far after the id.
_ID_OFFSETS, _CLEAN_UP = (0x2D0, 0xD0), 0x28


@functools.lru_cache(512)
def _sleep_in(function: bytes) -> int:
    text = function.decode(errors="replace")
    return next((STACK_STATES.index(name) for name, pattern in _SLEEPS.items() if re.search(pattern, text)), OTHER)


class Task:
    """A thread's files in /proc. Each call raises OSError once it has exited."""

    _has_wchan = False  # Until it has named a function, its 0 may mean that the kernel does not say.

    def __init__(self, pid: int, tid: int) -> None:
        self._folder = f"/proc/{pid}/task/{tid}"
        self._files: dict[str, int | None] = {}

    def _read(self, name: str, size: int) -> bytes:
        """Empty if the kernel has no such file."""
        if fd := self._files.get(name):
            return os.pread(fd, size, 0)
        if name not in self._files:
            try:
                self._files[name] = os.open(f"{self._folder}/{name}", os.O_RDONLY)
            except FileNotFoundError:
                if name == "stat":
                    raise
                self._files[name] = None
        return b"" if (fd := self._files[name]) is None else os.pread(fd, size, 0)

    def progress(self) -> bytes:
        """It changes whenever the thread gets a CPU. Empty if the kernel does not count that."""
        found = self._read("schedstat", 80)
        return b"" if found.endswith(b" 0\n") else found

    def kernel_function(self) -> str:
        """That it sleeps in."""
        return self._read("wchan", 64).decode(errors="replace").removeprefix("0")

    def state(self) -> int:
        if (function := self._read("wchan", 64)) not in (b"", b"0"):
            Task._has_wchan = True
            return _sleep_in(function)
        if self._has_wchan:
            return RUNNING
        return _STATE_LETTERS.get(self._read("stat", 100).rpartition(b") ")[2][:1], OTHER)

    def close(self) -> None:
        for fd in filter(None, self._files.values()):
            os.close(fd)
        self._files.clear()


def find_id(memory: Memory, pthread: int, ids: Collection[int]) -> tuple[int, int] | None:
    """A thread's id, which is one of `ids`, and the address of its clean-up handlers. None with another C library."""
    for offset in _ID_OFFSETS:
        try:
            if (tid := int.from_bytes(memory.read(pthread + offset, 4), "little")) in ids:
                return tid, pthread + offset + _CLEAN_UP
        except TornError:
            continue
    return None


def awaits_gil(memory: Memory, clean_up: int, gil: int) -> bool:
    """pthread_cond_wait pushes a handler, whose argument names the condition. The GIL has two of its own."""
    try:
        if not (handler := memory.word(clean_up)):
            return False
        (condition,) = struct.unpack("<8xQ", memory.read(memory.word(handler + 8), 16))
    except TornError:
        return False
    return bool(gil <= condition < gil + GIL_SIZE)
