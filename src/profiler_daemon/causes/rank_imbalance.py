"""Across ranks: in each step the others wait for one, and it is not always the same."""

from collections.abc import Iterator, Mapping

import numpy as np

from profiler_daemon.analysis.ranks import Leads, Ranks, peers
from profiler_daemon.analysis.run import Finding
from profiler_daemon.analysis.wording import duration, listed
from profiler_daemon.causes.cases import LEAST_SHARE
from profiler_daemon.causes.cause import Cause
from profiler_daemon.formats.arrays import Floats, Ints

_LEAST_LEAD = 0.08  # Of the step.
_LEAST_STEPS, _LEAST_STEP_SHARE = 3, 0.45
_MOST_OF_ONE_RANK = 0.7  # Of the late steps. Beyond it, that rank is a straggler.
_MOST_NAMED = 4


class RankImbalance(Cause):
    name, title, colour = "rank_imbalance", "Waiting for the latest rank", "#c2752b"
    is_waiting_for_ranks = True

    def across_ranks(self, ranks: Ranks, causes: Mapping[str, Cause]) -> Iterator[Finding]:
        if not ranks.has_kernels:
            return
        leads = ranks.leads()
        latest, lost = leads.total.argmax(axis=0), leads.total.max(axis=0)
        is_late = lost >= _LEAST_LEAD * ranks.step
        if is_late.sum() < max(_LEAST_STEPS, _LEAST_STEP_SHARE * np.isfinite(ranks.step).sum()):
            return
        by_rank = np.bincount(latest[is_late], lost[is_late])
        if by_rank.max() > _MOST_OF_ONE_RANK * by_rank.sum() or by_rank.sum() < LEAST_SHARE * np.nansum(ranks.step):
            return
        finding = self._finding(ranks, lost * is_late, np.where(is_late, latest, -1), causes)
        ranks.claim_waits(self.name, Leads(leads.total * is_late, leads.carried * is_late))
        yield finding

    def _finding(self, ranks: Ranks, lost: Floats, latest: Ints, causes: Mapping[str, Cause]) -> Finding:
        """For each column: what the others lost, and the row of the late rank or -1."""
        columns, run = np.flatnonzero(latest >= 0), ranks.runs[0]

        def beyond_peers(matrix: Floats) -> float:
            return float(np.nan_to_num(matrix - peers(matrix))[latest[columns], columns].mean())

        turns = [f"rank {ranks.runs[latest[each]].identity.rank} in step {ranks.numbers[each]}" for each in columns]
        evidence = [f"The others waited for {listed(turns[:_MOST_NAMED] + ['others'] * (len(turns) > _MOST_NAMED))}."]
        on_host = [name for name, each in causes.items() if each.is_of_one_host]
        beyond = {
            name: beyond_peers(ranks.part(name))
            for name in on_host
            if any(name in each.steps.parts for each in ranks.runs)
        }
        half, host_cause = lost[columns].mean() / 2, max(beyond, key=lambda name: beyond[name], default="")
        if (in_kernels := beyond_peers(ranks.measure("kernel_us"))) >= half:
            evidence.append(f"Its kernels ran {duration(in_kernels)} longer than theirs, as with uneven batches.")
            advice = "Give each rank about as many tokens: group samples by length, or pack them."
        else:
            why = f": {causes[host_cause].title}" if beyond.get(host_cause, 0) >= half else ""
            evidence.append(f"Its kernels took no longer, and its host was late{why}.")
            advice = "Make the hosts' pauses, such as gc.collect() and logging, fall in the same step on all ranks."
        rows = ranks.of_run(0, np.isfinite(ranks.step).astype(float)) > 0
        return Finding(
            run,
            self.name,
            run.steps.numbers[rows].tolist(),
            float(ranks.of_run(0, lost)[rows].mean()),
            float(run.steps.durs[rows].mean()),
            None,
            "The late rank changes from step to step",
            evidence,
            advice,
            rows=rows,
            host_cause=host_cause if beyond.get(host_cause, 0) >= half else "",
            busy_share=run.steps.busy_share(rows),
            late_rows={each: ranks.of_run(row, (latest == row) * 1.0) > 0 for row, each in enumerate(ranks.runs)},
            is_of_job=True,
            shared_by=[each.identity.rank or 0 for each in ranks.runs],
        )


CAUSE = RankImbalance()
