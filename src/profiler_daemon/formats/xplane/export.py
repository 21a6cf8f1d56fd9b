"""Traces, as a log folder that XProf opens."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import StrPath, write_whole
from profiler_daemon.formats.source import Source
from profiler_daemon.formats.xplane.caches import SUFFIX, drop_caches
from profiler_daemon.formats.xplane.convert import Conversion
from profiler_daemon.formats.xplane.messages import messages
from profiler_daemon.formats.xplane.profile import is_profile
from profiler_daemon.formats.xplane.space import ENVIRONMENT, HOST, Parts, Space
from profiler_daemon.formats.xplane.survey import Survey, survey
from profiler_daemon.units import MINUTE, SECOND

_ONE_RUN = 10 * MINUTE  # Ranks that start further apart were not profiled together.


class Exported(NamedTuple):
    paths: list[Path]
    warnings: list[str]


class _Trace(NamedTuple):
    source: Source
    survey: Survey
    worker: str
    start: int


def export_traces(files: Sequence[StrPath], folder: StrPath, worker: str | None = None) -> Exported:
    """All are written, or none. No profile that is there is replaced by a different one."""
    messages()  # Before a long read.
    done = Exported([], [])
    with contextlib.ExitStack() as stack:
        traces = [_open(stack.enter_context(contextlib.closing(Source(file))), worker) for file in files]
        for origin, trace in _runs(traces):
            parts = _convert(trace, origin, done.warnings)
            path = _free_path(Path(folder), origin, trace.worker, parts, done.paths)
            stack.enter_context(_folders_undone_on_error(path))
            file = stack.enter_context(write_whole(path))
            file.writelines(parts)
            file.flush()  # A full disk must show before the first file takes its name.
            done.paths.append(path)
    for path in done.paths:
        done.warnings.extend(drop_caches(path))
    return done


def _open(source: Source, worker: str | None) -> _Trace:
    if is_profile(source):
        raise ProfilerError(f"{source.path} is in XProf's format already. To add counters to it, use `merge`.")
    found = survey(source)
    name = re.sub(r"[^\w.-]", "_", worker or found.worker(), flags=re.ASCII).lstrip(".")[-150:] or "host"
    return _Trace(source, found, name, found.unix(found.start))


def _runs(traces: list[_Trace]) -> Iterator[tuple[int, _Trace]]:
    """Each with the start of its run. Ranks share one, so that they line up; a worker's next cycle begins another."""
    origin, workers = 0, set[str]()
    for trace in sorted(traces, key=lambda trace: trace.start):
        if not workers or trace.worker in workers or trace.start - origin > _ONE_RUN:
            origin, workers = trace.start, set()
        workers.add(trace.worker)
        yield origin, trace


def _convert(trace: _Trace, origin: int, warnings: list[str]) -> Parts:
    path = trace.source.path
    space = Space(path)
    space.message.hostnames.append(trace.worker)
    space.plane(HOST)
    conversion = Conversion(trace.survey, space, origin)
    conversion.add(trace.source)
    stop = trace.survey.unix(trace.survey.end)
    space.plane(ENVIRONMENT).set_stats({"profile_start_time": origin, "profile_stop_time": stop})
    if trace.survey.is_cut_short:
        warnings.append(f"{path} is cut short. Its whole events were kept.")
    if conversion.out_of_range:
        warnings.append(f"{path}: {conversion.out_of_range} events lie over 53 days after the first, and are left out.")
    return space.finish()


def _free_path(folder: Path, origin: int, worker: str, parts: Parts, taken: list[Path]) -> Path:
    run = time.strftime("%Y_%m_%d_%H_%M_%S", time.localtime(origin // SECOND))
    runs = itertools.chain([run], (f"{run}_{number}" for number in itertools.count(2)))
    paths = (folder / "plugins" / "profile" / each / f"{worker}{SUFFIX}" for each in runs)
    return next(path for path in paths if path not in taken and (not os.path.exists(path) or _holds(path, parts)))


def _holds(path: Path, parts: Parts) -> bool:
    try:
        with open(path, "rb") as file:
            return all(file.read(len(part)) == part for part in parts) and not file.read(1)
    except OSError:
        return False


@contextlib.contextmanager
def _folders_undone_on_error(path: Path) -> Iterator[None]:
    """XProf lists an empty folder as a run."""
    new = [folder for folder in path.parents if not os.path.exists(folder)]
    try:
        yield
    except BaseException:
        for folder in new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
