"""What the causes share that blame calls which held the host up for the device's sake."""

from typing import ClassVar

import numpy as np

from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.stalls import Stall, Stalls
from profiler_daemon.analysis.device.timeline import LONG_GAP_US
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.run import Calls
from profiler_daemon.analysis.step_code import StepCode
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.wording import counted_noun
from profiler_daemon.causes.cause import Cause, Inputs
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Ints
from profiler_daemon.places import Place

_MOST_CALLS = 2
_LEAST_CALL_SHARE = 0.15


class StallCause(Cause):
    kind: ClassVar[Stall]
    count: ClassVar[str]  # The measure that counts its calls.
    steady_share = 0.1
    is_normal_at_start = True
    is_on_cpu = True  # A thread that waits for a GPU spins.

    def call_names(self, device: Activity, stalls: Stalls) -> list[str]:
        """Each call, as the job's author would know it."""
        raise NotImplementedError

    def claim_moments(self, moments: Moments) -> None:
        moments.move(self.name, moments.in_stalls(self.kind), "on_cpu", "blocked", "unmeasured")
        moments.move(self.name, moments.after_stalls(self.kind), "on_cpu", "unmeasured")

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        if device := inputs.device:
            steps.measures[self.count] = device.host_steps.sums(device.stalls.of_kind(self.kind).calls.starts)

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        if not (device := inputs.device) or not inputs.ops:
            return None
        stalls = device.stalls.of_kind(self.kind)
        return inputs.ops.hits_by_name(
            device.host_steps.holding(stalls.calls.starts), device.ops_of(stalls.calls), stalls.cost
        )

    def _sites(self, device: Activity, code: StepCode) -> tuple[Stalls, list[str], Ints]:
        """Each call's name and site. One that no sample fell in is taken to be where most of its name are."""
        stalls = device.stalls.of_kind(self.kind)
        names, sites = self.call_names(device, stalls), code.during(stalls.calls)
        for name in set(names) if code.code else ():
            alike = np.array(names) == name
            if len(known := sites[alike & (sites >= 0)]):
                sites[alike & (sites < 0)] = np.bincount(known).argmax()
        return stalls, names, sites

    def calls(self, inputs: Inputs) -> Calls | None:
        if not (device := inputs.device) or not inputs.traced:
            return None
        code, keys = inputs.traced.code, dict[tuple[str, Place | None], int]()
        stalls, names, sites = self._sites(device, code)
        pairs = zip(names, (code.sites[each].place if each >= 0 else None for each in sites.tolist()), strict=True)
        indices = np.array([keys.setdefault(pair, len(keys)) for pair in pairs], np.int64)
        rows = device.host_steps.holding(stalls.calls.starts)
        counts, times = (Tally.of(list(keys), rows, indices, each) for each in (np.ones(len(rows)), stalls.cost))
        return Calls(counts, times, _meanwhile(device, stalls, code))

    def places(self, inputs: Inputs) -> Tally[Site] | None:
        """Of the calls, and not of the idle time after them."""
        if not (device := inputs.device) or not inputs.traced:
            return None
        stalls, _, sites = self._sites(device, inputs.traced.code)
        return Tally.of(inputs.traced.code.sites, device.host_steps.holding(stalls.calls.starts), sites, stalls.cost)

    def blamed(self, facts: Facts) -> list[tuple[str, str]]:
        """The costliest calls: each one's name, and as in "4,096 calls of .cpu() in total_loss (train.py:88)"."""
        if (calls := facts.run.calls.get(self.name)) is None:
            return []
        counts = dict(zip(calls.counts.keys, calls.counts.means(facts.case.chosen).tolist(), strict=True))
        shares = facts.shares(calls.times)
        return [
            (name, f"{counted_noun(counts[name, place], 'call')} of {name}" + f" in {place}" * bool(place))
            for (name, place), share in shares[:_MOST_CALLS]
            if share >= min(_LEAST_CALL_SHARE, shares[0][1])
        ]


def _meanwhile(device: Activity, stalls: Stalls, code: StepCode) -> Tally[str]:
    idle = device.timeline.idle.on_host
    idle = idle[(idle.durs >= LONG_GAP_US) & (stalls.aftermath.holding(idle.starts + idle.durs / 2) >= 0)]
    middles = idle.starts + idle.durs / 2
    places = [str(code.sites[index].place) if index >= 0 else "" for index in code.during(idle).tolist()]
    keys, indices = np.unique(
        [place or name for place, name in zip(places, device.ranges_at(middles), strict=True)], return_inverse=True
    )
    return Tally.of(keys.tolist(), device.steps.holding(middles), indices, idle.durs)
