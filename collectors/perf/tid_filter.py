"""Picking a job's records out of a whole CPU's, with no Python step for each record."""

from array import array
from collections.abc import Iterable
from itertools import compress

_ANY_BIT = bytes([0, *[1] * 255])
_MOST_BLOCKS = 64  # Past this, looking each id up in a set is quicker.
_SHORTEST_RUN = 24  # On average. Below this, copying item by item is quicker.


class TidFilter:
    """A set of thread ids, which have three bytes at most.

    Ids that differ only in the lowest byte form a block, and each of eight blocks gets a bit. A table for each
    byte says which blocks allow its value, so an id is in the set if the three tables agree on a bit.
    """

    def __init__(self, tids: Iterable[int]) -> None:
        self.tids = frozenset(tids)
        blocks = {block: index for index, block in enumerate({tid >> 8 for tid in self.tids})}
        self._passes: list[list[bytearray]] | None = None
        if len(blocks) <= _MOST_BLOCKS:
            self._passes = [[bytearray(256) for _ in range(3)] for _ in range(0, len(blocks), 8)]
            for tid in self.tids:
                turn, bit = divmod(blocks[tid >> 8], 8)
                for table, byte in zip(self._passes[turn], tid.to_bytes(3, "little"), strict=True):
                    table[byte] |= 1 << bit

    def mask(self, tids: "array[int]") -> bytes:
        """For each id, 1 if it is in the set, and 0 if not."""
        if self._passes is None:
            return bytes(map(self.tids.__contains__, tids))
        packed, found = tids.tobytes(), 0
        planes = [packed[byte::4] for byte in range(3)]
        for tables in self._passes:
            low, middle, high = (int.from_bytes(each, "little") for each in map(bytes.translate, planes, tables))
            found |= low & middle & high
        return found.to_bytes(len(tids), "little").translate(_ANY_BIT)


def select(columns: "list[array[int]]", mask: bytes) -> "list[array[int]]":
    """The items of each column where `mask` is 1."""
    if 0 not in mask:
        return columns
    runs, most, start = list[slice](), len(mask) // _SHORTEST_RUN, mask.find(1)
    while start >= 0:
        if len(runs) > most:
            return [array(column.typecode, compress(column, mask)) for column in columns]
        end = mask.find(0, start)
        runs.append(slice(start, len(mask) if end < 0 else end))
        start = mask.find(1, runs[-1].stop)
    return [array(column.typecode, b"".join(map(column.__getitem__, runs))) for column in columns]
