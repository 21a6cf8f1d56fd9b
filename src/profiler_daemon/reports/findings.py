"""A report's findings: from each run and from each set of ranks, with lines that add up, the largest first."""

import numpy as np

from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.causes import CAUSES
from profiler_daemon.causes.cases import Comparison
from profiler_daemon.causes.facts import Facts
from profiler_daemon.causes.long_runs import LongComparison
from profiler_daemon.formats.arrays import Mask
from profiler_daemon.reports.across_ranks import find_across
from profiler_daemon.reports.shared_findings import merge_shared

_LEAST_LISTED = 0.01  # Of a step. A cause that cost it less, and is no finding, is left in the remainder.


def find_all(runs: list[Run], groups: list[list[Run]]) -> list[Finding]:
    """`groups` holds the ranks of each capture. What comparing them has said of a run is not said again."""
    across = [finding for ranks in groups for finding in find_across(list(filter(_has_whole_steps, ranks)))]
    found = list(across)
    for run in (run for run in runs if len(run.steps)):
        comparison, said = (
            (LongComparison if run.life else Comparison)(run.steps, CAUSES),
            [each for each in across if each.run is run],
        )
        late = [
            (each.host_cause or each.cause, each.late_rows.get(run, each.rows))
            for each in across
            if run in (each.late_rows or (each.run,))
        ]
        own = [each for each in _of_run(run, comparison) if _is_new(each, late)]
        _add_up([*said, *own], comparison)
        found += own
    return merge_shared(found, groups)


def find_whole(runs: list[Run]) -> list[Finding]:
    """Those that are not about steps' time."""
    of_all = [finding for cause in CAUSES.values() for finding in cause.of_all_runs(runs)]
    return [*of_all, *(finding for run in runs for finding in run.findings)]


def _has_whole_steps(run: Run) -> bool:
    """Ranks are compared step by step."""
    return 0 < len(run.steps) == run.steps.weights.sum()


def _of_run(run: Run, comparison: Comparison) -> list[Finding]:
    cases = (case for cause in CAUSES.values() for whole in cause.cases(comparison) for case in comparison.apart(whole))
    return [Facts(run, case, comparison.usual, CAUSES).finding() for case in cases]


def _is_new(finding: Finding, said: list[tuple[str, Mask]]) -> bool:
    """`said` holds causes, each with the steps for which it has been named."""
    same = [rows for cause, rows in said if cause == finding.cause]
    return not same or bool(2 * (np.any(same, axis=0) & finding.rows).sum() < finding.rows.sum())


def _add_up(findings: list[Finding], comparison: Comparison) -> None:
    """Gives each finding about some steps what the other causes cost those steps, and the remainder."""
    occasional = [each for each in findings if each.usual_us is not None]
    for finding in occasional:
        assert finding.usual_us is not None
        rows, overlapping = finding.rows, [each for each in occasional if (each.rows & finding.rows).any()]
        weights = comparison.steps.weights[rows]
        lines = {
            name: float(np.average(extra[rows], weights=weights))
            for name, extra in comparison.excess.items()
            if name in CAUSES
        }
        is_found = {each.cause for each in overlapping}
        lines = {
            name: us for name, us in lines.items() if name in is_found or abs(us) >= _LEAST_LISTED * finding.step_us
        }
        for each in overlapping:  # One that is no part takes what the parts leave.
            if not CAUSES[each.cause].is_part and each.cause not in comparison.excess and each is not finding:
                lines[each.cause] = lines.get(each.cause, 0) + float(
                    np.average((comparison.remainder * each.rows)[rows], weights=weights)
                )
        own = (finding.cause, finding.host_cause)
        finding.other_us = {name: us for name, us in lines.items() if name not in own and us}
        finding.remainder_us = finding.step_us - finding.usual_us - finding.extra_us - sum(finding.other_us.values())


def ranked(findings: list[Finding]) -> tuple[list[Finding], list[Finding]]:
    """The largest first. Apart from them, the brief ones that would come before one that cost far more in all."""
    findings = sorted(findings, key=lambda each: -each.extra_us)
    if not findings:
        return [], []
    costliest = max(findings, key=lambda each: each.total_us)
    brief = [each for each in findings if each.extra_us > costliest.extra_us and 2 * each.total_us < costliest.total_us]
    left_out = set(brief)
    return [each for each in findings if each not in left_out], brief
