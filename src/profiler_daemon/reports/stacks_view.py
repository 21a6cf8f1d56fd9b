"""Snapshots as `stacks` shows them: groups of equal stacks, and then the verdict."""

from collections.abc import Iterator, Sequence

from profiler_daemon.analysis.profile import Identity, Profile
from profiler_daemon.errors import printable
from profiler_daemon.hangs.groups import StackGroup, group_stacks
from profiler_daemon.hangs.model import Snapshot
from profiler_daemon.hangs.verdict import named
from profiler_daemon.places import is_library
from profiler_daemon.records import Record
from profiler_daemon.reports import json_view, layout
from profiler_daemon.reports.explain import explain
from profiler_daemon.reports.findings import find_whole
from profiler_daemon.reports.model import Report

_MOST_GROUPS, _MOST_FRAMES, _MOST_PIDS = 20, 10, 4
_STATES = {
    "running": "running",
    "gil": "waiting for the GIL",
    "lock": "waiting for a lock",
    "sleep": "sleeping",
    "pipe": "waiting on a pipe",
    "socket": "waiting on a socket",
    "poll": "waiting on a socket or a pipe",
    "child": "waiting for a child",
    "disk": "waiting for a disk",
    "stopped": "stopped",
}


class StacksView:
    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        snapshots = sorted(
            {each.key: each for each in snapshots}.values(), key=lambda each: (each.job or "", each.rank or 0)
        )
        runs = [explain(_profile(each)) for each in snapshots]
        self._report = Report(runs, find_whole(runs))
        self._notes = [f"{each.label} has no stacks: {each.trouble}" for each in snapshots if each.trouble]
        self._notes += [
            f"Its child with pid {child.pid} has no stacks: {child.unread}"
            for each in snapshots
            for child in each.processes
            if child.unread
        ]
        self._verdicts = list(
            dict.fromkeys(note for run in runs if run.snapshot and run.snapshot.processes for note in run.notes)
        )
        self._groups = group_stacks(snapshots, (place for each in self._report.findings for place, _ in each.where[:1]))

    def as_json(self) -> Record:
        groups = [
            {
                "frames": [each._asdict() for each in group.frames],
                "state": group.state,
                "is_stepping": group.is_stepping,
                "count": len(group.members),
                "ranks": _ranks(group),
                "threads": [
                    {
                        "job": rank.job,
                        "host": rank.host,
                        "rank": rank.rank,
                        "pid": process.pid,
                        "tid": thread.tid,
                        "name": thread.name,
                    }
                    for rank, process, thread in group.members
                ],
            }
            for group in self._groups
        ]
        findings = list(map(json_view.of_finding, self._report.findings))
        return {"findings": findings, "groups": groups, "notes": [*self._verdicts, *self._notes]}

    def as_text(self) -> str:
        lines = [line for group in self._groups[:_MOST_GROUPS] for line in (*_lines(group), "")]
        if len(self._groups) > _MOST_GROUPS:
            lines += [f"{len(self._groups) - _MOST_GROUPS:,} more stacks are left out. See --json.", ""]
        width = layout.terminal_width()
        for each in self._report.findings:
            lines.append(f"job {each.run.identity.job}: " * bool(each.run.identity.job) + each.headline)
            lines += layout.wrapped(each.message, width, "  ", "  ")
        for note in [*self._verdicts, *self._notes][:_MOST_GROUPS]:
            lines += layout.wrapped(note, width, "", "  ")
        return "\n".join(map(printable, lines))


def _profile(snapshot: Snapshot) -> Profile:
    identity = Identity(snapshot.job, snapshot.rank, snapshot.host, snapshot.pid)
    return Profile(f"pid {snapshot.pid}", snapshot.time, identity, snapshot=snapshot)


def _ranks(group: StackGroup) -> list[int]:
    return sorted({each.rank.rank for each in group.members if each.rank.rank is not None})


def _lines(group: StackGroup) -> Iterator[str]:
    """The innermost frames, and of the rest only the user's own."""
    first, count, ranks = group.members[0], len(group.members), _ranks(group)
    pids = sorted({each.process.pid for each in group.members})
    is_child = first.process is not first.rank.processes[0]
    kind = "stepping thread" if group.is_stepping else "child thread" if is_child else "thread"
    name = f" {first.thread.name}" * bool(first.thread.name and count == 1 and not group.is_stepping)
    whose = [named(ranks)] if ranks else []
    whose += [f"pid{'s' * (len(pids) > 1)} {', '.join(map(str, pids))}"] if len(pids) <= _MOST_PIDS else []
    which, state = "; ".join(whose) or f"{len(pids):,} processes", _STATES.get(group.state, "asleep")
    yield f"{count:,} {kind}{'s' * (count > 1)}{name} ({which}), {state}"
    shown = [each for depth, each in enumerate(group.frames) if depth < 3 or not is_library(each.file)][:_MOST_FRAMES]
    yield from (f"    {each}" for each in shown)
    if left := len(group.frames) - len(shown):
        yield f"    and {left} more frame{'s' * (left > 1)}"
