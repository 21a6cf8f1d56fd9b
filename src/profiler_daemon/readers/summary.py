"""How a recording's numbers were made, and what is missing, as a merged trace's `profilerDaemon` key says it."""

from typing import Any

from profiler_daemon.analysis.attribution.processes import Process
from profiler_daemon.events import DEFAULT_EVENTS
from profiler_daemon.formats.recording.model import Recording
from profiler_daemon.records import SHED, VERSION

_MOST_GAPS = 20
_NOT_READY = "it was not running during the trace. It takes a second or two of an idle CPU to start, so record earlier."
_PARTLY_READY = "it was starting or stopped for part of the trace, in which threads are Blocked with no reason."


def summarize(recording: Recording, job: list[Process], start: float, end: float) -> dict[str, Any]:
    events: dict[str, dict[str, Any]] = {}
    for process in job:
        for about in (series.about for series in process.events):
            entry = events.setdefault(about.name, {"accuracy": about.accuracy})
            if about.accuracy != "exact":
                entry["accuracy"] = about.accuracy
            if about.user_only:
                entry["user_only"] = True
    lost: dict[str, int] = {}
    reasons: dict[tuple[str, str], int] = {}
    for gap in recording.gaps():
        if gap.end >= start and gap.start <= end:
            source, reason, count = gap.about.source, gap.about.reason, gap.about.count
            reasons[source, reason] = reasons.get((source, reason), 0) + 1
            if count != 0:
                lost[source] = lost.get(source, 0) + (count or 1)
    if leaves := sum(each.lost for each in recording.leaves):
        lost["leaves"] = leaves
    gaps = [{"source": source, "reason": reason, "times": times} for (source, reason), times in reasons.items()]
    strategy: dict[str, Any] = next(({"strategy": note.strategy} for note in recording.notes if note.strategy), {})
    if any(note.rings_shrunk for note in recording.notes):
        strategy |= {"rings_shrunk": True}
    covered = _ebpf_share(job, start, end)
    unavailable = dict(recording.unavailable)
    if not covered and any(note.source == "ebpf" for note in recording.notes):
        unavailable.setdefault("ebpf", unavailable.get("ebpf.failure", _NOT_READY))
    elif 0 < covered < 1:
        unavailable["ebpf.start"] = _PARTLY_READY
    return {
        "version": VERSION,
        "events": events,
        "unavailable": unavailable,
        "lost": lost,
        "gaps": gaps[:_MOST_GAPS],
        **strategy,
        **({"ebpf": {"covered": covered}} if covered else {}),
    }


def _ebpf_share(job: list[Process], start: float, end: float) -> float:
    """How much of the time that the job was followed in the trace was watched by eBPF too."""
    followed = watched = 0.0
    for process in job:
        first, last = max(start, process.start), min(end, process.end)
        followed += last - first
        if process.waits:
            unwatched = sum(max(0, min(last, to) - max(first, since)) for since, to in process.waits.unwatched)
            watched += last - first - unwatched
    return round(watched / followed, 4) if followed > 0 else 0


def uncounted(summary: dict[str, Any]) -> list[str]:
    """A line for each reason why a default event is missing. Those asked for by name were warned of."""
    by_reason: dict[str, list[str]] = {}
    for name in DEFAULT_EVENTS:
        if reason := summary["unavailable"].get(name):
            by_reason.setdefault(reason, []).append(name)
    return [f"No {' or '.join(names)}: {reason}" for reason, names in by_reason.items()]


def loss_warning(summary: dict[str, Any]) -> str:
    lost, sentences = dict(summary["lost"]), []
    if shed := lost.pop(SHED, 0):
        reason = summary["unavailable"].get(SHED, "there were too many.")
        sentences.append(f"{shed:,} threads were not followed, so sums over all threads are left out: {reason}")
    if lost:
        counts = ", ".join(f"{source}: {count:,}" for source, count in lost.items())
        reason = next((gap["reason"] for gap in summary["gaps"] if gap["source"] in lost), "")
        effect = "some waits have no reason" if lost.keys() == {"ebpf"} else "ops in those gaps lack some counts"
        sentences.append(f"Samples were lost ({counts}), and {effect}: {reason.rstrip('.')}.")
    return " ".join(sentences)
