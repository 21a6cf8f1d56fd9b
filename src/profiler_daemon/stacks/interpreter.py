"""A CPython's threads, their frames and its GIL, from its memory. It is never stopped, so any read may be torn."""

import contextlib
import struct
from collections.abc import Iterable
from typing import NamedTuple

from profiler_daemon.stacks import layouts
from profiler_daemon.stacks.code import Code, Frame, read_identity
from profiler_daemon.stacks.layouts import LAYOUTS, OWN_OFFSETS, Layout
from profiler_daemon.stacks.memory import Mapping, Memory, TornError, UnreadableError
from profiler_daemon.stacks.symbols import Symbols

Stack = tuple[Frame, ...]  # The innermost first.

DEEPEST = 256
CUT: Frame = ("(outer frames left out)", "<cut>", 0)
_MOST_THREADS = 20_000
_FROM_C = 3  # A frame's owner, from here up.
_PAGE = 4095
_word = struct.Struct("<Q").unpack_from


class NotPythonError(UnreadableError):
    pass


class ThreadState(NamedTuple):
    address: int
    pthread: int
    native_id: int  # 0 in 3.10.


class Interpreter:
    def __init__(self, memory: Memory, mappings: Iterable[Mapping]) -> None:
        """Raises UnreadableError."""
        self._memory, symbols = memory, _find_python(memory, list(mappings))
        try:
            self.runtime = symbols.address("_PyRuntime")
            self._types = symbols.address("PyCode_Type"), symbols.address("PyUnicode_Type")
            layout = self._layout = _layout_of(memory, symbols, self.runtime)
        except TornError:
            raise NotPythonError("it has exited.") from None
        self._codes: dict[int, Code] = {}
        self._interpreter = self.gil = 0  # Addresses, once `threads` has been called.
        fields = {layout.previous: "Q", layout.code: "Q", layout.instruction: "i" if layout.version == 10 else "Q"}
        fields[layout.instruction + 8 if layout.owner is None else layout.owner] = "B"
        self._frame = _struct_of(fields)
        self._order = [sorted(fields).index(each) for each in fields]

    def newest_thread(self) -> int:
        """It changes when a thread starts."""
        return self._memory.word(self._interpreter + self._layout.threads)

    def threads(self) -> list[ThreadState]:
        """The oldest first."""
        memory, layout = self._memory, self._layout
        self._interpreter = memory.word(self.runtime + layout.main_interpreter)
        self.gil = self.runtime + layout.gil if layout.version < 12 else memory.word(self._interpreter + layout.gil)
        found, address = list[ThreadState](), self.newest_thread()
        while address:
            data = memory.read(address, (layout.native_id or layout.pthread) + 8)
            if _word(data, layouts.THREAD_INTERPRETER)[0] != self._interpreter or len(found) > _MOST_THREADS:
                raise TornError
            native_id = _word(data, layout.native_id)[0] if layout.native_id else 0
            found.append(ThreadState(address, _word(data, layout.pthread)[0], native_id))
            address = _word(data, layouts.THREAD_NEXT)[0]
        return found[::-1]

    def gil_holder(self) -> tuple[int, bool]:
        """The state of the thread that took it last, and whether that still has it."""
        data = self._memory.read(self.gil, layouts.GIL_LOCKED + 1)
        return _word(data, layouts.GIL_HOLDER)[0], data[layouts.GIL_LOCKED] == 1

    def stack(self, thread: ThreadState) -> Stack:
        layout, read, codes = self._layout, self._memory.read, self._codes
        data = read(thread.address, layout.frame + 8)
        if _word(data, layouts.THREAD_INTERPRETER)[0] != self._interpreter:
            raise TornError
        address = _word(data, layout.frame)[0]
        if layout.c_frame is not None:
            address = self._memory.word(address + layout.c_frame)
        unpack, size, (previous, code_at, instruction_at, owner) = (
            self._frame.unpack_from,
            self._frame.size,
            self._order,
        )
        # From 3.11 a caller's frame lies just below its callee's, so one read gives many, all from one instant.
        page, has_owners = _PAGE * (layout.version > 10), layout.owner is not None
        found: list[Frame] = []
        first, last, code = 0, 0, None
        for _ in range(DEEPEST):
            if not address:
                if code and code.is_resumable:  # It has yielded meanwhile, and so lost its caller.
                    raise TornError
                return tuple(found)
            if not first <= address <= last:
                first, last = address & ~page, address
                data = read(first, last - first + size)
            fields = unpack(data, address - first)
            address = fields[previous]
            if has_owners and fields[owner] >= _FROM_C:
                continue
            instruction, at = fields[instruction_at], fields[code_at] & ~3  # 3.14 has flags in the low bits.
            if (code := codes.get(at)) is None:
                code = codes[at] = Code(self._memory, layout, at, self._types)
            try:
                found.append(code.frames.get(instruction) or code.frame_at(instruction))
            except TornError:
                self._check(at)
                raise
        return (*found, CUT) if address else tuple(found)

    def _check(self, address: int) -> None:
        code = self._codes.pop(address)
        with contextlib.suppress(TornError):
            if read_identity(self._memory, self._layout, address) == code.identity:
                self._codes[address] = code

    def forget_freed_code(self, most: int) -> None:
        """Checks those that were checked longest ago. Another code object may have taken a freed one's address."""
        for address in list(self._codes)[:most]:
            self._check(address)


def _struct_of(fields: dict[int, str]) -> struct.Struct:
    text = "<"
    for offset, kind in sorted(fields.items()):
        text += f"{offset - struct.calcsize(text)}x{kind}"
    return struct.Struct(text)


def _find_python(memory: Memory, mappings: list[Mapping]) -> Symbols:
    """The program itself, or its libpython."""
    starts = [each for each in mappings if each.offset == 0]
    named = [each for each in starts if each.path.rpartition("/")[2].startswith(("python", "libpython"))]
    for mapping in dict.fromkeys([*starts[:1], *named]):
        with contextlib.suppress(TornError):
            if (symbols := Symbols(memory, mapping.start)).address("_PyRuntime"):
                return symbols
    raise NotPythonError("it is no CPython of 3.10 or later, or does not export its symbols.")


def _layout_of(memory: Memory, symbols: Symbols, runtime: int) -> Layout:
    if address := symbols.address("Py_Version"):
        minor = memory.read(address, 4)[2]
    else:  # That came with 3.11, and this with 3.10.
        minor = 10 if symbols.address("PyAIter_Check") else 0
    name = f"Python 3.{minor}" if minor else "a Python before 3.10"
    if minor not in LAYOUTS:
        raise UnreadableError(f"it is {name}, and the reader knows 3.{min(LAYOUTS)} to 3.{max(LAYOUTS)}.")
    for symbol, build in (("_Py_DecRefShared", "free-threaded"), ("_Py_NegativeRefcount", "debug")):
        if symbols.address(symbol):
            raise UnreadableError(f"it is a {build} build of {name}, which the reader does not know.")
    if minor not in OWN_OFFSETS:
        return LAYOUTS[minor]
    threads, gil = (memory.word(runtime + each) for each in OWN_OFFSETS[minor])
    return LAYOUTS[minor]._replace(threads=threads, gil=gil)
