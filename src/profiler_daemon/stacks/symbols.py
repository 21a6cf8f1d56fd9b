"""The symbols that a loaded program exports, from its memory. Its file may be in a container, or deleted."""

import struct

from profiler_daemon.stacks.memory import Memory, TornError

_ELF_64_LITTLE = b"\x7fELF\x02\x01"
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 5, 6, 0x6FFFFEF5
_SEGMENT, _SYMBOL = struct.Struct("<IIQQQQQQ"), struct.Struct("<IBBHQQ")
_LONGEST_CHAIN = 256


class Symbols:
    def __init__(self, memory: Memory, base: int) -> None:
        """`base` is where the start of the file is mapped. Raises TornError if that is no program with symbols."""
        self._memory, header = memory, memory.read(base, 64)
        table, count = struct.unpack_from("<Q", header, 32)[0], struct.unpack_from("<H", header, 56)[0]
        if not header.startswith(_ELF_64_LITTLE):
            raise TornError
        segments = list(_SEGMENT.iter_unpack(memory.read(base + table, count * _SEGMENT.size)))
        try:
            self._bias = base - next(each[3] - each[2] for each in segments if each[0] == _PT_LOAD)
            address, size = next((each[3], each[5]) for each in segments if each[0] == _PT_DYNAMIC)
            entries = dict(struct.iter_unpack("<qQ", memory.read(self._bias + address, min(size, 4096) & ~15)))
            # glibc's loader adds the bias to these, and musl's does not.
            self._names, self._symbols, self._hashes = (
                entries[tag] + self._bias * (entries[tag] < base) for tag in (_DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH)
            )
        except (StopIteration, KeyError):
            raise TornError from None

    def address(self, name: str) -> int:
        """0 if it does not define that."""
        read, wanted, code = self._memory.read, name.encode() + b"\0", 5381
        for byte in wanted[:-1]:
            code = (code * 33 + byte) & 0xFFFFFFFF
        bucket_count, first, filter_words, _ = struct.unpack("<IIII", read(self._hashes, 16))
        buckets = self._hashes + 16 + 8 * filter_words
        start = int.from_bytes(read(buckets + 4 * (code % max(bucket_count, 1)), 4), "little")
        for index in range(start, start + _LONGEST_CHAIN) if start >= first > 0 else ():
            found = int.from_bytes(read(buckets + 4 * (bucket_count + index - first), 4), "little")
            if found | 1 == code | 1:
                offset, _, _, section, value, _ = _SYMBOL.unpack(
                    read(self._symbols + index * _SYMBOL.size, _SYMBOL.size)
                )
                if section and read(self._names + offset, len(wanted)) == wanted:
                    return int(self._bias + value)
            if found & 1:
                break
        return 0
