"""Profiles from a recording: one for each attached job in it."""

import numpy as np

from profiler_daemon.analysis.attribution.device_matching import Placement, devices_of
from profiler_daemon.analysis.attribution.processes import Attribution
from profiler_daemon.analysis.profile import Coverage, Profile, Spans
from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.recording import model
from profiler_daemon.formats.recording.model import Gap, Recording
from profiler_daemon.jobs import STEP
from profiler_daemon.readers import lost_steps, summary
from profiler_daemon.readers.host_side import HostSide, identity_of
from profiler_daemon.readers.window import RecordingWindow
from profiler_daemon.units import MICROSECOND


def read_recording(recording: Recording) -> list[Profile]:
    found = [each for each in recording.spans if each.about.name == STEP.name and each.values is not None]
    found = [each for each in found if len(each.starts)]
    gaps = lost_steps.gaps_by_pid(recording)
    if not found and gaps:
        lost = lost_steps.by_reason([gap for each in gaps.values() for gap in each])
        raise ProfilerError(" ".join([f"{recording.name} holds no steps.", *lost_steps.describe(lost)]))
    if not found:
        raise ProfilerError(
            f"{recording.name} holds no steps. Record a job that has called profiler_daemon.attach(), "
            "or merge this recording with the job's trace and give that."
        )
    attribution, is_alone, profiles = Attribution(recording), len(found) == 1, []
    for spans in found:
        own = gaps.pop(spans.pid, []) + (gaps.pop(None, []) if is_alone else [])
        name = recording.name if is_alone else f"{recording.name} (process {spans.pid})"
        profiles.append(_profile(name, recording, attribution, spans, own))
    for pid, others in gaps.items():
        whose = "Of all its jobs," if pid is None else f"Process {pid} has no step here."
        notes = [f"{whose} {note}" for note in lost_steps.describe(lost_steps.by_reason(others))]
        for profile in profiles:
            profile.notes += notes
    return profiles


def _profile(name: str, recording: Recording, attribution: Attribution, spans: model.Spans, gaps: list[Gap]) -> Profile:
    assert spans.values is not None
    order = np.unique(spans.starts, return_index=True)[1]
    starts, ends = spans.starts[order], np.maximum(spans.ends, spans.starts)[order]
    numbers = np.nan_to_num(spans.values[order]).clip(0, 1 << 53).astype(np.int64)
    profile = Profile(name, recording.pairs[0].realtime, identity_of(recording, spans.pid))
    columns = {STEP.unit: numbers.astype(float)} | {key: column[order] for key, column in spans.details.items()}
    profile.spans = [Spans(STEP.name, STEP.title, spans.pid, starts / MICROSECOND, ends / MICROSECOND, columns)]

    job = set() if spans.pid is None else {spans.pid}
    window = RecordingWindow(starts[0], ends[-1], lambda times: times / MICROSECOND)
    host = HostSide(profile, recording, window, job, attribution.family(job, window.start, window.end))
    host.add_threads(set())
    host.add_stacks()
    host.add_series([Placement(device, 0) for device in devices_of(recording)])

    lost = lost_steps.around(gaps, numbers, starts, ends)
    lost_samples = summary.summarize(recording, [], window.start, window.end)["lost"]
    lost_samples.pop(lost_steps.SOURCE, None)  # Each job's are counted apart.
    profile.coverage = Coverage({}, recording.unavailable, lost_samples, lost.total())
    profile.is_cut_short, profile.notes = recording.is_cut_short, lost_steps.describe(lost)
    profile.notes += [f"{recording.name} is cut short. Its whole records were used."] * recording.is_cut_short
    return profile
