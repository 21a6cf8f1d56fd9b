"""Findings from comparing the ranks of one capture, and notes on those that cannot be compared."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.device.stages import split_stages
from profiler_daemon.analysis.ranks import Ranks
from profiler_daemon.analysis.run import Finding, Peers, Run
from profiler_daemon.causes import CAUSES

_APART = "Its steps have other numbers than the other ranks' steps, so it is not compared with them."


def find_across(runs: list[Run]) -> Iterator[Finding]:
    stages = [runs]
    if len(runs) > 1 and all(run.steps.has_kernels for run in runs):
        stages = split_stages(runs)
        exposed = min(float(np.median(run.steps.measure("exposed_collective_us"))) for run in runs)
        peers, notes = Peers(exposed, max(map(_compute, runs)), len(stages) > 1), [_unlike(stages)]
        for run in runs:
            run.peers = peers
            run.notes += notes * peers.has_stages
    for stage in (each for each in stages if len(each) > 1):
        ranks = Ranks(stage, [name for name, cause in CAUSES.items() if cause.is_waiting_for_ranks])
        for run in ranks.left_out:
            run.notes.append(_APART)
        for cause in CAUSES.values() if len(ranks.numbers) else ():
            for finding in cause.across_ranks(ranks, CAUSES):
                finding.is_across_ranks = True
                yield finding


def _unlike(stages: list[list[Run]]) -> str:
    def told(stage: list[Run]) -> str:
        more = f" and {len(stage) - 1:,} more" * (len(stage) > 1)
        return f"{wording.duration(_compute(stage[0]))} on rank {stage[0].identity.rank}{more}"

    by_compute = sorted(stages, key=lambda stage: _compute(stage[0]))
    return (
        f"The ranks run {len(stages):,} different sets of kernels, as a pipeline's stages do, so only those with the "
        f"same are compared. A step's kernels take from {told(by_compute[0])} to {told(by_compute[-1])}. The longest "
        "sets the pace."
    )


def _compute(run: Run) -> float:
    return float(np.median(run.steps.measure("kernel_us")))
