"""Another process's memory, read while it runs. Any of it may change or vanish between two reads."""

import os
from typing import NamedTuple


class TornError(Exception):
    """What was read cannot be what it should be."""


class UnreadableError(Exception):
    """A process has no stacks for us. The message says why."""


class Mapping(NamedTuple):
    start: int
    end: int
    is_executable: bool
    offset: int
    inode: int
    path: str


class Memory:
    def __init__(self, fd: int) -> None:
        """`fd` is of /proc/PID/mem. It reads nothing once the process has exited or called exec."""
        self.fd = fd

    def read(self, address: int, size: int) -> bytes:
        try:
            data = os.pread(self.fd, size, address)
        except (OSError, OverflowError):
            raise TornError from None
        if len(data) != size:
            raise TornError
        return data

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")


def read_mappings(pid: int) -> list[Mapping]:
    """Those of files, in order of address."""
    with open(f"/proc/{pid}/maps", errors="replace") as file:
        rows = [line.rstrip("\n").split(maxsplit=5) for line in file if "/" in line]
    found = []
    for addresses, permissions, offset, _, inode, path in rows:
        start, end = (int(each, 16) for each in addresses.split("-"))
        found.append(Mapping(start, end, "x" in permissions, int(offset, 16), int(inode), path))
    return found
