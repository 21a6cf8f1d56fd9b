"""What a recording cannot supply for a trace, and what to tell the user of it."""

from typing import NamedTuple

from profiler_daemon.analysis.attribution.processes import Process
from profiler_daemon.formats.recording import wire
from profiler_daemon.formats.recording.model import Recording
from profiler_daemon.units import SECOND

Interval = tuple[float, float]  # In the recording's time.


class Shortfall(NamedTuple):
    unavailable: dict[str, str]
    warning: str = ""


def unambiguous(family: list[Process], pids: set[int]) -> list[Process]:
    """Empty if several processes go by the trace's pid, as the first processes of two containers do."""
    claims = [(id(each.segment), each.pid) for each in family if each.pid in pids]
    return family if len(set(claims)) == len(claims) else []


def assess(
    recording: Recording, pids: set[int], job: list[Process], ops: Interval, trace: Interval, has_losses: bool
) -> Shortfall:
    absent = f"the trace's process (pid {', '.join(map(str, sorted(pids)[:8])) or 'unknown'})"
    if history := _history_note(recording):
        return _of_history(history, job, absent, trace)
    if not job:
        reason = f"{absent} is not in {recording.name}"
        warning = f"Only the host's tracks were added: {reason}. To get counts on ops, record with --pid."
        return Shortfall({"per_op": reason}, warning)
    if missed := _missed(job, ops):
        reason = f"{recording.name} misses the trace's {missed}"
        warning = f"Some ops have no counts: {reason}. Record from before the trace until after it."
        # A gap or a cut has a warning of its own, which gives the cause.
        return Shortfall({"per_op": reason}, "" if has_losses or recording.is_cut_short else warning)
    return Shortfall({})


def history_remedy(recording: Recording) -> str:
    note = _history_note(recording)
    return f"History goes back only to where {note.bound}. Merge on the job's host, and sooner." if note else ""


def _history_note(recording: Recording) -> wire.Note | None:
    return next((note for note in recording.notes if note.source == "history"), None)


def _of_history(note: wire.Note, job: list[Process], absent: str, trace: Interval) -> Shortfall:
    reasons = {"per_op": "history gives tracks at their sampling interval, and no counts on ops or thread states"}
    if trace[0] < 0:
        reasons["history"] = f"it misses the trace's first {-trace[0] / SECOND:.3f} s, before {note.bound}"
    if not job:
        reasons["process"] = f"it has only the host's tracks, as it holds nothing that is known to be {absent}"
    elif missed := _missed(job, trace):
        reasons["process"] = f"the process's own tracks miss the trace's {missed}"
    remedy = "For counts on ops, use profiler_daemon.profile, or `record --pid` during the trace."
    return Shortfall(reasons, f"The daemon's {'; '.join(reasons.values())}. {remedy}")


def _missed(job: list[Process], wanted: Interval) -> str:
    early = min(process.start for process in job) - wanted[0]
    late = wanted[1] - max(process.end for process in job)
    return " and ".join(f"{end} {time / SECOND:.3f} s" for end, time in (("first", early), ("last", late)) if time > 0)
