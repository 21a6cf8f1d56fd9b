"""The device was idle while the host ran Python and launched small kernels."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.timeline import LONG_GAP_US
from profiler_daemon.analysis.moments import RUNNING
from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.slices import Cover, Slices
from profiler_daemon.analysis.step_marks import LOADER
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.analysis.wording import counted_noun, duration, listed
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts, sentence
from profiler_daemon.formats.arrays import Floats

_OP_US, _FRAME_US = 0.6, 0.8  # About what the profiler costs the host for each.
_WORTH_A_NOTE = 0.15  # Of the idle time, which must be as much of the step.


class HostBound(Cause):
    name, title, colour = "host_bound", "GPU waiting for the host", "#e8590c"
    steady_share = steady_share_on_device = 0.15
    is_work = is_on_cpu = is_normal_at_start = True
    place_parts = ("on_cpu", "unmeasured")
    columns = {name: name for name in ("long_gaps", "long_gaps_us", "may_be_start_up")}

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        if not (device := inputs.device):
            return None
        if device.why_not_steady:
            inputs.notes.append(
                f"{device.why_not_steady} So its GPU's idle time is no finding. Trace some later steps."
            )
            steps.measures["may_be_start_up"] = np.ones(len(steps))
        steps.move(self.name, steps.part("on_cpu"), "on_cpu")
        steps.move(self.name, steps.part("unmeasured") - steps.measure("unknown_idle_us"), "unmeasured")
        middles, lengths = _long_gaps(device)
        for name, values in (("long_gaps", np.ones(len(lengths))), ("long_gaps_us", lengths)):
            steps.measures[name] = device.steps.sums(middles, values)
        inputs.notes += () if device.why_not_steady else _overhead(steps, device)
        return inputs.hits_of(RUNNING)

    def describe(self, facts: Facts) -> Words:
        steps, where = facts.run.steps, [facts.mostly_at(), sentence("The host was longest in {}.", listed(facts.ops))]
        gaps, in_gaps = (facts.of(name) - facts.usual(steps.measure(name)) for name in ("long_gaps", "long_gaps_us"))
        if in_gaps > facts.extra / 2:
            stretches = counted_noun(gaps, "long stretch", "long stretches")
            advice = "Move that work off the training thread, or do it less often."
            find = "" if facts.where else " A trace with with_stack=True names the function."
            return Words(f"The GPU waited while the host launched nothing, in {stretches}", where, advice + find)
        kernels, launches = facts.of("kernels"), facts.of("launches")
        each = duration(facts.of("kernel_us") / max(kernels, 1))
        if kernels > 5 * launches:
            advice = "CUDA graphs are in use. Capture more of the step in them, or use a larger batch."
        else:
            advice = "Fuse the kernels with torch.compile or replay them as CUDA graphs, or use a larger batch."
        return Words(
            f"The GPU waited for the host to launch {counted_noun(kernels, 'kernel')} of {each} on average",
            where,
            advice,
        )


def _long_gaps(device: Activity) -> tuple[Floats, Floats]:
    """The middle and the length of each, less the time in a loader or in a call that held the host up."""
    idle, ops = device.timeline.idle.on_host, device.timeline.trace.ops.only()
    others = Slices.joined([ops[ops.named(device.names, LOADER.match)], device.stalls.calls, device.stalls.aftermath])
    lengths = idle.durs - Cover(others).time(idle.starts, idle.ends)
    return (idle.starts + idle.durs / 2)[lengths >= LONG_GAP_US], lengths[lengths >= LONG_GAP_US]


def _overhead(steps: Steps, device: Activity) -> Iterator[str]:
    trace, idle = device.timeline.trace, (steps.durs - steps.measure("device_busy_us")).mean()
    ops, frames = (device.host_steps.sums(each.starts).mean() for each in (trace.ops, trace.frames))
    cost = min(ops * _OP_US + frames * _FRAME_US, idle)
    if idle >= _WORTH_A_NOTE * steps.durs.mean() and cost >= _WORTH_A_NOTE * idle:
        recorded = counted_noun(ops, "op") + f" and {counted_noun(frames, 'Python call')} (with_stack)" * bool(frames)
        remedy = " Trace with with_stack=False too." * bool(frames * _FRAME_US > cost / 4)
        yield (
            f"Tracing slows the host. The profiler recorded {recorded} a step, which cost about {duration(cost)} by "
            f"estimate, so the GPU idles less without it.{remedy}"
        )


CAUSE = HostBound()
