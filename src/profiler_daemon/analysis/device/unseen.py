"""What a device's utilization says of steps whose kernels were not traced.

It averages over up to a second, and counts a collective that waits as work. So it takes no time that the job measured
as something else. It only tells a thread that computes from one that spins while it waits for the device.
"""

import numpy as np

from profiler_daemon.analysis import step_series
from profiler_daemon.analysis.profile import Series
from profiler_daemon.analysis.steps import Steps, excess, level
from profiler_daemon.formats.arrays import Mask

_AVERAGED_US = 1e6
_PLAIN = ("on_cpu", "unmeasured", "blocked")
_LONG_STEP = 0.2  # Beyond the usual, as a share of it.


def measure(steps: Steps, utilization: list[Series]) -> None:
    means = [step_series.mean(each, steps.starts, steps.ends) for each in utilization]
    steps.measures["device_utilization"] = np.max(means, axis=0)


def claim_device_time(steps: Steps, usual: Mask, utilization: list[Series]) -> None:
    busy = steps.measure("device_utilization")
    # Averaging spreads idle time, and keeps its amount. Had the host caused the extra time, it would show as idle.
    extra = (excess(steps.part("on_cpu"), usual) + excess(steps.part("unmeasured"), usual)).clip(0)
    since = np.maximum(steps.starts - _AVERAGED_US, steps.starts[0])
    until = np.minimum(steps.ends + _AVERAGED_US, steps.ends[-1])
    worked = np.max([step_series.integral(each, since, until) for each in utilization], axis=0)
    is_spinning = until - since - worked < step_series.spread(steps, extra, since, until) / 2
    usually = {name: level(steps.part(name), usual) for name in _PLAIN}
    wanted = level(busy * steps.durs, usual) - steps.part("device")
    for name in _PLAIN:
        moved = np.minimum(wanted.clip(0), np.minimum(steps.part(name), usually[name]))
        steps.move("device", moved, name)
        wanted = wanted - moved
    steps.move("device", extra * is_spinning, "on_cpu", "unmeasured")

    # A long step between quick ones is the host waiting for the work that it had queued, as at a `.item()`.
    is_long = is_spinning & (extra >= _LONG_STEP * level(steps.durs, usual))
    in_three = np.convolve(np.convolve(is_long, np.ones(3))[1:-1] == 3, np.ones(3))[1:-1] > 0
    steps.measures["catch_up_us"] = extra * (is_long & ~in_three)
