"""Across ranks: the one that the others wait for, and why it is late."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from profiler_daemon.analysis.ranks import Leads, Ranks, peers
from profiler_daemon.analysis.run import Finding
from profiler_daemon.analysis.steps import usual_steps
from profiler_daemon.analysis.wording import duration
from profiler_daemon.causes import unexplained
from profiler_daemon.causes.cases import LEAST_SHARE, Case
from profiler_daemon.causes.cause import Cause
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Floats

_LEAST_LEAD, _LEAST_LEAD_ON_DEVICE = 0.2, 0.1  # Of the step. GPUs keep a steadier pace than CPUs.
_LEAST_ALONE = 100_000  # Microseconds, for one step that doubled.
_LEAST_WITHOUT_CAUSE = 0.4  # Of the step. Equal machines differ by less.
_NEAR_THE_LATEST = 0.6
_MOST_STRAGGLERS = 20


class Straggler(Cause):
    name, title, colour = "straggler", "Waiting for a straggler", "#b4400f"
    is_waiting_for_ranks = True

    def across_ranks(self, ranks: Ranks, causes: Mapping[str, Cause]) -> Iterator[Finding]:
        """Each straggler, followed by the cause on its host. The others' waits for it become this part."""
        (leads, carried), step, words = ranks.leads(), ranks.step, _Words(ranks, causes)
        leads *= (leads >= (_LEAST_LEAD_ON_DEVICE if ranks.has_kernels else _LEAST_LEAD) * step) & (
            leads >= _NEAR_THE_LATEST * leads.max(axis=0)
        )
        totals, alone = leads.sum(axis=1), (leads >= np.fmax(step / 2, _LEAST_ALONE)).any(axis=1)
        is_late = alone | ((totals >= LEAST_SHARE * np.nansum(step)) & (totals > 0))
        found = []
        for index in [each for each in np.argsort(-totals).tolist() if is_late[each]][:_MOST_STRAGGLERS]:
            if findings := words.describe(index, ranks.of_run(index, leads[index]), ranks.of_run(index, step)):
                yield from findings
                found.append(index)
        if found:
            ranks.claim_waits(self.name, Leads(leads[found], np.minimum(carried, leads)[found]))


CAUSE = Straggler()


class _Words:
    def __init__(self, ranks: Ranks, causes: Mapping[str, Cause]) -> None:
        self._ranks, self._causes = ranks, causes
        self._part_peers: dict[str, Floats] = {}

    def _beyond_peers(self, index: int, part: str) -> Floats:
        ranks = self._ranks
        if part not in self._part_peers:
            self._part_peers[part] = peers(ranks.part(part))
        return ranks.runs[index].steps.part(part) - ranks.of_run(index, self._part_peers[part])

    def describe(self, index: int, leads: Floats, step: Floats) -> list[Finding]:
        run = self._ranks.runs[index]
        steps, chosen = run.steps, leads > 0
        is_steady = bool(chosen.sum() >= 0.75 * (step > 0).sum())
        lead, usual = float(leads[chosen].mean()), usual_steps(steps)
        parts = [
            name
            for name, each in self._causes.items()
            if name in steps.parts and each.has_words and not each.is_waiting_for_ranks
        ]
        beyond = {part: self._beyond_peers(index, part) for part in parts}
        cause = max(beyond, key=lambda part: beyond[part][chosen].sum(), default=None)
        of_host = None
        is_large = lead >= _LEAST_WITHOUT_CAUSE * step[chosen].mean()
        if (
            cause
            and beyond[cause][chosen].mean() >= 0.3 * lead
            and (is_large or not self._causes[cause].differs_between_ranks)
        ):
            case = Case(self._causes[cause], chosen, np.minimum(beyond[cause], leads), is_steady)
            of_host = Facts(run, case, usual, self._causes).finding()
        elif not is_large and not self._ranks.has_kernels:
            return []

        seen = "spinning" if self._ranks.is_spinning else "asleep"
        where = "in collectives" if self._ranks.shows_collectives else f"{seen}, which is taken to be in collectives"
        evidence = [f"It took {duration(lead)} a step longer than its peers, who spent that time {where}."]
        advice = ""
        if of_host:
            evidence.append(f"The cause on its host is {of_host.cause}: {of_host.title[0].lower()}{of_host.title[1:]}.")
        elif (slept := float(self._beyond_peers(index, "blocked")[chosen].mean())) >= lead / 2:
            evidence.append(f"It slept {duration(slept)} longer than they did, outside collectives.")
            advice = "Look at it in Perfetto, where a trace with stacks shows the Python call."
        elif (
            self._ranks.has_kernels and (more := float(self._beyond_peers(index, "device")[chosen].mean())) >= lead / 2
        ):
            evidence.append(f"Its kernels ran {duration(more)} longer than theirs.")
            advice = "Check that its batches are no larger than theirs, and that its GPU keeps its clock."
        else:
            evidence.append("Nothing that was measured on its host explains it.")
            advice = "Check that it has no more work than they do, or move it to another host."
        base = of_host or Facts(run, Case(unexplained.CAUSE, chosen, leads, is_steady), usual, self._causes).finding()
        straggler = dataclasses.replace(
            base,
            cause=CAUSE.name,
            extra_us=lead,
            title=f"The others wait for {run.label}",
            evidence=evidence,
            advice=advice,
            ops=[],
            is_estimate=not self._ranks.shows_collectives,
            host_cause=base.cause,
        )
        if of_host:
            of_host.within = straggler
        return [straggler, *filter(None, [of_host])]
