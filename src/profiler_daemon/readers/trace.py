"""A profile from a trace, merged or not."""

import contextlib
import math
import re
from array import array
from typing import Any

import msgspec
import numpy as np

from profiler_daemon.analysis.profile import (
    BLOCKS,
    BYTES,
    CORRELATION,
    IS_RANGE,
    KIND,
    SEQUENCE,
    VOLUME,
    Coverage,
    Id,
    Profile,
    Trace,
)
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.formats.arrays import Floats, Ints
from profiler_daemon.formats.chrome import device_work, events
from profiler_daemon.formats.chrome.args import Arguments
from profiler_daemon.formats.chrome.columns import times_of
from profiler_daemon.formats.chrome.events import as_id
from profiler_daemon.formats.chrome.reader import Event, TraceReader
from profiler_daemon.formats.chrome.summary import Summary, damaged, read_summary
from profiler_daemon.formats.recording.sample_columns import DamageError
from profiler_daemon.formats.source import Source
from profiler_daemon.readers import roles, trace_setup
from profiler_daemon.records import MARK_PREFIX

_KINDS: dict[str | None, str] = {
    **dict.fromkeys(events.OP_CATEGORIES, "ops"),
    **dict.fromkeys(events.CALL_CATEGORIES, "calls"),
    **dict.fromkeys(events.KERNEL_CATEGORIES, "kernels"),
    events.FRAME_CATEGORY: "frames",
}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+>$")  # In a built-in method's name. With it, each tensor would add a name.
_OUR_KEY = re.compile(rf"\S+({re.escape(events.ALL_THREADS)})?")  # Nearly all of PyTorch's own keys hold a space.
_MOST_KEYS = 128


def read_trace(source: Source) -> Profile:
    reader, builder = TraceReader(source), _Builder()
    for chunk in reader.chunks():
        builder.add(chunk.events)
    profile, top = Profile(str(source.path), trace=builder.build()), reader.before | reader.after
    profile.is_cut_short = reader.is_cut_short
    profile.notes = [f"{source.path} is cut short. Its whole events were used."] * reader.is_cut_short
    with contextlib.suppress(KeyError, ValueError, OverflowError, TypeError):
        profile.origin = int(msgspec.json.decode(top["baseTimeNanoseconds"]))
    with contextlib.suppress(KeyError, ValueError, OverflowError, TypeError):
        about = msgspec.json.decode(top["distributedInfo"])
        profile.identity.rank, profile.identity.world_size = as_id(about["rank"]), as_id(about.get("world_size"))
    if events.SUMMARY_KEY in top:
        _add_host_side(profile, source, read_summary(top[events.SUMMARY_KEY], source.path))
    profile.settings = trace_setup.settings(top) | profile.settings
    profile.shapes = builder.shapes
    return profile


def _add_host_side(profile: Profile, source: Source, summary: Summary) -> None:
    from profiler_daemon.formats.chrome import embedded
    from profiler_daemon.readers.drawn_tracks import add_drawn_tracks
    from profiler_daemon.readers.embedded import add_data

    profile.identity.host, profile.identity.job, profile.identity.pod = summary.host, summary.job, summary.pod
    estimated = {name: how.get("accuracy", "exact") != "exact" for name, how in summary.events.items()}
    profile.coverage = Coverage(estimated, summary.unavailable, summary.lost)
    if summary.profile is None:
        add_drawn_tracks(profile, source, summary)
    else:
        try:
            add_data(profile, embedded.unpack(summary.profile))
        except (ValueError, IndexError, OverflowError, DamageError) as error:
            raise damaged(source.path, error) from None
    roles.guess_workers(profile)


def _id(value: object) -> Id:
    number = as_id(value)
    return value if number is None and isinstance(value, str) else number


def _volume(dims: object) -> float:
    """The number of elements in an op's inputs."""
    if not isinstance(dims, list) or not dims:
        return 0
    if set(map(type, dims)) == {int}:
        return float(min(abs(math.prod(dims[:64])), 1 << 62))
    return sum(map(_volume, filter(None, dims)))


