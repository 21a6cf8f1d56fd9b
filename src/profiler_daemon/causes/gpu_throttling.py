"""The job's device ran below its usual clock, and said that it was throttled.

A healthy GPU at full load sits at its power limit, below its boost clock. So that flag counts only if the clock falls.
"""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.profile import Coverage
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.step_series import around, mean, select
from profiler_daemon.analysis.steps import Steps, excess, level
from profiler_daemon.analysis.wording import listed
from profiler_daemon.causes.cause import Cause, Inputs, Shown, Words
from profiler_daemon.causes.facts import Facts, sentence

_FLAGS, _CLOCKS = "*_throttled", "*_clock_hertz"
_LEAST_FALL = 0.2  # Of the usual clock, at the power limit.
_AT_FULL_LOAD = {"power_cap", "current", "sync_boost"}  # Reasons that a healthy one gives.


class GpuThrottling(Cause):
    name, title, colour = "gpu_throttling", "GPU throttling", "#8c2332"
    steady_share = 0.1
    is_device_busy = True
    columns = {"device_mhz": "device_mhz", "device_max_mhz": "device_max_mhz"}
    series = (Shown("gpu_clock_hertz"), Shown("gpu_power_watts"), Shown("gpu_temperature_celsius"))

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        """The slowest device sets the pace."""
        starts, ends = steps.starts, steps.ends
        if clocks := inputs.series(_CLOCKS, label="sm"):
            steps.estimate("device_mhz", np.min([mean(each, starts, ends) for each in clocks], axis=0) / 1e6)
            steps.estimate(
                "device_mhz_nearby", np.min([mean(each, *around(each, steps)) for each in clocks], axis=0) / 1e6
            )
            highest = max(each.values.max() for each in inputs.series("*_max_clock_hertz") or clocks)
            steps.estimate("device_max_mhz", np.full(len(steps), highest / 1e6))
        if flags := inputs.series(_FLAGS):
            reach = around(clocks[0], steps) if clocks else (starts - 1e5, ends + 1e5)
            faults = [each for each in flags if _AT_FULL_LOAD.isdisjoint(each.labels.values())]
            for name, chosen, window in (
                ("share", faults, (starts, ends)),
                ("nearby", faults, reach),
                ("any", flags, reach),
            ):
                means = [np.zeros(len(steps)), *(mean(each, *window) for each in chosen)]
                steps.estimate(f"device_throttled_{name}", np.max(means, axis=0))

    def claim_device(self, steps: Steps, inputs: Inputs) -> None:
        """Kernels take as much longer as the clock is lower."""
        flagged, nearby, limited = (
            np.nan_to_num(steps.measure(f"device_throttled_{name}")) for name in ("share", "nearby", "any")
        )
        if not limited.any():
            return
        usual, clock = inputs.usual, steps.measure("device_mhz")
        sources = ("device",) if inputs.device else ("device", "blocked", "unmeasured", "on_cpu")
        busy = np.sum([steps.part(name) for name in sources], axis=0)
        lost = np.nan_to_num(steps.part("device") * flagged * (1 - clock / steps.measure("device_max_mhz")))
        lowest = float(np.nanmin(clock[nearby > 0], initial=np.inf)) / level(clock, usual)
        if lowest < 0.97:
            most = 1.25 * (1 - lowest) * busy * (nearby > 0)
        else:  # Some slowdowns do not show in the reported clock, so a flag that is new counts by itself.
            most = busy * (nearby > 0) * (level(flagged, usual) < 0.5)
        if (fall := 1 - float(np.nanmin(clock[limited > 0], initial=np.inf)) / level(clock, usual)) >= _LEAST_FALL:
            has_fallen = steps.measure("device_mhz_nearby") < 0.97 * level(clock, usual)
            most = np.maximum(most, 1.25 * fall * busy * (limited > 0) * has_fallen)
        wanted = level(lost, usual) + np.minimum(excess(busy, usual).clip(0), most)
        for name in sources:  # First from the parts that grew, or a longer wait for the device would pass for a sleep.
            grown = np.minimum(excess(steps.part(name), usual).clip(0), wanted - steps.part(self.name))
            steps.move(self.name, grown, name)
        steps.move(self.name, wanted - steps.part(self.name), *sources)

    def caveats(self, run: Run, coverage: Coverage, inputs: Inputs) -> Iterator[str]:
        if inputs.device and not inputs.series(_CLOCKS):
            yield "The clock of the job's device was not recorded, so its throttling cannot be seen."

    def describe(self, facts: Facts) -> Words:
        steps, flags = facts.run.steps, select(facts.run.series, _FLAGS)
        reasons = {" ".join(each.labels.values()) for each in flags if facts.mean(mean(each, steps.starts, steps.ends))}
        clock = facts.compared("device_mhz", lambda value: f"{value:,.0f} MHz")
        if clock and facts.case.is_steady:
            clock += f", of {facts.of('device_max_mhz'):,.0f} MHz"
        return Words(
            "GPU throttling" + sentence(" ({})", listed(sorted(reasons))),
            [sentence("Its clock was {}.", clock)],
            "Check its cooling and its power limit.",
            is_estimate=True,
        )


CAUSE = GpuThrottling()
