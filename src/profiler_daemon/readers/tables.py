"""Profiles from tables of steps."""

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
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.pods import Pod

VERSION = 1
STEPS_ENDING, OPS_ENDING, SERIES_ENDING = ".steps.parquet", ".ops.parquet", ".series.parquet"
BATCH = 128  # Files that are read at once. All of their columns are in memory meanwhile.


class Columns(NamedTuple):
    """What a table of steps holds besides their times."""

    parts: Sequence[str]  # Each is in the column NAME_us.
    measures: Mapping[str, str]  # By column.


class _About(msgspec.Struct):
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
    with parquet.connection() as database:
        abouts = [_about(path, text) for path, text in zip(paths, parquet.read_about(database, paths), strict=True)]
        table = parquet.read(database, paths)
    if missing := [name for name in ("step", "dur_us") if name not in table]:
        raise ProfilerError(f"{paths[0]} is no table of steps: it lacks {missing[0]}. Give the *{STEPS_ENDING} files.")
    if "name" in table:
        raise ProfilerError(f"{paths[0]} is a table of ops. Give the *{STEPS_ENDING} files.")
    try:
        return list(_profiles(table, paths, abouts, columns))
    except (ValueError, TypeError) as error:
        raise ProfilerError(f"{paths[0]} has a column of the wrong type ({error}). Export it again.") from None


def _about(path: StrPath, text: bytes | None) -> _About:
    try:
        about = msgspec.json.decode(text or b"{}", type=_About)
    except msgspec.DecodeError as error:
        raise ProfilerError(f"{path} has damaged metadata ({error}). Export it again.") from None
    if about.version > VERSION:
        raise ProfilerError(
            f"{path} is a version {about.version} table, and this release reads up to version {VERSION}. "
            "Upgrade profiler-daemon."
        )
    return about


def _floats(column: Any) -> Floats:
    found: Floats = np.ma.filled(column.astype(float), np.nan)
    return np.where(np.abs(found) < 1e30, found, np.nan)


def _profiles(
    table: dict[str, Any], paths: Sequence[StrPath], abouts: list[_About], columns: Columns
) -> Iterator[Profile]:
    def whole(name: str, default: int) -> Any:
        return np.ma.filled(table[name].astype(np.int64), default) if name in table else np.full(len(durs), default)

    durs = _floats(table["dur_us"])
    files, ranks, pids, numbers = whole("file_index", 0), whole("rank", -1), whole("pid", -1), whole("step", -1)
    starts = whole("start_ns", 0)
    parts = {
        name: np.nan_to_num(_floats(table[f"{name}_us"])).clip(0) for name in columns.parts if f"{name}_us" in table
    }
    parts = {name: part for name, part in parts.items() if part.any()}
    measures = {name: _floats(table[column]) for column, name in columns.measures.items() if column in table}
    measures = {name: values for name, values in measures.items() if not np.isnan(values).all()}

    jobs = _job_numbers(table, len(durs))
    order = np.lexsort((numbers, starts, pids, ranks, jobs, files))
    order = order[(durs[order] >= 0) & (numbers[order] >= 0)]
    changes = np.flatnonzero(np.diff([files[order], jobs[order], ranks[order], pids[order]]).any(axis=0)) + 1
    if empty := set(range(len(paths))) - set(np.unique(files[order]).tolist()):
        raise ProfilerError(f"{paths[min(empty)]} has no row with a step and a dur_us. Export it again.")
    for rows in np.split(order, changes):
        first = rows[0]
        origin, own = int(starts[first]), durs[rows]
        steps = Steps(numbers[rows], (starts[rows] - origin) / 1000 if origin else np.cumsum(own) - own, own)
        steps.parts = {"unmeasured": own}
        for name, part in parts.items():
            if name != "unmeasured" and (mine := part[rows]).any():
                steps.move(name, mine, "unmeasured")
        if steps.parts["unmeasured"].max() < 0.001:
            del steps.parts["unmeasured"]
        own_measures = {name: values[rows] for name, values in measures.items()}
        steps.measures = {name: _compact(values) for name, values in own_measures.items() if not np.isnan(values).all()}
        rank, pid = (None if column[first] < 0 else int(column[first]) for column in (ranks, pids))
        about, file = abouts[files[first]], os.fspath(paths[files[first]])
        job, host = (_text(table, name, first) for name in ("job", "host"))
        identity = Identity(
            job or None, rank, host, pid, about.world_size, about.master_port, about.launcher, about.pod
        )
        profile = Profile(file, origin, identity, steps=steps, device=about.device, step_source=about.steps_from)
        profile.notes, profile.settings, profile.shapes = about.notes, about.settings, about.shapes
        yield profile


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


def _compact(values: Floats) -> Floats:
    """Many hold one value throughout, which then takes no memory."""
    return np.broadcast_to(values[0], len(values)) if (values == values[0]).all() else values
