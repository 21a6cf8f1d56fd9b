"""Profiles from tables of steps."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from profiler_daemon.analysis.device.model import DeviceSummary
from profiler_daemon.analysis.op_times import ELEMENTS, OWN, OWN_RUNNING, OpTotals
from profiler_daemon.analysis.profile import Identity, Profile
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import StrPath
from profiler_daemon.formats import parquet
from profiler_daemon.formats.arrays import LARGEST_MEASURE, Floats, Ints
from profiler_daemon.pods import Pod
from profiler_daemon.readers import table_rows

VERSION = 1
STEPS_ENDING, OPS_ENDING, SERIES_ENDING = ".steps.parquet", ".ops.parquet", ".series.parquet"
_FILES_AT_ONCE = 64
_ROUNDING_US = 0.001


class Columns(NamedTuple):
    """What a table of steps holds besides their times."""

    parts: Sequence[str]  # Each is in the column NAME_us.
    measures: Mapping[str, str]  # By column.


class About(msgspec.Struct):
    """A table's metadata."""

    version: int = VERSION
    steps_from: str = "a table"
    world_size: int | None = None
    notes: list[str] = []
    master_port: int | None = None
    launcher: int | None = None
    pod: Pod | None = None
    device: DeviceSummary | None = None
    settings: dict[str, str] = {}
    shapes: dict[str, str] = {}


def read_tables(paths: Sequence[StrPath], columns: Columns) -> list[Profile]:
    profiles, parts = [], [f"{name}_us" for name in columns.parts]
    with parquet.connection() as database:
        table_rows.use_one_thread(database)
        for first in range(0, len(paths), _FILES_AT_ONCE):
            some = paths[first : first + _FILES_AT_ONCE]
            profiles += _read(table_rows.read_rows(database, some, parts, columns.measures), some, columns)
    return profiles


def _read(rows: table_rows.Rows, paths: Sequence[StrPath], columns: Columns) -> list[Profile]:
    table, abouts = rows.columns, list(map(_about, paths, rows.abouts))
    if missing := [name for name in ("step", "dur_us") if name not in table]:
        raise ProfilerError(f"{paths[0]} is no table of steps: it lacks {missing[0]}. Give the *{STEPS_ENDING} files.")
    if "name" in table:
        raise ProfilerError(f"{paths[0]} is a table of ops. Give the *{STEPS_ENDING} files.")
    try:
        return list(_profiles(table, paths, abouts, columns))
    except (ValueError, TypeError) as error:
        raise ProfilerError(f"{paths[0]} has a column of the wrong type ({error}). Export it again.") from None


def _about(path: StrPath, text: bytes | None) -> About:
    try:
        about = msgspec.json.decode(text or b"{}", type=About)
    except msgspec.DecodeError as error:
        raise ProfilerError(f"{path} has damaged metadata ({error}). Export it again.") from None
    if about.version > VERSION:
        raise ProfilerError(
            f"{path} is a version {about.version} table, and this release reads up to version {VERSION}. "
            "Upgrade profiler-daemon."
        )
    return about


def _floats(column: Any) -> Floats:
    found: Floats = np.ma.filled(column.astype(float, copy=False), np.nan)
    is_plain = found.min(initial=0) > -LARGEST_MEASURE and found.max(initial=0) < LARGEST_MEASURE
    return found if is_plain else np.where(np.abs(found) < LARGEST_MEASURE, found, np.nan)


def _ints(table: dict[str, Any], name: str, default: int) -> Ints:
    if name not in table:
        return np.full(len(table["step"]), default)
    found: Ints = np.ma.filled(table[name].astype(np.int64, copy=False), default)
    return found


