"""The function at each of some offsets in a shared library. torch's has half a million, so they go by in blocks."""

import contextlib
import ctypes
import functools
import os
import stat
import struct
from collections.abc import Callable

import numpy as np

from profiler_daemon.formats.arrays import Ints

_SEGMENT = np.dtype(
    [("kind", "<u4"), ("", "<u4"), ("offset", "<u8"), ("address", "<u8"), ("", "<u8"), ("size", "<u8"), ("", "V16")]
)
_SECTION = np.dtype(
    [("", "<u4"), ("kind", "<u4"), ("", "V16"), ("offset", "<u8"), ("size", "<u8"), ("link", "<u4"), ("", "V20")]
)
_SYMBOL = np.dtype([("name", "<u4"), ("info", "u1"), ("", "V3"), ("value", "<i8"), ("size", "<i8")])
_PT_LOAD, _SYMTAB, _DYNSYM, _FUNCTION = 1, 2, 11, 2
_BLOCK = _SYMBOL.itemsize << 16
_LONGEST_NAME = 1000


def functions_at(path: str, inode: int, offsets: Ints) -> list[str]:
    """Empty where there is no symbol, and everywhere if the file is not the one that was mapped."""
    with (
        contextlib.suppress(OSError, ValueError, IndexError, OverflowError, struct.error),
        contextlib.ExitStack() as stack,
    ):
        if stat.S_ISREG((found := os.stat(path)).st_mode) and found.st_ino == inode:
            stack.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            return _functions(functools.partial(os.pread, fd), offsets, found.st_size)
    return [""] * len(offsets)


def _functions(read: Callable[[int, int], bytes], offsets: Ints, file_size: int) -> list[str]:
    magic, segments_at, sections_at, segment_count, section_count = struct.unpack("<6s26xQQ8xH2xH2x", read(64, 0))
    if magic != b"\x7fELF\x02\x01":
        raise ValueError
    addresses = offsets.copy()
    for each in np.frombuffer(read(segment_count * _SEGMENT.itemsize, segments_at), _SEGMENT):
        start, size, address = int(each["offset"]), int(each["size"]), int(each["address"])
        if each["kind"] == _PT_LOAD:
            addresses[(offsets >= start) & (offsets < start + size)] += address - start
    sections = np.frombuffer(read(section_count * _SECTION.itemsize, sections_at), _SECTION)
    table = np.concatenate([sections[sections["kind"] == kind] for kind in (_SYMTAB, _DYNSYM)])[0]
    order, names = np.argsort(addresses), np.zeros(len(offsets), np.int64)
    wanted, end = addresses[order], min(int(table["offset"]) + int(table["size"]), file_size)
    for at in range(int(table["offset"]), end, _BLOCK):
        symbols = np.frombuffer(read(min(_BLOCK, end - at), at), _SYMBOL)
        symbols = symbols[symbols["info"] & 15 == _FUNCTION]
        firsts, lasts = np.searchsorted(wanted, [symbols["value"], symbols["value"] + symbols["size"]])
        for index in np.flatnonzero(lasts > firsts).tolist():
            names[order[firsts[index] : lasts[index]]] = symbols["name"][index]
    strings = int(sections[table["link"]]["offset"])
    texts = {name: _demangled(read(_LONGEST_NAME, strings + name).partition(b"\0")[0]) for name in set(names.tolist())}
    return [texts[name] for name in names.tolist()]


def _demangled(name: bytes) -> str:
    """Less its arguments and its template's."""
    if name.startswith(b"_Z"):
        with contextlib.suppress(OSError):
            demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
            demangle.restype = ctypes.c_void_p
            if address := demangle(name, None, None, ctypes.byref(ctypes.c_int())):
                name = ctypes.string_at(address)
                ctypes.CDLL(None).free(ctypes.c_void_p(address))
    kept, depth = "", 0
    for letter in name.decode(errors="replace").replace("(anonymous namespace)::", ""):
        depth += letter in "<("
        kept += letter * (depth == 0)
        depth -= letter in ">)" and depth > 0
    return kept.removesuffix(" const").partition(" [clone")[0].rpartition(" ")[2]
