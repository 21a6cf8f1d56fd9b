"""The order in which a report lists its findings."""

import numpy as np

from profiler_daemon.analysis.run import Finding
from profiler_daemon.causes import CAUSES

_WAITS_FOR_RANKS = [name for name, cause in CAUSES.items() if cause.is_waiting_for_ranks]
_COSTLY_SHARE = 0.15  # Of its run. A finding that cost this much is never just a note.


def ranked(findings: list[Finding]) -> tuple[list[Finding], list[Finding]]:
    """The largest first. Apart from them, the brief ones that would come before one that cost far more in all.

    A straggler's cause stays right after it. What a rank did while it had time to spare comes last.
    """
    causes = {each.within: each for each in findings if each.within}
    spare = set(filter(_had_time_to_spare, findings))
    findings = sorted((each for each in findings if not each.within), key=lambda each: (each in spare, -each.extra_us))
    if not findings:
        return [], []
    costliest = max(findings, key=lambda each: (each not in spare, each.total_us))
    brief = [each for each in findings if each.extra_us > costliest.extra_us and 2 * each.total_us < costliest.total_us]
    left_out = set(brief)
    findings = [each for each in findings if each not in left_out]
    after = findings.index(costliest) + 1
    findings[after:after] = filter(_is_costly, brief)
    notes = [each for each in brief if not _is_costly(each)]
    return [each for one in findings for each in (one, causes.get(one)) if each], notes


def _is_costly(finding: Finding) -> bool:
    steps = finding.run.steps
    return bool(finding.total_us >= _COSTLY_SHARE * (steps.durs * steps.weights).sum())


def _had_time_to_spare(finding: Finding) -> bool:
    """Whether its rank still waited for a later one in most of those steps, so that mending it would gain nothing."""
    if finding.is_across_ranks or finding.is_of_job:
        return False
    waits = [finding.run.steps.parts[name] for name in _WAITS_FOR_RANKS if name in finding.run.steps.parts]
    return bool(waits) and bool((np.sum(waits, axis=0)[finding.rows] > 0).mean() > 0.5)
