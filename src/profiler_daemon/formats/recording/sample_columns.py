"""Batches of samples, sorted into the points of each series and key."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from profiler_daemon.formats.arrays import LARGEST_MEASURE, Floats
from profiler_daemon.formats.recording import wire
from profiler_daemon.formats.recording.model import Points

_FORMATS = {"d": "<f8", "q": "<i8", "B": "u1"}
_MOST_WAITING = 1 << 18  # Rows. Sorting takes several times their memory, so it is done as they come.

_Part = tuple[npt.NDArray[np.int64], Floats]


class DamageError(Exception):
    """Says what is wrong with a recording."""


def column_of(column: bytes | float, dtype: str, rows: int) -> npt.NDArray[Any]:
    if not isinstance(column, bytes):
        return np.full(rows, column, float if isinstance(column, float) else dtype)
    _check_length(column, dtype, rows)
    return np.frombuffer(column, dtype)


def _check_length(column: bytes, dtype: str, rows: int) -> None:
    if len(column) != rows * np.dtype(dtype).itemsize:
        raise DamageError(f"a column of {len(column)} bytes is to hold {rows} rows")


class Sorter:
    """For the batches of one series, or with None for those that have a column of series."""

    def __init__(self, series: int | None) -> None:
        self._series = series
        self._waiting: list[wire.Samples] = []
        self._rows = 0
        self._parts: dict[int, list[_Part]] = {}  # The series is above the key's 32 bits.

    def add(self, batch: wire.Samples) -> None:
        columns = [(batch.series, "<u4"), (batch.time, "<i8"), (batch.key, "<u4")]
        if batch.rows > 1 and not any(isinstance(column, bytes) for column, _ in columns):
            raise DamageError("many rows have one series, time and key")
        # Before any column is spread over `rows`, which costs memory in proportion.
        for column, dtype in columns:
            if isinstance(column, bytes):
                _check_length(column, dtype, batch.rows)
        self._waiting.append(batch)
        self._rows += batch.rows
        if self._rows >= _MOST_WAITING:
            self._sort_waiting()

    def points(self, origin: int) -> Iterator[tuple[int, int, Points]]:
        """Each series and key, with its points. It can be called once."""
        self._sort_waiting()
        for group in sorted(self._parts):
            parts = self._parts.pop(group)
            times = (np.concatenate([times for times, _ in parts]) - origin).astype(float)
            values = _compact(np.concatenate([values for _, values in parts]))
            if (times[1:] < times[:-1]).any():
                order = np.argsort(times, kind="stable")
                times, values = times[order], _compact(values[order])
            yield group >> 32 if self._series is None else self._series, group & 0xFFFFFFFF, (times, values)

    def _sort_waiting(self) -> None:
        if not self._waiting:
            return
        times, groups, values = self._gather("time", "<i8"), self._gather("key", "<u4"), self._gather("value")
        if self._series is None:
            groups = self._gather("series", "<u4").astype(np.uint64) << np.uint64(32) | groups
        self._waiting, self._rows = [], 0
        order = np.argsort(groups, kind="stable")
        order = order[np.isfinite(values)[order]]
        if not len(order):
            return
        groups, values = groups[order], values[order].astype(float, copy=False)
        if np.abs(values).max() > LARGEST_MEASURE:
            raise DamageError(f"a sample is larger than {LARGEST_MEASURE:g}")
        edges = [0, *(np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist(), len(groups)]
        for first, last in itertools.pairwise(edges):
            part = times[order[first:last]], _compact(values[first:last].copy())
            self._parts.setdefault(int(groups[first]), []).append(part)

    def _gather(self, name: str, dtype: str | None = None) -> npt.NDArray[Any]:
        return np.concatenate(
            [column_of(getattr(each, name), dtype or _FORMATS[each.format], each.rows) for each in self._waiting]
        )


def _compact(values: Floats) -> Floats:
    """Most rows of a recording are stamps that each count 1, and one number can stand for them all."""
    return np.broadcast_to(1.0, len(values)) if len(values) > 256 and (values == 1).all() else values
