"""Which parts of which steps are worth a finding."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.steps import Steps, counted, level, rising, usual_steps
from profiler_daemon.causes.cause import Cause
from profiler_daemon.formats.arrays import Floats, Mask

LEAST_SHARE = 0.06  # Of the whole run.
_LEAST_TOTAL_US = 2000
_MUCH_IDLE = 0.3  # Of a step. A device that idles this long has findings even if no one reason is large.


class Case(NamedTuple):
    cause: Cause
    chosen: Mask
    extra: Floats  # For every step.
    is_steady: bool = False


class Comparison:
    """One run's steps against its usual ones."""

    least_share = LEAST_SHARE
    least_hit = least_slowdown = 0.2  # Of a usual step: what a cause must add to one, and how much longer that takes.

    def __init__(self, steps: Steps, causes: Mapping[str, Cause]) -> None:
        self.steps, self.causes = steps, causes
        self.usual, self.included = usual_steps(steps), counted(steps)
        self.usual_us = level(steps.durs, self.usual)
        times = steps.parts | {name: time for name, each in causes.items() if (time := each.time(steps)) is not None}
        self.excess = {name: time - level(time, self.usual) for name, time in times.items()}
        claimed = [each for name, each in self.excess.items() if name in causes]
        self.remainder: Floats = steps.durs - self.usual_us - np.sum(claimed, axis=0)  # What no cause explains.

    def total(self, values: Floats | Mask) -> float:
        """Over the steps that count."""
        return float((values * self.steps.weights)[self.included].sum())

    def apart(self, case: Case) -> Iterator[Case]:
        """Its parts that are each worth a finding."""
        yield case

    def steady_share(self, cause: Cause) -> float:
        return cause.steady_share

    def cases_of(self, cause: Cause) -> Iterator[Case]:
        steps, included, usual_us = self.steps, self.included, self.usual_us
        if (part := cause.time(steps)) is None or part.max() < self.least_share * usual_us / 2:
            return
        if cause.is_normal_at_start and "may_be_start_up" in steps.measures:
            return
        base, extra = level(part, self.usual), self.excess[cause.name]
        alone = self._without_others(cause)
        if steps.has_unseen_device:  # The host is ahead in its quick steps, which are longer on the device.
            usual_us += np.nan_to_num(steps.measure("catch_up_us"))[included].mean()
        share = self.total(part) / max(self.total(alone), 1e-9)
        is_slow = included & (steps.durs >= (1 + self.least_slowdown) * usual_us)
        hit, is_joined = self._joined(cause, is_slow & (extra >= self.least_hit * usual_us))
        least = self._least_steady(cause, level(alone, self.usual) + usual_us - self.usual_us)
        is_large = share >= self.steady_share(cause)
        if steps.has_kernels:
            is_large = part[included].mean() >= least * steps.durs[included].mean() / max(usual_us, 1e-9)
        if is_large and (
            self.total(hit) >= 0.75 * self.total(included) or rising(part[included], steps.numbers[included])
        ):
            yield Case(cause, included, part, is_steady=True)
        elif base > 0 and base >= least:
            # What every step pays varies too, so only far more than that is a finding of its own.
            hit &= extra >= max(2 * base, usual_us)
            is_apart = self.matters(cause, extra, hit)
            yield Case(cause, included, np.where(hit & is_apart, base, part), is_steady=True)
            if is_apart:
                yield Case(cause, hit, extra)
        elif self.matters(cause, extra, hit):
            yield Case(cause, hit if is_joined or steps.counts is not None else without_slight(extra, hit), extra)

    def _without_others(self, cause: Cause) -> Floats:
        """What each step would take without the other causes."""
        steps = self.steps
        others = [each for name, each in self.causes.items() if name in steps.parts and each is not cause]
        kept = [each for each in others if each.is_work or each.is_waiting_for_ranks]
        kept += [each for each in others if each.is_on_cpu and cause.is_of_neighbours]
        found: Floats = steps.durs - np.sum([steps.parts[each.name] for each in others if each not in kept], axis=0)
        return found

    def _least_steady(self, cause: Cause, alone_us: float) -> float:
        steps, least = self.steps, self.least_share * self.usual_us
        if not steps.has_kernels:
            return max(self.steady_share(cause) * alone_us, least)
        lost = steps.durs - steps.measure("device_busy_us") - steps.part("device_queued")
        is_idle = level(lost, self.usual) >= _MUCH_IDLE * self.usual_us and not cause.is_device_busy
        share = min(cause.steady_share_on_device, 0.08) if is_idle else cause.steady_share_on_device
        return share * self.usual_us if math.isfinite(cause.steady_share) else math.inf

    def matters(self, cause: Cause, extra: Floats, hit: Mask) -> bool:
        if not hit.any():
            return False
        amounts, counts = extra[hit], self.steps.weights[hit]
        share = (total := (amounts * counts).sum()) / max(self.total(self.steps.durs), 1e-9)
        is_large = share >= self.least_share and total >= _LEAST_TOTAL_US
        if cause.is_noisy:
            strong = counts[amounts >= 2 * self.least_hit * self.usual_us].sum()
            is_large = is_large and strong >= (2 if share >= 2.5 * self.least_share else 4)
        return bool(is_large or amounts.max() >= max(self.usual_us, cause.least_alone_us))

    def _joined(self, cause: Cause, hit: Mask) -> tuple[Mask, bool]:
        """With the steps between that the cause says count too, and whether it is a cause that says so."""
        places = np.flatnonzero(hit)
        before, after = places[:-1], places[1:]
        if (is_near := cause.joins(self.steps, before, after)) is None:
            return hit, False
        changes = np.bincount(before[is_near], minlength=len(hit)) - np.bincount(after[is_near], minlength=len(hit))
        return (hit | (np.cumsum(changes) > 0)) & self.included, True


def without_slight(extra: Floats, hit: Mask) -> Mask:
    """Drops the steps below 25% of the typical excess."""
    amounts = np.sort(extra[hit])
    typical = amounts[np.searchsorted(np.cumsum(amounts), amounts.sum() / 2)]
    found: Mask = hit & (extra >= typical / 4)
    return found
