"""A report for the terminal."""

from collections import defaultdict
from collections.abc import Iterator

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.percentiles import step_percentiles
from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.step_marks import WHOLE_TRACE
from profiler_daemon.analysis.steps import counted
from profiler_daemon.causes import PARTS
from profiler_daemon.errors import printable
from profiler_daemon.reports import device_text, layout
from profiler_daemon.reports.job_text import whole_job
from profiler_daemon.reports.lines import other_lines
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.step_text import usual_step

_MOST_FINDINGS = 12
_MOST_RUNS = 8
_INDENT = 12


def render(report: Report) -> str:
    width = layout.terminal_width()
    lines = list(_overviews(report.runs, width))
    for each in [each for each in report.findings if each.headline][:_MOST_RUNS]:
        whose = f"{each.whose}, " * (len(report.runs) > 1 and bool(each.steps))
        lines += ["", whose + each.headline, *_row("", each.message, width)]
    shared = _shared([each for each in report.findings if not each.headline])
    others = {alike[0]: len(alike) - 1 for alike in shared}
    for group in _groups([alike[0] for alike in shared[:_MOST_FINDINGS]]):
        first = group[0]
        more = f" and {others[first]:,} more" if others[first] else ""
        whose = f"{first.whose}{more}, " if len(report.runs) > 1 else ""
        lines += ["", whose + wording.headline(first)]
        for size, message in _lines(group):
            lines += _row(size, message, width)
    if len(shared) > _MOST_FINDINGS:
        lines += ["", f"{len(shared) - _MOST_FINDINGS:,} smaller findings are left out. See --json."]
    if not report.findings:
        lines += ["", _no_finding(report.runs)]
    lines += device_text.summary(report.runs, width)
    lines += layout.notes(report.all_notes(), width)
    return "\n".join(map(printable, lines))


def _no_finding(runs: list[Run]) -> str:
    if all(run.is_dump for run in runs):
        return "No finding."
    if not all(len(run.steps) and run.step_source != WHOLE_TRACE for run in runs):
        return "No finding, but without steps there is little to compare."
    if any("may_be_start_up" in run.steps.measures for run in runs):
        return "No finding, but there is too little work to judge."
    return "No finding: no step stands out, and no cause weighs on all of them."


def _overviews(runs: list[Run], width: int) -> Iterator[str]:
    if job := list(whole_job(runs)):
        for depth, (title, line) in enumerate([*job, *usual_step(runs)]):
            yield from layout.wrapped(f"{title}: {line}", width, "  " * bool(depth), "    ")
        return
    if dumps := sum(run.is_dump for run in runs):
        yield f"{dumps:,} Flight Recorder dump{'s' * (dumps > 1)}"
        runs = [run for run in runs if not run.is_dump]
    if len(runs) <= _MOST_RUNS:
        for run in runs:
            yield from _overview(run.label if len(runs) > 1 else run.file, [run], width)
        return
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.group, []).append(run)
    for name, group in list(groups.items())[:_MOST_RUNS]:
        yield from _overview(
            f"{len(group):,} process{'es' * (len(group) > 1)}" + f" of {name}" * bool(name), group, width
        )
    if len(groups) > _MOST_RUNS:
        yield f"and {len(groups) - _MOST_RUNS:,} more jobs or captures"


def _lines(group: list[Finding]) -> Iterator[tuple[str, str]]:
    """The sizes are of the first finding's steps, and add up to its headline."""
    first = group[0]
    for finding in group:
        if finding.within in group:
            yield "", f"{wording.duration(finding.extra_us)} of that: {finding.message}"
        elif finding is first or first.usual_us is None:
            yield wording.size(finding), finding.message
        else:
            own_steps = f" This is in {wording.steps_of(finding)}." * (finding.steps != first.steps)
            yield wording.signed(first.other_us[finding.cause]), finding.message + own_steps
    yield from other_lines(first, said={finding.cause for finding in group})


def _overview(name: str, runs: list[Run], width: int) -> Iterator[str]:
    stepped = [run for run in runs if len(run.steps)]
    if (percentiles := step_percentiles([run.steps for run in stepped])) is None:
        yield f"{name}: no steps"
        return
    count = wording.counted_noun(sum(len(run.steps) for run in stepped), "step")
    lost = sum(run.lost_steps or 0 for run in runs)
    also = f" {lost:,} more {'were' if lost > 1 else 'was'} lost." if lost else ""
    median = wording.duration(percentiles.p50)
    yield f"{name}: {count}, from {stepped[0].step_source}.{also} The median took {median}."
    totals, whole = defaultdict[str, float](float), 0.0
    for run in stepped:
        chosen = counted(run.steps)
        whole += float(run.steps.durs[chosen].sum())
        for part, values in run.steps.parts.items():
            totals[part] += float(values[chosen].sum())
    shares = [(part, totals[part] / max(whole, 1e-9)) for part in sorted(totals, key=lambda part: -totals[part])[:5]]
    if said := ", ".join(f"{PARTS[part].title} {share:.0%}" for part, share in shares if share >= 0.02):
        yield f"  {said}"
    for title, line in usual_step(runs):
        yield from layout.wrapped(f"{title}: {line}", width, "  ", "    ")


def _shared(findings: list[Finding]) -> list[list[Finding]]:
    """What many ranks have in the same steps is said once."""
    found: dict[object, list[Finding]] = {}
    for each in findings:
        is_its_own = each.run.identity.rank is None or each.is_across_ranks or each.within or each.is_of_job
        whose = id(each) if is_its_own else each.run.group
        found.setdefault((each.title, each.steps[0], each.steps[-1], each.usual_us is None, whose), []).append(each)
    return [part for alike in found.values() for part in ([alike] if len(alike) > 2 else [[each] for each in alike])]


def _groups(findings: list[Finding]) -> list[list[Finding]]:
    """Findings about much the same steps share a headline."""
    groups: list[list[Finding]] = []
    for finding in findings:
        if group := next((group for group in groups if _can_join(group, finding)), None):
            group.append(finding)
        else:
            groups.append([finding])
    return groups


def _can_join(group: list[Finding], other: Finding) -> bool:
    one = group[0]
    if other.within in group:
        return True
    is_same = one.run.group == other.run.group if one.is_of_job else one.run is other.run
    if not is_same or one.shared_by != other.shared_by or (one.usual_us is None) != (other.usual_us is None):
        return False
    if one.usual_us is not None and (other.cause not in one.other_us or other.cause in {each.cause for each in group}):
        return False
    return len({*one.steps} & {*other.steps}) >= 0.7 * len({*one.steps, *other.steps})


def _row(size: str, message: str, width: int) -> list[str]:
    return layout.wrapped(message, width, f"{size:>{_INDENT - 2}}  ", " " * _INDENT)
