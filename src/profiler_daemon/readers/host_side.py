"""Filling a `Profile` with what a recording holds of one job in one stretch of time."""

import contextlib
import math
from collections.abc import Hashable

import numpy as np

from profiler_daemon.analysis.attribution.device_matching import Placement
from profiler_daemon.analysis.attribution.processes import Process
from profiler_daemon.analysis.profile import (
    Gap,
    Identity,
    Owner,
    Profile,
    Role,
    Spans,
    Thread,
)
from profiler_daemon.analysis.states import NONE, States
from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats import stacks
from profiler_daemon.formats.arrays import Ints
from profiler_daemon.formats.recording import model
from profiler_daemon.formats.recording.model import Recording
from profiler_daemon.formats.recording.sample_columns import DamageError
from profiler_daemon.hangs import model as snapshots
from profiler_daemon.jobs import STEPS_AROUND, job_id
from profiler_daemon.readers import roles
from profiler_daemon.readers.host_series import MOST_THREADS, HostSeries
from profiler_daemon.readers.leaves import read_leaves
from profiler_daemon.readers.series_points import title_of
from profiler_daemon.readers.window import RecordingWindow
from profiler_daemon.records import RUNNABLE


def identity_of(recording: Recording, pid: int | None) -> Identity:
    """What the job said of itself last. Its rank can change when torch.distributed starts."""
    found = Identity(host=recording.host, pid=pid)
    for spans in (each for each in recording.spans if each.pid == pid):
        found.job, found.rank = job_id([spans.job_id, found.job]), found.rank if spans.rank is None else spans.rank
        found.master_port = spans.master_port or found.master_port
    for note in (each for each in recording.notes if each.pid == pid and pid is not None):
        found.job, found.rank = note.job_id or found.job, found.rank if note.rank is None else note.rank
        found.master_port = note.master_port or found.master_port
    if pid is not None and (in_pod := recording.pods.get(pid)):  # The cluster has the last word.
        found.pod, found.job = in_pod.pod, in_pod.job_id or found.job
    threads = (each for segment in recording.segments for each in segment.threads)
    found.launcher = next((each.parent for each in threads if each.tid == pid and each.parent), None)
    return found


class HostSide:
    """`job` holds the pids of the job's own processes, and `family` those processes and their descendants."""

    def __init__(
        self, profile: Profile, recording: Recording, window: RecordingWindow, job: set[int], family: list[Process]
    ):
        self._profile, self._recording, self._window = profile, recording, window
        self._job, self._family = job, family
        self._own = {pid: Owner(Role.JOB, pid=pid, is_own=True) for pid in sorted(job)}
        children: dict[Hashable, Owner] = {}
        for process in family:  # One that was followed twice, over two connections, is one owner.
            if process.pid not in job:
                children.setdefault(process.key, Owner(Role.CHILD, process.name, process.pid or process.key))
        roles.mark_workers(children, {each.key: each.parent for each in family})
        self._children = children
        profile.owners += [*self._own.values(), *children.values()]

    def _owner(self, process: Process) -> Owner:
        return self._own[process.pid] if process.pid in self._own else self._children[process.key]

    def add_threads(self, with_ops: set[tuple[int | None, int | None]]) -> int:
        """The job's main thread, and those that wanted a CPU or have ops. Returns how many did not fit."""
        with_ops, window, ranked = with_ops | {(pid, pid) for pid in self._job}, self._window, []
        for process in self._family:
            for thread in process.threads if process.states else ():
                timeline = process.timeline(thread)
                busy = np.diff(timeline.knots.clip(window.start, window.end))[timeline.states <= RUNNABLE].sum()
                if (has_ops := (thread.pid, thread.tid) in with_ops) or busy > 0:
                    ranked.append(((not has_ops, -busy), process, thread))
        ranked.sort(key=lambda entry: entry[0])
        for _, process, thread in ranked[:MOST_THREADS]:
            tid, states = thread.key if thread.tid is None else thread.tid, self._states(process, thread)
            self._profile.threads.append(
                Thread(self._owner(process), tid, thread.name, thread.key == process.key, states)
            )
        return max(0, len(ranked) - MOST_THREADS)

    def _states(self, process: Process, thread: model.Thread) -> States:
        timeline = process.timeline(thread)
        window, nothing = self._window, np.broadcast_to(np.int8(NONE), len(timeline.states))
        states = States(timeline.knots, timeline.states, nothing, nothing)
        if timeline.causes and process.waits:
            states.reasons, states.tasks, states.names, _ = timeline.causes
            states.unwatched = list(map(tuple, window.to_profile(np.array(process.waits.unwatched).reshape(-1, 2))))
        states = states.between(window.start, window.end)
        states.knots = window.to_profile(states.knots.clip(window.start, window.end))
        return states

    def add_spans_and_gaps(self) -> None:
        window = self._window
        for spans in self._recording.spans:
            inside = (spans.ends > window.start) & (spans.starts < window.end) | (spans.about.name == STEPS_AROUND.name)
            if inside.any() and (spans.pid is None or spans.pid in self._job):
                self._profile.spans.append(self._spans(spans, np.flatnonzero(inside)))
        for gap in self._recording.gaps():
            if gap.end > window.start and gap.start < window.end and (gap.about.count != 0 or gap.about.key is None):
                start, end = window.to_profile(np.array([gap.start, gap.end])).tolist()
                self._profile.gaps.append(Gap(start, end, gap.about.reason))

    def add_stacks(self) -> None:
        """With the native samples, a snapshot and the job's settings."""
        profile, recording, window = self._profile, self._recording, self._window
        for note in (each for each in recording.notes if each.pid in self._job):
            profile.settings |= note.settings
        for taken in (each for each in recording.snapshots if each.pid in self._job):
            with contextlib.suppress(ValueError):
                profile.snapshot = snapshots.unpack(taken.data)
        if batches := [each for each in recording.stacks if each.pid in self._job]:
            try:
                sampled = stacks.join(batches, recording.origin)
            except DamageError as error:
                raise ProfilerError(f"{recording.name} is damaged: {error}. Record again.") from None
            profile.stacks = sampled.between(window.start, window.end).on_clock(window.to_profile)
        if leaves := [each for each in recording.leaves if each.pid in self._job]:
            profile.leaves = read_leaves(leaves, recording.origin, window.to_profile)

    def _spans(self, spans: model.Spans, chosen: Ints) -> Spans:
        about, title = spans.about, title_of(spans.about)
        starts, ends = (self._window.to_profile(each[chosen]) for each in (spans.starts, spans.ends))
        found = Spans(
            about.name, title, spans.pid, starts, ends, track=spans.track, is_counted_on_ops=bool(about.per_op)
        )
        values = np.full(len(chosen), math.nan) if spans.values is None else spans.values[chosen]
        if spans.names:
            found.labels = [
                spans.names[int(each)] if 0 <= each < len(spans.names) else title for each in values.tolist()
            ]
        else:
            found.columns = {about.unit or "value": values} | {
                name: each[chosen] for name, each in spans.details.items()
            }
        return found

    def add_series(self, placements: list[Placement], process_prefix: str = "") -> None:
        """After the threads. `process_prefix` goes before the titles of a process's sampled series."""
        owners = {process: self._owner(process) for process in self._family}
        HostSeries(self._profile, self._recording, self._window, self._own, owners, process_prefix).add(placements)
