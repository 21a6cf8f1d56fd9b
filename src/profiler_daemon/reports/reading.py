"""From the files that a user names, to a report."""

from collections.abc import Sequence

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.captures import group_ranks
from profiler_daemon.analysis.run import Run
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import StrPath
from profiler_daemon.hangs.model import from_record
from profiler_daemon.readers.files import batches, files_in, read_profiles
from profiler_daemon.readers.tables import read_ops
from profiler_daemon.records import Record
from profiler_daemon.reports.explain import explain
from profiler_daemon.reports.finding_order import ranked
from profiler_daemon.reports.findings import find_all, find_whole
from profiler_daemon.reports.group_notes import describe_groups
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.table_columns import COLUMNS

_MOST_ASIDES = 5


def make_report(paths: Sequence[StrPath], range_name: str | None = None) -> Report:
    runs, unread = read_files(paths, range_name)
    report = _of_runs(runs)
    report.unread = unread
    return report


def read_files(
    paths: Sequence[StrPath], range_name: str | None = None, *, by_step: bool = False
) -> tuple[list[Run], list[str]]:
    """With why each file that was left out could not be read. One rank's bad file does not cost the others' answer."""
    runs: list[Run] = []
    errors = []
    pending = batches(list(files_in(paths)))
    while pending:
        batch = pending.pop()
        try:
            runs += read_runs(batch, range_name, by_step=by_step)
        except ProfilerError as error:
            if len(batch) > 1:
                pending += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
            else:
                errors.append(error)
    if not runs:
        raise errors[-1]
    return runs, list(map(str, reversed(errors)))


def read_job(answer: list[Record], last: int | None = None) -> list[Run]:
    """From the daemons' records of one job, with snapshots if it is running."""
    from profiler_daemon.readers.journal import read_journal

    profiles = read_journal(answer, last)
    if not profiles:
        raise ProfilerError("no journal holds that job. Set journal.enabled in the daemons' config.")
    snapshots = {each["key"]: from_record(each) for each in answer if each["type"] == "snapshot" and each["data"]}
    for profile in profiles:
        profile.snapshot = snapshots.get(profile.life.rank.key if profile.life else None, profile.snapshot)
    return list(map(explain, profiles))


def report_journal(answer: list[Record], last: int | None = None) -> Report:
    report = _of_runs(read_job(answer, last))
    if len(report.runs) > 1 and any(run.steps.weights.sum() > len(run.steps) for run in report.runs):
        report.notes.append(
            "Old steps are thinned, so the ranks are not compared with each other. With --last 10m they are."
        )
    return report


def _of_runs(runs: list[Run]) -> Report:
    runs.sort(key=lambda run: (run.identity.rank is None, run.identity.rank or 0, run.file))
    groups = group_ranks(runs)
    notes = describe_groups(runs, groups)
    places = {run: place for place, group in enumerate(groups) for run in group}
    runs.sort(key=lambda run: places.get(run, len(groups)))
    findings, brief = ranked(find_all(runs, groups))
    if any(run.life for run in runs):  # Every slow stretch of a whole run is wanted.
        findings, brief = [*findings, *sorted(brief, key=lambda each: -each.total_us)], []
    asides = [wording.aside(each, has_peers=len(runs) > 1) for each in brief[:_MOST_ASIDES]]
    return Report(runs, [*find_whole(runs), *findings], [*notes, *asides])


def read_runs(batch: Sequence[StrPath], range_name: str | None = None, *, by_step: bool = False) -> list[Run]:
    """`by_step` also keeps each step's ops."""
    profiles = read_profiles(batch, COLUMNS, needs_ranges=range_name is not None)
    runs = [explain(each, range_name, by_step=by_step) for each in profiles]
    for run, profile in zip(runs, profiles, strict=True):
        if by_step and profile.steps is not None:
            run.ops_by_step = read_ops(profile)
    return runs