class _Growing:
    """Slices whose columns grow in place. Joining each chunk's at the end would take twice the memory."""

    def __init__(self) -> None:
        self._fixed: list[array[Any]] = [array(kind) for kind in "ddii"]  # Starts, ends, names and threads.
        self._columns: dict[str, array[float]] = {}

    def add(self, slices: Slices) -> None:
        for key in slices.columns.keys() - self._columns.keys():
            self._columns[key] = array("d", [math.nan]) * len(self._fixed[0])
        for key, column in self._columns.items():
            column.frombytes(slices.column(key).tobytes())
        for held, new in zip(self._fixed, (slices.starts, slices.ends, slices.names, slices.threads), strict=True):
            held.frombytes(new.astype(held.typecode).tobytes())

    def build(self, keys: list[str]) -> Slices:
        starts, ends, names, threads = (np.asarray(each) for each in self._fixed)
        return Slices(
            starts, ends, names, threads, {key: np.asarray(self._columns[key]) for key in keys if key in self._columns}
        )


class _Builder:
    def __init__(self) -> None:
        self._names: dict[str, int] = {}
        self._threads: dict[tuple[Id, Id], int] = {}
        self._keys: dict[str, None] = {}
        self.shapes: dict[str, str] = {}
        self._slices = {kind: _Growing() for kind in ("ops", "calls", "kernels", "frames")}

    def add(self, chunk: list[Event]) -> None:
        groups: dict[str, list[Event]] = {}
        for event in chunk:
            if event.ph == "X" and (kind := _KINDS.get(event.cat)):
                groups.setdefault(kind, []).append(event)
        for kind, members in groups.items():
            self._slices[kind].add(self._slices_of(members, kind))

    def build(self) -> Trace:
        keys = [*self._keys, IS_RANGE, VOLUME, SEQUENCE, CORRELATION, KIND, BYTES, BLOCKS]
        ops, calls, kernels, frames = (self._slices.pop(kind).build(keys) for kind in list(self._slices))
        ops.sort()
        return Trace(list(self._names), list(self._threads), ops, calls, kernels, frames)

    def _slices_of(self, chunk: list[Event], kind: str) -> Slices:
        ts, dur = times_of(chunk)
        titles, owners = [event.name for event in chunk], [(event.pid, event.tid) for event in chunk]
        names = {name: self._name(str(name), kind) for name in dict.fromkeys(titles)}
        threads = {
            (pid, tid): self._threads.setdefault((_id(pid), _id(tid)), len(self._threads))
            for pid, tid in dict.fromkeys(owners)
        }
        slices = Slices(ts, ts + dur, _looked_up(names, titles), _looked_up(threads, owners))
        if kind == "ops":
            slices.columns = self._of_ops(chunk)
        elif kind != "frames":
            arguments = Arguments(chunk)
            slices.columns[CORRELATION] = arguments.numbers("correlation")
            if kind == "kernels":
                slices.columns[KIND] = np.array([device_work.kind_of(each.cat, each.name) for each in chunk], float)
                slices.columns[BYTES] = arguments.numbers("bytes")
                slices.columns[BLOCKS] = arguments.measured("grid", device_work.blocks_in)
        # A key that holds no number in this chunk would cost a column for nothing.
        slices.columns = {key: each for key, each in slices.columns.items() if not np.isnan(each).all()}
        return slices[(slices.starts > 0) & (slices.ends >= slices.starts) & (slices.names >= 0)]

    def _name(self, name: str, kind: str) -> int:
        name = _ADDRESS.sub(">", name) if kind == "frames" else name
        return -1 if name.startswith(MARK_PREFIX) else self._names.setdefault(name, len(self._names))

    def _of_ops(self, chunk: list[Event]) -> dict[str, Floats]:
        arguments, columns = Arguments(chunk), {}
        for key in filter(_OUR_KEY.fullmatch, arguments.keys):
            if key in self._keys or len(self._keys) < _MOST_KEYS:
                self._keys[key] = None
                columns[key] = arguments.numbers(key)
        columns[IS_RANGE] = np.array([event.cat == "user_annotation" for event in chunk], float)
        if SEQUENCE in arguments.keys:
            columns[SEQUENCE] = arguments.numbers(SEQUENCE)
        if dims := next((key for key in ("Input Dims", "Input dims") if key in arguments.keys), None):
            columns[VOLUME] = arguments.measured(dims, _volume)
            firsts = {str(event.name): index for index, event in reversed(list(enumerate(chunk)))}
            for name in firsts.keys() - self.shapes.keys():
                types = arguments.value(firsts[name], "Input type")
                self.shapes[name] = trace_setup.inputs(arguments.value(firsts[name], dims), types)
        return columns


def _looked_up(indices: dict[Any, int], keys: list[Any]) -> Ints:
    return np.fromiter(map(indices.__getitem__, keys), np.int64, len(keys))
