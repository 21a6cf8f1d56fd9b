"""What several ranks of a GPU job have in the same steps is said once, for the job."""

import dataclasses
from statistics import fmean

from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.wording import duration

_TIMES = ("extra_us", "step_us")


def merge_shared(findings: list[Finding], groups: list[list[Run]]) -> list[Finding]:
    group_of = {run: index for index, group in enumerate(groups) for run in group if _uses_device(run)}
    kept: list[Finding] = []
    alike: dict[tuple[int, str, bool], list[list[Finding]]] = {}
    for finding in findings:
        if finding.is_across_ranks or finding.run not in group_of:
            kept.append(finding)
            continue
        sets = alike.setdefault((group_of[finding.run], finding.cause, finding.usual_us is None), [])
        if same := next((each for each in sets if _has_same_steps(each[0], finding)), None):
            same.append(finding)
        else:
            sets.append([finding])
    return kept + [_merged(each) for sets in alike.values() for each in sets]


def _uses_device(run: Run) -> bool:
    return run.steps.has_kernels or run.steps.has_unseen_device


def _has_same_steps(one: Finding, other: Finding) -> bool:
    if one.usual_us is None:
        return one.run is not other.run
    own, theirs = set(one.steps), set(other.steps)
    return one.run is not other.run and len(own & theirs) >= 0.7 * len(own | theirs)


def _merged(findings: list[Finding]) -> Finding:
    """The median rank's words. Of every step, the times are means, so that several findings still add up."""
    if len(findings) == 1:
        return findings[0]
    findings = sorted(findings, key=lambda each: (round(each.extra_us), each.run.identity.rank))
    merged = dataclasses.replace(findings[len(findings) // 2], is_of_job=True)
    merged.shared_by = sorted(each.rank or 0 for each in findings)
    if findings[-1].extra_us > 1.1 * findings[0].extra_us:
        least, most = (f"{duration(each.extra_us)} (rank {each.rank})" for each in (findings[0], findings[-1]))
        merged.evidence = [*merged.evidence, f"It cost the ranks from {least} to {most}."]
    if merged.usual_us is None:
        merged.extra_us, merged.step_us = (fmean(getattr(each, name) for each in findings) for name in _TIMES)
        shares = [each.busy_share for each in findings if each.busy_share is not None]
        merged.busy_share = fmean(shares) if shares else None
    return merged
