"""`report` and `compare`: from the files or the jobs that a caller names, to a result."""

import os

from profiler_daemon import units
from profiler_daemon.analysis.run import Run
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import StrPath
from profiler_daemon.records import Record
from profiler_daemon.reports import reading
from profiler_daemon.reports.results import Comparison, Report


def report(
    *paths: StrPath,
    job: str | int | None = None,
    last: str | None = None,
    step: str | None = None,
    socket: str | None = None,
) -> Report:
    """Say why steps were slow, from traces, recordings, tables, dumps or folders of them, or from a `job`'s journal.

    `step` names the ranges of a trace that are its steps. `last`, such as "10m", is how much of a job's end to explain.
    """
    if bool(paths) == (job is not None):
        raise ValueError("give either files or job")
    if paths and last:
        raise ValueError("last goes with job, and not with files")
    if step and not paths:
        raise ValueError("step goes with files, and not with job")
    if paths:
        return Report(reading.make_report(list(map(_name, paths)), step))
    from profiler_daemon.capture.snapshots import ask_snapshots
    from profiler_daemon.client.connection import service_path

    span = None if last is None else units.parse_duration(last)
    found = _journal_of(str(job), span, socket)
    if not all(each["ended"] for each in found if each["type"] == "rank"):
        found += ask_snapshots(service_path(socket), str(job))
    return Report(reading.report_journal(found, span))


def compare(
    before: StrPath | int, after: StrPath | int, *, step: str | None = None, socket: str | None = None
) -> Comparison:
    """Say whether `after` is slower than `before`, and where. Each is a file, a folder or a job's id."""
    from profiler_daemon.reports.compare.side import Side
    from profiler_daemon.reports.compare.verdict import compare_sides

    sides, unread = [], []
    for source in (before, after):
        name, runs, its_unread = _read_side(source, step, socket)
        sides.append(Side(name, runs))
        unread += its_unread
    return Comparison(compare_sides(sides[0], sides[1], unread))


def _name(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"expected a path, and got a {type(path).__name__}. Give each path as an argument of its own. "
            "A profile has report(), and export_chrome_trace() for compare."
        )
    return os.fsdecode(path)


def _read_side(source: StrPath | int, step: str | None, socket: str | None) -> tuple[str, list[Run], list[str]]:
    """Its name, its runs, and why each file that was left out could not be read."""
    name = str(source) if isinstance(source, int) else _name(source)
    is_file = isinstance(source, os.PathLike) or (isinstance(source, str) and os.path.lexists(name))
    if is_file:
        return name, *reading.read_files([name], step, by_step=True)
    from profiler_daemon.client.connection import NoDaemonError

    try:
        found = _journal_of(name, None, socket)
    except NoDaemonError:
        raise ProfilerError(
            f"{name} is no file or folder, and no daemon is running that could know it as a job."
        ) from None
    except ProfilerError as error:
        raise ProfilerError(f"{name} is no file or folder. As a job's id: {error}") from None
    return f"job {name}", reading.read_job(found), []


def _journal_of(job: str, last: int | None, socket: str | None) -> list[Record]:
    from profiler_daemon.capture.snapshots import ask_journal
    from profiler_daemon.client.connection import service_path

    found = ask_journal(service_path(socket), job[:200], last)
    if not any(each["type"] == "rank" for each in found):
        raise ProfilerError(f'the journal holds no job of yours with the id "{job}". See `profiler-daemon jobs`.')
    return found
