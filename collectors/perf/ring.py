"""A perf ring buffer, and its records as columns."""

import ctypes
import mmap
import struct
import threading
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

from profiler_daemon.collectors.perf import abi
from profiler_daemon.errors import ProfilerError

_HEADER = struct.Struct("=IHH")
_RUN = 2048  # Records checked in one go, which bounds the work wasted where the run is short.
_LARGEST_RECORD = 512


def _ordered_access() -> tuple[Callable[[int], int], Callable[[int, int], None]]:
    """A load-acquire and a store-release of eight bytes at an address."""

    def load(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    def store(address: int, value: int) -> None:
        ctypes.c_uint64.from_address(address).value = value

    if abi.MACHINE == "x86_64":  # Every load and store is ordered enough there.
        return load, store
    try:
        atomic = ctypes.PyDLL("libatomic.so.1")
    except OSError:
        return _fenced(load, store)
    load_8, store_8 = atomic["__atomic_load_8"], atomic["__atomic_store_8"]
    load_8.argtypes, load_8.restype = [ctypes.c_void_p, ctypes.c_int], ctypes.c_uint64
    store_8.argtypes, store_8.restype = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int], None
    return (lambda address: load_8(address, 2)), (lambda address, value: store_8(address, value, 3))


def _fenced(
    load: Callable[[int], int], store: Callable[[int, int], None]
) -> tuple[Callable[[int], int], Callable[[int, int], None]]:
    """Without libatomic: releasing a lock and taking it again is a full barrier."""
    lock = threading.Lock()

    def fenced_load(address: int) -> int:
        with lock:
            value = load(address)
        with lock:
            return value

    def fenced_store(address: int, value: int) -> None:
        with lock:
            pass
        with lock:
            store(address, value)

    return fenced_load, fenced_store


_load, _store = _ordered_access()


class Ring:
    def __init__(self, fd: int, size: int) -> None:
        """`size` is a power of two. Raises PermissionError past the limit on locked memory."""
        self.size = max(size, mmap.PAGESIZE)
        self._map = mmap.mmap(fd, mmap.PAGESIZE + self.size)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._tail = 0
        self._head = memoryview(self._map)[abi.DATA_HEAD : abi.DATA_TAIL].cast("Q")

    def is_empty(self) -> bool:
        """Ten times quicker than `take`, for a host with hundreds of idle rings."""
        return self._head[0] == self._tail

    def take(self) -> tuple[bytes, bool]:
        """The records since the last call, and whether the ring was ever too full for another."""
        if self._map.closed:  # The address below would be stale.
            return b"", False
        tail, head = self._tail, _load(self._address + abi.DATA_HEAD)
        if head == tail:
            return b"", False
        start = mmap.PAGESIZE + tail % self.size
        end = start + head - tail
        data = self._map[start:end]
        if end > len(self._map):
            data += self._map[mmap.PAGESIZE : end - self.size]
        self._tail = head
        _store(self._address + abi.DATA_TAIL, head)
        return data, _load(self._address + abi.DATA_HEAD) - tail > self.size - _LARGEST_RECORD

    def close(self) -> None:
        self._head.release()
        self._map.close()


class Other(NamedTuple):
    """A record of another type than the ring's usual one."""

    type: int
    misc: int
    body: bytes

    @property
    def time(self) -> int:
        """From the `sample_id` that ends it."""
        return int.from_bytes(self.body[-8:], "little", signed=True)


def split(data: bytes, usual: int, size: int) -> tuple[bytes, list[Other]]:
    """Part the records of one type and size, still packed, from all the others."""
    count, rest = divmod(len(data), size)
    if count and not rest and _HEADER.unpack_from(data)[::2] == (usual, size) and data[::size] == data[:1] * count:
        return data, []
    runs, others = [], []
    for kind, misc, start, end in _walk(data, usual, size):
        if kind is None:
            runs.append(memoryview(data)[start:end])
        else:
            others.append(Other(kind, misc, data[start + _HEADER.size : end]))
    return b"".join(runs), others


def _walk(data: bytes, usual: int, size: int) -> Iterator[tuple[int | None, int, int, int]]:
    marker = bytes([usual])
    position = 0
    while position < len(data):
        kind, misc, length = _HEADER.unpack_from(data, position) if len(data) - position >= 8 else (0, 0, 0)
        if length < 8 or length % 8 or position + length > len(data) or (kind == usual and length != size):
            raise ProfilerError(f"a perf ring holds a malformed record (type {kind}, {length} bytes)")
        if kind == usual:
            whole = min(_RUN, (len(data) - position) // size)
            kinds = data[position : position + whole * size : size]
            length = (whole - len(kinds.lstrip(marker))) * size
        yield None if kind == usual else kind, misc, position, position + length
        position += length


def column(packed: bytes, size: int, offset: int, code: str) -> "array[int]":
    """One field of every record."""
    found = array(code)
    field = slice(offset // found.itemsize, None, size // found.itemsize)
    for start in range(0, len(packed), _RUN * size):  # In pieces, which stay in the cache.
        items = array(code)
        items.frombytes(memoryview(packed)[start : start + _RUN * size])
        found += items[field]
    return found