def _profiles(
    table: dict[str, Any], paths: Sequence[StrPath], abouts: list[About], columns: Columns
) -> Iterator[Profile]:
    durs, starts, files = _floats(table["dur_us"]), _ints(table, "start_ns", 0), _ints(table, "file_index", 0)
    ranks, pids, numbers = (_ints(table, name, -1) for name in ("rank", "pid", "step"))
    parts = _parts(table, columns.parts, durs)
    measures = {name: _floats(table[column]) for column, name in columns.measures.items() if column in table}
    measures = {name: values for name, values in measures.items() if not np.isnan(values).all()}

    owners = (files, _job_numbers(table, len(durs)), ranks, pids)
    order = np.lexsort((numbers, starts, *reversed(owners)))
    order = order[((durs >= 0) & (numbers >= 0))[order]]
    changes = np.flatnonzero(np.logical_or.reduce([np.diff(each[order]) != 0 for each in owners])) + 1
    if not (counts := np.bincount(files[order], minlength=len(paths))).all():
        raise ProfilerError(f"{paths[int(counts.argmin())]} has no row with a step and a dur_us. Export it again.")
    firsts = np.append(0, changes)
    with_time = {
        name: np.maximum.reduceat(part[order], firsts) > _ROUNDING_US * (name == "unmeasured")
        for name, part in parts.items()
    }
    for index, rows in enumerate(np.split(order, changes)):
        first = rows[0]
        origin, own = int(starts[first]), durs[rows]
        steps = Steps(numbers[rows], (starts[rows] - origin) / 1000 if origin else np.cumsum(own) - own, own)
        steps.parts = {name: part[rows] for name, part in parts.items() if with_time[name][index]}
        own_measures = ((name, _compact(values[rows])) for name, values in measures.items())
        steps.measures = {name: values for name, values in own_measures if values is not None}
        rank, pid = (None if column[first] < 0 else int(column[first]) for column in (ranks, pids))
        about, file = abouts[files[first]], os.fspath(paths[files[first]])
        job, host = (_text(table, name, first) for name in ("job", "host"))
        identity = Identity(
            job or None, rank, host, pid, about.world_size, about.master_port, about.launcher, about.pod
        )
        profile = Profile(file, origin, identity, steps=steps, device=about.device, step_source=about.steps_from)
        profile.notes, profile.settings, profile.shapes = about.notes, about.settings, about.shapes
        yield profile


def _parts(table: dict[str, Any], names: Sequence[str], durs: Floats) -> dict[str, Floats]:
    """Each takes no more of a step than those before it have left. The rest is `unmeasured`."""
    parts = {"unmeasured": (left := durs.copy())}
    for name in (each for each in names if each != "unmeasured" and f"{each}_us" in table):
        if (part := np.fmax(_floats(table[f"{name}_us"]), 0)).any():
            parts[name] = np.minimum(part, left, out=part)
            left -= part
    return parts


def read_ops(profile: Profile) -> OpTotals | None:
    """From the table of ops beside a table of steps, if there is one."""
    path = profile.file.removesuffix(STEPS_ENDING) + OPS_ENDING
    if profile.steps is None or not os.path.isfile(path):
        return None
    with parquet.connection() as database:
        table = parquet.read(database, [path])
    try:
        names, indices = np.unique(table["name"].astype(str), return_inverse=True)
        places = {number: row for row, number in enumerate(profile.steps.numbers.tolist())}
        rows = np.array([places.get(number, -1) for number in table["step"].tolist()], np.int64)
        columns = {"calls": _floats(table["calls"]), "dur": _floats(table["dur_us"])}
        columns |= {key: _floats(table[key]) for key in (OWN, OWN_RUNNING, ELEMENTS) if key in table}
    except (KeyError, ValueError, TypeError) as error:
        raise ProfilerError(
            f"{path} has a column that is missing or of the wrong type ({error}). Export it again."
        ) from None
    kept = rows >= 0
    cells = (rows * len(names) + indices)[kept]
    return (
        OpTotals(names.tolist(), {key: each[kept] for key, each in columns.items()}, cells=cells)
        if len(cells)
        else None
    )


def _text(table: dict[str, Any], name: str, row: int) -> str:
    value = table[name][row] if name in table else None
    return str(value) if isinstance(value, str | np.integer) else ""


def _job_numbers(table: dict[str, Any], count: int) -> Any:
    """One table of a user's own may hold several jobs."""
    if "job" not in table:
        return np.zeros(count, np.int64)
    jobs = np.ma.filled(table["job"].astype(object), "")
    firsts = np.flatnonzero(np.append(True, jobs[1:] != jobs[:-1]))[:count]
    numbers = np.unique(jobs[firsts].astype(str), return_inverse=True)[1]
    return np.repeat(numbers, np.diff(firsts, append=count))


def _compact(values: Floats) -> Floats | None:
    """None if it is all NaN. Many hold one value throughout, which then takes no memory."""
    if math.isnan(values[0]):
        return None if np.isnan(values).all() else values
    is_constant = values[0] == values[-1] and (values == values[0]).all()
    return np.broadcast_to(values[0], len(values)) if is_constant else values
