"""What the page's script is given. `scale`, from 1 down, shrinks every allowance."""

from collections.abc import Sequence

import numpy as np

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.percentiles import step_percentiles
from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.steps import counted
from profiler_daemon.causes import CAUSES, PARTS
from profiler_daemon.reports.job_text import whole_job
from profiler_daemon.reports.lines import other_lines
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.page.counters import counters
from profiler_daemon.reports.page.device import device_summary
from profiler_daemon.reports.page.flame import flame_graph
from profiler_daemon.reports.page.ops import op_table
from profiler_daemon.reports.page.ranks import heat_map, short_label
from profiler_daemon.reports.page.shrink import SENTENCE, Json, numbers, text
from profiler_daemon.reports.page.steps import PART_TITLES, step_bins
from profiler_daemon.reports.step_text import usual_step

_FIRST_RUNS = 8
_MOST_RUNS = 24
_MOST_FINDINGS = 100
_MOST_STEPS = 6000
_MOST_LINES = 30


def content(report: Report, scale: float) -> Json:
    runs = report.runs
    findings = report.findings[: max(3, int(_MOST_FINDINGS * scale))]
    places = {run: place for place, run in enumerate(runs)}
    owners = [places.get(finding.run) for finding in findings]
    wanted = [*(owner for owner in owners if owner is not None), *range(min(len(runs), _FIRST_RUNS))]
    detailed = list(dict.fromkeys(wanted))[: max(1, int(_MOST_RUNS * scale))]
    share = scale / max(1, len(detailed) / 2)

    percentiles = step_percentiles([run.steps for run in runs])
    return {
        "parts": list(PART_TITLES.items()),
        "runningParts": [name for name, cause in CAUSES.items() if cause.is_on_cpu],
        "colours": {name: each.colour for parts in (PARTS, CAUSES) for name, each in parts.items()},
        "files": _lines(list(dict.fromkeys(run.file for run in runs)), 3),
        "runCount": len(runs),
        "stepCount": int(sum(run.steps.weights.sum() for run in runs)),
        "percentiles": percentiles and percentiles._asdict(),
        "uncountedSteps": int(sum(run.steps.weights[~counted(run.steps)].sum() for run in runs if len(run.steps))),
        "job": [(text(title), text(line, SENTENCE)) for title, line in whole_job(runs)],
        "findingCount": len(report.findings),
        "findings": [
            _finding(finding, runs, owner, owner in detailed) for finding, owner in zip(findings, owners, strict=True)
        ],
        "notes": _lines(report.all_notes()),
        "ranks": heat_map(runs, scale) if len(runs) > 1 and not any(run.is_dump for run in runs) else None,
        "runs": [{"id": place, **_run(runs[place], findings, share)} for place in sorted(detailed)],
        "firstRun": detailed[0] if detailed else None,
    }


def _lines(lines: Sequence[str], most: int = _MOST_LINES) -> list[str]:
    rest = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return [text(line, SENTENCE) for line in lines[:most]] + rest


def _finding(finding: Finding, runs: list[Run], owner: int | None, is_detailed: bool) -> Json:
    return {
        "cause": text(finding.cause),
        "headline": wording.headline(finding),
        "size": wording.size(finding),
        "within": finding.within and text(finding.within.title),
        "title": text(finding.title, SENTENCE),
        "evidence": _lines(finding.evidence),
        "others": [f"{size} {title}" for size, title in other_lines(finding)],
        "ops": _lines(finding.ops, 8),
        "places": [f"{text(place)} {share:.0%}" for place, share in finding.where],
        "advice": text(finding.advice, SENTENCE),
        "where": text(finding.whose) if owner is not None and len(runs) > 1 and finding.steps else "",
        "run": owner if is_detailed else None,
        "isEveryStep": finding.usual_us is None,
    }


def _run(run: Run, findings: list[Finding], share: float) -> Json:
    # Times on the page count from here. A trace's origin can be months before it.
    start, end = _time_range(run)
    causes = [finding.cause for finding in findings if finding.run is run]
    return {
        "label": text(run.label),
        "shortLabel": short_label(run),
        "host": text(run.identity.host),
        "pid": run.identity.pid and int(run.identity.pid),
        "startMs": int(run.origin / 1e6 + start / 1e3) if run.origin and (len(run.steps) or run.series) else None,
        "stepSource": text(run.step_source),
        "steps": step_bins(run, findings, max(50, int(_MOST_STEPS * share))) if len(run.steps) else None,
        "device": device_summary(run.device, len(run.steps)) if run.device else None,
        "usual": [(title, text(line, SENTENCE)) for title, line in usual_step([run])],
        "flame": flame_graph(run.code, run.steps, run.stepping_thread, share, run.life) if run.code else None,
        "times": numbers(np.array([0, end - start])),
        "counters": counters(run, causes, start, end, share),
        "ops": op_table(run.ops, share) if run.ops.names else None,
    }


def _time_range(run: Run) -> tuple[float, float]:
    """That of its steps. A journal's counters also show what came after the last one, such as a hang."""
    read = [each.times for each in run.series if len(each.times)]
    if not len(run.steps):
        first, last = min((each[0] for each in read), default=0), max((each[-1] for each in read), default=0)
        return float(first), float(last if last > first else first + 1e6)
    ends = [*run.life.ends, *(each[-1] for each in read)] if run.life else run.steps.ends.tolist()
    return float(run.steps.starts[0]), float(max(run.steps.starts[0] + 1, *ends))
