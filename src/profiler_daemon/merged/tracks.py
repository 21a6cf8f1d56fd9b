"""Drawing a profile for a viewer: thread states and counters beside the job, and the host's below it."""

from collections.abc import Iterator

from profiler_daemon.analysis.profile import Profile, Role
from profiler_daemon.formats.chrome.events import NEW_IDS
from profiler_daemon.merged.counter_tracks import counter_events, flag_events
from profiler_daemon.merged.span_tracks import gap_events, span_events
from profiler_daemon.merged.stack_tracks import stack_spans
from profiler_daemon.merged.state_tracks import state_events
from profiler_daemon.merged.track_writer import HOST_PID, Event, TrackWriter

_LEAST_FRAMES = 6000  # Slices of all threads' stacks, however small the trace.


def track_events(
    writer: TrackWriter, profile: Profile, with_ops: set[tuple[int | None, int | None]]
) -> Iterator[Event]:
    job = [each.pid for each in profile.owners if each.role is Role.JOB and each.pid is not None]
    drawn = {id(each.owner) for each in profile.threads} | {id(each.owner) for each in profile.series}
    for owner in profile.owners:
        pid = writer.pid_of(owner)
        if owner.role in (Role.CHILD, Role.DATALOADER_WORKER) and id(owner) in drawn:
            name, place = owner.title, max(job, default=0) + 1
        elif owner.role is Role.HOST:
            name, place = owner.title, pid
        elif owner.role is Role.DEVICE and pid >= 3 * NEW_IDS:  # It was matched to none of the trace's kernels.
            name, place = f"{owner.name} of the host", pid
        else:
            continue
        yield writer.metadata("process_name", pid, 0, name=name)
        yield writer.metadata("process_sort_index", pid, 0, sort_index=place)
    yield from state_events(writer, profile.threads, with_ops | {(pid, pid) for pid in job})
    yield from flag_events(writer, [each for each in profile.series if each.unit == "flag"])
    yield from span_events(writer, profile.spans)
    if profile.stacks:
        yield from span_events(writer, stack_spans(profile.stacks), _LEAST_FRAMES)
    yield from counter_events(writer, [each for each in profile.series if each.unit != "flag"])
    is_followed = any(each.role is Role.JOB and id(each) in drawn for each in profile.owners)
    yield from gap_events(writer, profile.gaps, min(job) if is_followed else HOST_PID)
