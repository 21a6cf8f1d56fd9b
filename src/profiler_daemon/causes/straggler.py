"""Across ranks: the one that the others wait for, and why it is late."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from profiler_daemon.analysis.ranks import Leads, Ranks, peers
from profiler_daemon.analysis.run import Finding
from profiler_daemon.analysis.steps import usual_steps
from profiler_daemon.analysis.wording import duration
from profiler_daemon.causes import unexplained
from profiler_daemon.causes.cases import LEAST_SHARE, Case
from profiler_daemon.causes.cause import Cause
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Floats, Mask

_LEAST_LEAD, _LEAST_MILD_LEAD = 0.2, 0.1  # Of the step. The second is also for GPUs, which keep a steadier pace.
_FEWEST_MILD_STEPS = 3
_LEAST_ALONE_US = 100_000  # For one step that doubled.
_LEAST_WITHOUT_CAUSE = 0.4  # Of the step. Equal machines differ by less.
_LEAST_OF_CAUSE = 0.3  # Of the lead.
_NEAR_THE_LATEST = 0.6
_MOST_STRAGGLERS = 20


class Straggler(Cause):
    name, title, colour = "straggler", "Waiting for a straggler", "#b4400f"
    is_waiting_for_ranks = True

    def across_ranks(self, ranks: Ranks, causes: Mapping[str, Cause]) -> Iterator[Finding]:
        """Each straggler, followed by the cause on its host. The others' waits for it become this part."""
        (leads, carried), hosts = ranks.leads(), _Hosts(ranks, causes)
        leads *= (leads >= _LEAST_MILD_LEAD * ranks.step) & (leads >= _NEAR_THE_LATEST * leads.max(axis=0))
        clear = leads if ranks.has_kernels else leads * (leads >= _LEAST_LEAD * ranks.step)
        found = _late_ranks(ranks, clear, LEAST_SHARE, hosts.findings)
        if not found and not ranks.has_kernels:
            found = _late_ranks(ranks, leads, LEAST_SHARE / 2, hosts.mild_findings)
        for findings in found.values():
            yield from findings
        if late := list(found):
            ranks.claim_waits(self.name, Leads(leads[late], np.minimum(carried[late], leads[late])))


CAUSE = Straggler()


def _late_ranks(
    ranks: Ranks, leads: Floats, least_share: float, describe: Callable[[int, Floats], list[Finding]]
) -> dict[int, list[Finding]]:
    """By index, the latest first."""
    totals, alone = leads.sum(axis=1), (leads >= np.fmax(ranks.step / 2, _LEAST_ALONE_US)).any(axis=1)
    is_late = alone | ((totals >= least_share * np.nansum(ranks.step)) & (totals > 0))
    latest = [each for each in np.argsort(-totals).tolist() if is_late[each]][:_MOST_STRAGGLERS]
    return {index: found for index in latest if (found := describe(index, ranks.of_run(index, leads[index])))}


class _Hosts:
    """What a late rank's host did that its peers' did not. `leads` has a value for each of that rank's steps."""

    def __init__(self, ranks: Ranks, causes: Mapping[str, Cause]) -> None:
        self._ranks, self._causes = ranks, causes
        self._part_peers: dict[str, Floats] = {}

    def findings(self, index: int, leads: Floats) -> list[Finding]:
        chosen, step = leads > 0, self._ranks.of_run(index, self._ranks.step)
        is_large = leads[chosen].mean() >= _LEAST_WITHOUT_CAUSE * step[chosen].mean()
        cause = self._cause(index, leads)
        if cause and cause.differs_between_ranks and not is_large:
            cause = None
        return self._described(index, leads, cause) if cause or is_large or self._ranks.has_kernels else []

    def mild_findings(self, index: int, leads: Floats) -> list[Finding]:
        """Equal ranks are often a little late, so only the steps count in which a cause accounts for half of it."""
        if (cause := self._cause(index, leads)) is None or cause.is_noisy:
            return []
        leads = leads * (self._beyond_peers(index, cause.name) >= leads / 2)
        is_enough = leads.sum() >= LEAST_SHARE / 2 * np.nansum(self._ranks.step)
        return (
            self._described(index, leads, cause) if is_enough and np.count_nonzero(leads) >= _FEWEST_MILD_STEPS else []
        )

    def _beyond_peers(self, index: int, part: str) -> Floats:
        ranks = self._ranks
        if part not in self._part_peers:
            self._part_peers[part] = peers(ranks.part(part))
        return ranks.runs[index].steps.part(part) - ranks.of_run(index, self._part_peers[part])

    def _cause(self, index: int, leads: Floats) -> Cause | None:
        beyond = {
            cause: self._beyond_peers(index, name)[leads > 0].sum()
            for name, cause in self._causes.items()
            if name in self._ranks.runs[index].steps.parts and cause.is_of_one_host
        }
        cause = max(beyond, key=beyond.__getitem__, default=None)
        return cause if cause and beyond[cause] >= _LEAST_OF_CAUSE * leads.sum() else None

    def _described(self, index: int, leads: Floats, cause: Cause | None) -> list[Finding]:
        ranks, chosen = self._ranks, leads > 0
        run, lead = ranks.runs[index], float(leads[chosen].mean())
        is_steady = bool(chosen.sum() >= 0.75 * (ranks.of_run(index, ranks.step) > 0).sum())
        extra = np.minimum(self._beyond_peers(index, cause.name), leads) if cause else leads
        case = Case(cause or unexplained.CAUSE, chosen, extra, is_steady)
        of_host = Facts(run, case, usual_steps(run.steps), self._causes).finding()
        seen = "spinning" if ranks.is_spinning else "asleep"
        where = "in collectives" if ranks.shows_collectives else f"{seen}, which is taken to be in collectives"
        evidence, advice = [f"It took {duration(lead)} a step longer than its peers, who spent that time {where}."], ""
        if not cause:
            hint, advice = self._without_cause(index, chosen, lead)
            evidence.append(hint)
        straggler = dataclasses.replace(
            of_host,
            cause=CAUSE.name,
            extra_us=lead,
            title=f"The others wait for {run.label}",
            evidence=evidence,
            advice=advice,
            ops=[],
            is_estimate=not ranks.shows_collectives,
            host_cause=of_host.cause,
        )
        of_host.within = straggler
        return [straggler, of_host] if cause else [straggler]

    def _without_cause(self, index: int, chosen: Mask, lead: float) -> tuple[str, str]:
        """The evidence and the advice."""
        if (slept := float(self._beyond_peers(index, "blocked")[chosen].mean())) >= lead / 2:
            return f"It slept {duration(slept)} longer than they did, outside collectives.", unexplained.SEE_STACKS
        if self._ranks.has_kernels and (more := float(self._beyond_peers(index, "device")[chosen].mean())) >= lead / 2:
            advice = "Check that its batches are no larger than theirs, and that its GPU keeps its clock."
            return f"Its kernels ran {duration(more)} longer than theirs.", advice
        advice = "Check that it has no more work than they do, or move it to another host."
        return "Nothing that was measured on its host explains it.", advice
