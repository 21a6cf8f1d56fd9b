"""A report for the terminal."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator

import numpy as np

from profiler_daemon.errors import printable
from profiler_daemon.report import wording
from profiler_daemon.report.marking import WHOLE_TRACE
from profiler_daemon.report.model import PARTS, Finding, Report, Run
from profiler_daemon.report.usual import counted

_MOST_FINDINGS = 12
_MOST_RUNS = 8
_INDENT = 12


def render(report: Report) -> str:
    width = max(40, min(shutil.get_terminal_size((100, 24)).columns, 120))
    if len(report.runs) > _MOST_RUNS:
        lines = list(_overview(f"{len(report.runs):,} processes", report.runs))
    elif len(report.runs) > 1:
        lines = [line for run in report.runs for line in _overview(run.label, [run])]
    else:
        lines = list(_overview(report.runs[0].file, report.runs))
    labels = {(run.file, run.rank): run.label for run in report.runs}
    shared = _shared(report.findings)
    others = {id(alike[0]): len(alike) - 1 for alike in shared}
    for group in _groups([alike[0] for alike in shared[:_MOST_FINDINGS]]):
        first = group[0]
        more = f" and {others[id(first)]:,} more" if others[id(first)] else ""
        whose = f"{labels[first.file, first.rank]}{more}, " if len(report.runs) > 1 else ""
        lines += ["", whose + wording.headline(first)]
        for finding in group:
            lines += _row(wording.size(finding), finding.message, width)
        is_said = any(finding.cause == "unexplained" for finding in group)
        if abs(first.remainder_us) >= 0.01 * first.step_us and not is_said:
            lines += _row(wording.signed(first.remainder_us), "unexplained", width)
    if len(shared) > _MOST_FINDINGS:
        lines += ["", f"{len(shared) - _MOST_FINDINGS:,} smaller findings are left out. See --json."]
    if not report.findings:
        is_sure = all(len(run.steps) and run.step_source != WHOLE_TRACE for run in report.runs)
        healthy = "No finding: no step stands out, and no cause weighs on all of them."
        lines += ["", healthy if is_sure else "No finding, but without steps there is little to compare."]
    if notes := report.all_notes():
        lines.append("")
        for note in notes[:_MOST_FINDINGS]:
            lines += textwrap.wrap(printable(note), width, initial_indent="Note: ", subsequent_indent=" " * 6)
    return "\n".join(map(printable, lines))


def _overview(name: str, runs: list[Run]) -> Iterator[str]:
    stepped = [(run.steps, counted(run.steps)) for run in runs if len(run.steps)]
    if not stepped:
        yield f"{name}: no steps"
        return
    count = sum(len(steps) for steps, _ in stepped)
    durs = np.concatenate([steps.durs[chosen] for steps, chosen in stepped])
    source = next(run.step_source for run in runs if len(run.steps))
    median = wording.duration(float(np.median(durs)))
    lost = sum(run.lost_steps or 0 for run in runs)
    also = f" {lost:,} more {'were' if lost > 1 else 'was'} lost." if lost else ""
    yield f"{name}: {count:,} step{'s' * (count > 1)}, from {source}.{also} The median took {median}."
    totals: Counter[str] = Counter()
    for steps, chosen in stepped:
        totals.update({part: float(values[chosen].sum()) for part, values in steps.parts.items()})
    shares = [(part, total / max(durs.sum(), 1e-9)) for part, total in totals.most_common(5)]
    if said := ", ".join(f"{PARTS[part]} {share:.0%}" for part, share in shares if share >= 0.02):
        yield f"  {said}"


def _shared(findings: list[Finding]) -> list[list[Finding]]:
    """What many ranks have in the same steps is said once."""
    found: dict[object, list[Finding]] = {}
    for each in findings:
        whose = id(each) if each.rank is None or each.cause == "straggler" else None
        found.setdefault((each.title, each.steps[0], each.steps[-1], each.usual_us is None, whose), []).append(each)
    return [part for alike in found.values() for part in ([alike] if len(alike) > 2 else [[each] for each in alike])]


def _groups(findings: list[Finding]) -> list[list[Finding]]:
    """Findings about much the same steps share a headline."""
    groups: list[list[Finding]] = []
    for finding in findings:
        if group := next((group for group in groups if _are_alike(group[0], finding)), None):
            group.append(finding)
        else:
            groups.append([finding])
    return groups


def _are_alike(one: Finding, other: Finding) -> bool:
    if (one.file, one.rank, one.usual_us is None) != (other.file, other.rank, other.usual_us is None):
        return False
    return len({*one.steps} & {*other.steps}) >= 0.7 * len({*one.steps, *other.steps})


def _row(size: str, message: str, width: int) -> list[str]:
    first = f"{size:>{_INDENT - 2}}  "
    return textwrap.wrap(printable(message), width, initial_indent=first, subsequent_indent=" " * _INDENT)
