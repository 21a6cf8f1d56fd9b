"""Stacks as pprof's gzipped protobuf (profile.proto), and as the folded text of flame graph tools."""

import gzip
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from profiler_daemon.formats.varint import field_head, varint

_ONE_LINE = str.maketrans(";\n\r", ",  ")


class StackTotal(NamedTuple):
    frames: tuple[tuple[str, str, int], ...]  # Function, file and line, the innermost first.
    thread: str
    state: str
    samples: int
    nanoseconds: int


def folded(totals: Iterable[StackTotal]) -> Iterator[bytes]:
    """The thread is the root, and the count is of samples. A wait ends in its kind."""
    for each in totals:
        names = [each.thread, *(f"{function} ({file}:{line})" for function, file, line in reversed(each.frames))]
        names += [f"[waiting: {each.state}]"] * (each.state != "running")
        yield f"{';'.join(name.translate(_ONE_LINE) for name in names)} {each.samples}\n".encode(errors="replace")


def pprof(totals: Iterable[StackTotal], interval: int) -> bytes:
    strings, functions, locations = {"": 0}, dict[tuple[str, str], int](), dict[tuple[str, str, int], int]()

    def text(value: str) -> int:
        return strings.setdefault(value, len(strings))

    def kind(name: str, unit: str) -> bytes:
        return _fields((1, text(name)), (2, text(unit)))

    parts = [_fields((1, kind("samples", "count")), (1, kind("cpu", "nanoseconds")), (1, kind("wall", "nanoseconds")))]
    for each in totals:
        ids = [locations.setdefault(frame, len(locations) + 1) for frame in each.frames]
        values = (each.samples, each.nanoseconds * (each.state == "running"), each.nanoseconds)
        labels = [
            _fields((1, text(key)), (2, text(value))) for key, value in (("thread", each.thread), ("state", each.state))
        ]
        sample = _fields(
            (1, b"".join(map(varint, ids))), (2, b"".join(map(varint, values))), *((3, it) for it in labels)
        )
        parts.append(_fields((2, sample)))
    for (function, file, line), number in locations.items():
        at = _fields((1, functions.setdefault((function, file), len(functions) + 1)), (2, line))
        parts.append(_fields((4, _fields((1, number), (4, at)))))
    # With no system name, pprof leaves a name such as <module> as it is.
    parts += [
        _fields((5, _fields((1, number), (2, text(name)), (4, text(file)))))
        for (name, file), number in functions.items()
    ]
    parts.append(_fields((11, kind("wall", "nanoseconds")), (12, interval)))
    parts += [_fields((6, each.encode(errors="replace"))) for each in strings]
    return gzip.compress(b"".join(parts))


def _fields(*fields: tuple[int, int | bytes]) -> bytes:
    return b"".join(
        varint(number << 3) + varint(value) if isinstance(value, int) else field_head(number, len(value)) + value
        for number, value in fields
    )
