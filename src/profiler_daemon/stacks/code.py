"""A code object's function, file and lines. Nothing else of the job's objects is read, so no value can leak."""

import bisect
import struct
from collections.abc import Iterator

from profiler_daemon.stacks.layouts import BYTES_DATA, SIZE, STRING_STATE, TYPE, Layout
from profiler_daemon.stacks.memory import Memory, TornError

Frame = tuple[str, str, int]  # A function, its file, and the line that it is at.

_LONGEST_NAME, _LONGEST_TABLE = 1024, 1 << 20
_RESUMABLE = 0x2A0  # The flags of generators and coroutines.
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_word, _int = struct.Struct("<Q").unpack_from, struct.Struct("<i").unpack_from


class Code:
    def __init__(self, memory: Memory, layout: Layout, address: int, types: tuple[int, int]) -> None:
        """`types` are the addresses of the types of code and of strings."""
        self._layout, self._address = layout, address
        self.identity = read_identity(memory, layout, address)
        kind, file, name, table, self._first_line, flags, self._units = self.identity
        self.is_resumable = bool(flags & _RESUMABLE)
        if kind != types[0]:
            raise TornError
        self._function, self._file = (_string(memory, layout, each, types[1]) for each in (name, file))
        if (size := memory.word(table + SIZE)) > _LONGEST_TABLE:
            raise TornError
        read_lines = _lines_of_3_10 if layout.version == 10 else _lines
        try:
            rows = list(read_lines(memory.read(table + BYTES_DATA, size), self._first_line))
        except (StopIteration, RuntimeError, struct.error):
            raise TornError from None
        self._ends, self._lines = [end for end, _ in rows], [line for _, line in rows]
        self.frames: dict[int, Frame] = {}  # By the frame's instruction.

    def frame_at(self, instruction: int) -> Frame:
        index = instruction
        if self._layout.instructions is not None:
            index = (instruction - self._address - self._layout.instructions) // 2
        if not -1 <= index < (self._units or (self._ends[-1] if self._ends else 0)):
            raise TornError
        row = bisect.bisect_right(self._ends, index)
        line = self._lines[row] if index >= 0 and row < len(self._lines) else self._first_line
        found = self.frames[instruction] = (self._function, self._file, min(max(line, 0), (1 << 31) - 1))
        return found


def read_identity(memory: Memory, layout: Layout, address: int) -> tuple[int, ...]:
    """What changes if the object is freed and another takes its place."""
    data = memory.read(address, layout.lines + 8)
    pointers = (_word(data, each)[0] for each in (TYPE, layout.file, layout.name, layout.lines))
    return (
        *pointers,
        _int(data, layout.first_line)[0],
        _int(data, layout.flags)[0],
        _word(data, SIZE)[0] * (layout.version > 10),
    )


def _string(memory: Memory, layout: Layout, address: int, string_type: int) -> str:
    header = memory.read(address, STRING_STATE + 1)
    state = header[STRING_STATE]
    width, is_compact, is_ascii = state >> 2 & 7, state & 32, state & 64
    if _word(header, TYPE)[0] != string_type or not is_compact:
        return "?"  # A subclass of str, as some tools give for a file's name.
    if width not in _ENCODINGS:
        raise TornError
    size = min(_word(header, SIZE)[0], _LONGEST_NAME) * width
    data = memory.read(address + (layout.ascii_data if is_ascii else layout.compact_data), size)
    return data.decode(_ENCODINGS[width], errors="replace")


def _lines_of_3_10(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    """Where each run of instructions ends, and its line."""
    end = 0
    for length, change in struct.iter_unpack("Bb", table):
        end, line = end + length // 2, line + change * (change != -128)
        yield end, line


def _lines(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    """The same from 3.11, whose entries begin with a byte that has its top bit set. CPython's locations.md has them."""
    end = 0
    for at, byte in enumerate(table):
        if byte & 128:
            kind = byte >> 3 & 15
            if kind in (13, 14):
                line += _signed_number(iter(table[at + 1 : at + 7]))
            elif kind in (11, 12):
                line += kind - 10
            end += (byte & 7) + 1
            yield end, line


def _signed_number(data: Iterator[int]) -> int:
    value = shift = 0
    while True:
        value, shift = value | ((byte := next(data)) & 63) << shift, shift + 6
        if not byte & 64:
            return -(value >> 1) if value & 1 else value >> 1
