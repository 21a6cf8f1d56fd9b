"""A report's findings: from each run and from each set of ranks, with lines that add up."""

import numpy as np

from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.causes import CAUSES
from profiler_daemon.causes.cases import Case, Comparison
from profiler_daemon.causes.facts import Facts
from profiler_daemon.causes.long_runs import LongComparison
from profiler_daemon.causes.mild import MildComparison
from profiler_daemon.formats.arrays import Mask
from profiler_daemon.reports.across_ranks import find_across
from profiler_daemon.reports.shared_findings import merge_shared

_LEAST_LISTED = 0.01  # Of a step. A cause that cost it less, and is no finding, is left in the remainder.


def find_all(runs: list[Run], groups: list[list[Run]]) -> list[Finding]:
    """`groups` holds the ranks of each capture. What comparing them has said of a run is not said again."""
    found: list[Finding] = []
    across: dict[Run, list[Finding]] = {}
    for ranks in groups:
        found += (of_ranks := list(find_across(list(filter(_has_whole_steps, ranks)))))
        across |= dict.fromkeys(ranks, of_ranks)
    runs = [run for run in runs if len(run.steps)]
    for run in runs:
        comparison = (LongComparison if run.life else Comparison)(run.steps, CAUSES)
        found += _of_run(run, comparison, across.get(run, []))
    if not found:
        plain = [run for run in runs if not (run.life or run.steps.has_kernels)]
        found = [each for run in plain for each in _of_run(run, MildComparison(run.steps, CAUSES), [])]
    return merge_shared(found, groups)


def find_whole(runs: list[Run]) -> list[Finding]:
    """Those that are not about steps' time."""
    of_all = [finding for cause in CAUSES.values() for finding in cause.of_all_runs(runs)]
    return [*of_all, *(finding for run in runs for finding in run.findings)]


def _has_whole_steps(run: Run) -> bool:
    """Ranks are compared step by step."""
    return 0 < len(run.steps) == run.steps.weights.sum()


def _of_run(run: Run, comparison: Comparison, across: list[Finding]) -> list[Finding]:
    """`across` holds the findings from comparing it with its peers."""
    cases = (case for cause in CAUSES.values() for whole in cause.cases(comparison) for case in comparison.apart(whole))
    new = (case for case in cases if not (_is_said(run, case, across) or _is_same_wait(run, case, across)))
    found = [Facts(run, case, comparison.usual, CAUSES).finding() for case in new]
    _add_up([*(each for each in across if each.run is run), *found], comparison)
    return found


def _is_mostly_in(case: Case, rows: Mask) -> bool:
    return bool(2 * case.extra[case.chosen & rows].sum() >= case.extra[case.chosen].sum())


def _is_said(run: Run, case: Case, across: list[Finding]) -> bool:
    """Whether most of its time has been named as the reason why this rank was late."""
    late = [each for each in across if run in (each.late_rows or (each.run,))]
    said = [each.late_rows.get(run, each.rows) for each in late if (each.host_cause or each.cause) == case.cause.name]
    return bool(said) and _is_mostly_in(case, np.any(said, axis=0))


def _is_same_wait(run: Run, case: Case, across: list[Finding]) -> bool:
    """Whether it is a wait for other ranks, among a late rank's steps and no more than twice its delay.

    A rank that is held up inside a collective seems to wait as the others do.
    """
    if case.is_steady or "collective" not in case.cause.held_in:
        return False
    steps, extra = run.steps, case.extra[case.chosen].mean()
    if (steps.part("collective") + steps.part("blocked"))[case.chosen].mean() < extra / 2:
        return False
    return any(
        _is_mostly_in(case, (min(each.steps) <= steps.numbers) & (steps.numbers <= max(each.steps) + 1))
        for each in across
        if extra <= 2 * each.extra_us
    )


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
