"""Across ranks: the one that the others wait for, and why it is late.

Ranks that train in step all take equally long. The late one is the one that waits least in collectives.
"""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.steps import counted, usual_steps
from profiler_daemon.analysis.wording import duration
from profiler_daemon.causes import unexplained
from profiler_daemon.causes.cases import LEAST_SHARE, Case
from profiler_daemon.causes.cause import Cause
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Floats, Ints, Mask

_LEAST_LEAD = 0.2  # Of the step.
_LEAST_ALONE = 100_000  # Microseconds, for one step that doubled.
_LEAST_WITHOUT_CAUSE = 0.4  # Of the step. Equal machines differ by less.
_NEAR_THE_LATEST = 0.6
_MOST_STRAGGLERS = 20


class Straggler(Cause):
    name, title, colour = "straggler", "Waiting for a straggler", "#b4400f"
    is_waiting_for_ranks = True

    def across_ranks(self, ranks: list[Run], causes: Mapping[str, Cause]) -> Iterator[Finding]:
        """Each straggler, followed by the cause on its host. The others' waits for it become this part."""
        return _Ranks(ranks, causes).findings() if len(ranks) > 1 else iter(())


CAUSE = Straggler()


def _peers(matrix: Floats, upper: bool) -> Floats:
    """Each column's median. Of two ranks, that must be the other one."""
    counts = (~np.isnan(matrix)).sum(axis=0)
    places = np.maximum(counts - (not upper), 0) // 2
    found: Floats = np.take_along_axis(np.sort(matrix, axis=0), places[None], axis=0)[0]
    return found


class _Ranks:
    """Its matrices have a row for each run, and a column for each step that two or more of them have."""

    def __init__(self, runs: list[Run], causes: Mapping[str, Cause]) -> None:
        self._runs, self._causes = runs, causes
        numbers, counts = np.unique(np.concatenate([run.steps.numbers for run in runs]), return_counts=True)
        self._numbers: Ints = numbers[counts >= max(2, len(runs) // 2)]
        # A recording does not show collectives, but a thread that waits in one sleeps.
        self._waiting = "collective" if any("collective" in run.steps.parts for run in runs) else "blocked"
        self._part_peers: dict[str, Floats] = {}

    def _places(self, run: Run) -> tuple[Ints, Mask]:
        """The column of each of its steps, and which have one."""
        places = np.searchsorted(self._numbers, run.steps.numbers).clip(0, len(self._numbers) - 1)
        return places, (self._numbers[places] == run.steps.numbers) & counted(run.steps)

    def _matrix(self, part: str | None) -> Floats:
        matrix = np.full((len(self._runs), len(self._numbers)), np.nan)
        for row, run, (places, has) in zip(matrix, self._runs, self._all_places, strict=True):
            row[places[has]] = (run.steps.durs if part is None else run.steps.part(part))[has]
        return matrix

    def _of_run(self, index: int, values: Floats) -> Floats:
        places, has = self._all_places[index]
        return np.where(has, np.nan_to_num(values[places]), 0)

    def findings(self) -> Iterator[Finding]:
        if not len(self._numbers):
            return
        self._all_places = list(map(self._places, self._runs))
        waits, durs = self._matrix(self._waiting), self._matrix(None)
        step = _peers(durs, upper=False)
        # It must both wait less than the others and take longer by itself, or it only began the step late.
        own = durs - waits
        leads = np.nan_to_num(np.minimum(_peers(waits, upper=True) - waits, own - _peers(own, upper=False)))
        leads *= (leads >= _LEAST_LEAD * step) & (leads >= _NEAR_THE_LATEST * leads.max(axis=0))
        totals, alone = leads.sum(axis=1), (leads >= np.fmax(step / 2, _LEAST_ALONE)).any(axis=1)
        is_late = alone | ((totals >= LEAST_SHARE * np.nansum(step)) & (totals > 0))
        explained = np.zeros(len(self._numbers))
        for index in [each for each in np.argsort(-totals).tolist() if is_late[each]][:_MOST_STRAGGLERS]:
            if found := self._describe(index, self._of_run(index, leads[index]), self._of_run(index, step)):
                yield from found
                explained = np.maximum(explained, leads[index])
        if explained.any():
            least = np.fmin.reduce(waits, axis=0)
            for index, run in enumerate(self._runs):
                waited = np.minimum(explained, np.nan_to_num(waits[index] - least))
                run.steps.move(CAUSE.name, self._of_run(index, waited), self._waiting)

    def _beyond_peers(self, index: int, part: str) -> Floats:
        if part not in self._part_peers:
            self._part_peers[part] = _peers(self._matrix(part), upper=False)
        return self._runs[index].steps.part(part) - self._of_run(index, self._part_peers[part])

    def _describe(self, index: int, leads: Floats, step: Floats) -> list[Finding]:
        run = self._runs[index]
        steps, chosen = run.steps, leads > 0
        is_steady = bool(chosen.sum() >= 0.75 * (step > 0).sum())
        lead, usual = float(leads[chosen].mean()), usual_steps(steps)
        parts = [name for name, each in self._causes.items() if name in steps.parts and each.has_words]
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
        elif not is_large:
            return []

        where = "in collectives" if self._waiting == "collective" else "asleep, which is taken to be in collectives"
        evidence = [f"It took {duration(lead)} a step longer than its peers, who spent that time {where}."]
        advice = ""
        if of_host:
            evidence.append(f"The cause on its host is {of_host.cause}: {of_host.title[0].lower()}{of_host.title[1:]}.")
        elif (slept := float(self._beyond_peers(index, "blocked")[chosen].mean())) >= lead / 2:
            evidence.append(f"It slept {duration(slept)} longer than they did, outside collectives.")
            advice = "Look at it in Perfetto, where a trace with stacks shows the Python call."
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
            is_estimate=self._waiting != "collective",
            host_cause=base.cause,
        )
        if of_host:
            of_host.within = straggler
        return [straggler, *filter(None, [of_host])]
