"""A recording's tracks, added to a profile of JAX or torch_xla.

The profile is outlined as a Chrome trace, which the usual merge gives its tracks. Those are then converted, so
both formats get the same tracks, clock, device matching and messages.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from profiler_daemon.files import Handed, StrPath, write_packed
from profiler_daemon.formats.recording.model import Recording
from profiler_daemon.formats.source import Source
from profiler_daemon.formats.xplane.caches import drop_caches
from profiler_daemon.formats.xplane.convert import Conversion
from profiler_daemon.formats.xplane.messages import stats_of
from profiler_daemon.formats.xplane.profile import Profile
from profiler_daemon.formats.xplane.space import HOST, OURS, Space, device_of
from profiler_daemon.formats.xplane.survey import survey
from profiler_daemon.merged.trace import merge_trace
from profiler_daemon.units import MIB

_PID_LIMIT = 2**22  # In a container, a GPU's own number can be the job's pid.
_LEAD = 1500  # Nanoseconds. A `ts` of 0 means a lost time, and whole ones would have the tracks rounded.
_FAIR_SIZE = 16 * MIB  # The outline is tiny, so its tracks get the room that a trace of this size would give.


def merge_profile(profile: Profile, recording: Recording, output: StrPath) -> list[str]:
    """Returns what the user should be warned of."""
    space = Space(output, profile.space)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as outline:
        events = list(_outline(profile, recording))
        outline.write(msgspec.json.encode({"baseTimeNanoseconds": profile.start - _LEAD, "traceEvents": events}))
        outline.flush()
        merged = Path(folder, "merged.json")
        warnings = merge_trace(
            Handed(profile.name, outline.fileno()), recording, merged, least_size=_FAIR_SIZE
        ).warnings
        with contextlib.closing(Source(merged)) as source:
            Conversion(survey(source), space, profile.start).add(source, only_ours=True)
    space.plane(OURS)  # Even if empty, it marks the profile as merged.
    parts = space.finish()
    with write_packed(output) as file:
        for part in parts:
            file.write(part)
    return warnings + drop_caches(output)


def _outline(profile: Profile, recording: Recording) -> Iterator[dict[str, Any]]:
    whole = {"ph": "X", "name": "profile", "ts": _LEAD / 1000, "dur": (profile.end - profile.start) / 1000}
    for pid in _job(profile, recording) or [-1]:
        yield whole | {"cat": "cpu_op", "pid": pid, "tid": pid, "args": {}}
    for plane in profile.space.planes:
        if (device := device_of(plane.name)) and device[0] == "GPU":
            number, pid = device[1], _PID_LIMIT + device[1]
            yield whole | {"cat": "kernel", "pid": pid, "tid": 0, "args": {"device": number}}
            yield {"ph": "M", "name": "process_labels", "pid": pid, "tid": 0, "args": {"labels": f"GPU {number}"}}


def _job(profile: Profile, recording: Recording) -> list[int]:
    """Older profiles name no process. Then it is the one with their threads, or the one that was recorded."""
    planes = [plane for plane in profile.space.planes if plane.name.startswith(HOST)]
    if named := {pid for plane in planes if isinstance(pid := stats_of(plane, plane).get("process_id"), int)}:
        return sorted(named)
    tids = {line.id for plane in planes for line in plane.lines}
    threads = [thread for segment in recording.segments for thread in segment.threads]
    if owners := {thread.pid for thread in threads if thread.tid in tids and thread.pid}:
        return sorted(owners)
    if any(note.source == "history" for note in recording.notes):  # It holds every job of the host.
        return []
    keys = {thread.process for thread in threads}
    roots = {each.pid for each in threads if each.key == each.process and each.parent not in keys and each.pid}
    return sorted(roots) if len(roots) == 1 else []
