"""What the footers of Parquet files say: which columns hold nothing, and our own metadata.

DuckDB's `parquet_metadata` takes longer than reading the columns does, so footers are searched here. They are Thrift in
the compact protocol. A column counts as empty only where the bytes prove it, and whatever else they hold is DuckDB's to
read or refuse.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from profiler_daemon.files import StrPath

_TRAILER = 8  # The footer's length, and the magic.
_END_OF_SCHEMA = b"\0\x16"  # The end of its last element, and the start of `num_rows`.
_VARINT = rb"[\x80-\xff]*[\0-\x7f]"
_CHUNK = re.compile(
    rb"""
    \x19\x18 . (\w+) \x15 .                     # path_in_schema, codec
    (?:
        \x16 (?P<values> VARINT)                # num_values
        \x16 VARINT \x16 VARINT                 # The two sizes
        \x26 VARINT (?: \x26 VARINT \x1c | \x3c )   # The data's offset, perhaps the dictionary's, and then statistics
        (?: (\x36) (?P=values)                  # null_count
        | (\x18) \x08 \0{7} [\0\x80] \x18\x08 \0{7} [\0\x80]   # max and min
        )
    )?
    """.replace(b"VARINT", _VARINT),
    re.VERBOSE | re.DOTALL,
)
_ABOUT = re.compile(rb"\x18\x0fprofiler_daemon\x18(%b)" % _VARINT)  # A KeyValue, up to its value.


class Footers(NamedTuple):
    are_alike: bool  # Whether all have the same columns, of the same types.
    columns: set[str]  # Of any of them.
    all_null: set[str]
    all_null_or_zero: set[str]  # Statistics leave out NaN too.
    abouts: list[bytes | None]  # For each, what was given to `parquet.write`.


def read_footers(paths: Sequence[StrPath]) -> Footers | None:
    """None if one cannot be read, or lists no column."""
    chunks: set[tuple[bytes, bytes, bytes, bytes]] = set()
    schemas, abouts = set(), []
    for footer in map(_footer, paths):
        if not (found := _CHUNK.findall(footer)):  # One for each column in each group of rows.
            return None
        chunks.update(found)
        schemas.add(footer.partition(_END_OF_SCHEMA)[0])
        abouts.append(_about(footer))
    names = {name.decode() for name, _, _, _ in chunks}
    all_null = names - {name.decode() for name, _, is_null, _ in chunks if not is_null}
    null_or_zero = names - {name.decode() for name, _, is_null, is_zero in chunks if not (is_null or is_zero)}
    return Footers(len(schemas) == 1, names, all_null, null_or_zero, abouts)


def _footer(path: StrPath) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(-_TRAILER, os.SEEK_END)
            length = int.from_bytes(file.read(4), "little")
            file.seek(-_TRAILER - length, os.SEEK_END)
            return file.read(length)
    except OSError:
        return b""


def _about(footer: bytes) -> bytes | None:
    if not (found := _ABOUT.search(footer)):
        return None
    length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1][:5]))
    return footer[found.end() : found.end() + length]
