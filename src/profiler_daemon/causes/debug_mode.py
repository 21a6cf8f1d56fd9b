"""A mode for debugging was left on: autograd's anomaly detection, or launches that wait for their kernels."""

import re
from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.stalls import Stall
from profiler_daemon.analysis.device.timeline import LAUNCH
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.profile import Coverage
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.places import Place

# Anomaly detection saves a traceback for each node of the forward pass, and checks each gradient with these ops.
_CHECK = "aten::_is_any_true"
_CHECKS = re.compile(rf"(aten::isnan|{_CHECK})$")
_FEWEST_KERNELS, _NEARLY_ALL = 30, 0.95
_UNTIMED = {
    ("tracemalloc", "1"): "tracemalloc",
    ("TORCH_DISTRIBUTED_DEBUG", "DETAIL"): "TORCH_DISTRIBUTED_DEBUG=DETAIL",
}


class DebugMode(Cause):
    name, title, colour = "debug_mode", "Debug mode", "#ae3ec9"
    steady_share = steady_share_on_device = 0.04
    is_on_cpu = True
    columns = {"launches_block": "launches_block"}

    def claim_moments(self, moments: Moments) -> None:
        traced = moments.traced
        if "anomaly_detection" in traced.profile.settings or _CHECK in traced.trace.names:
            syncs = moments.in_stalls(Stall.SYNC) + moments.after_stalls(Stall.SYNC)  # On a GPU, each check is one.
            checking = np.maximum(moments.during_ops(_CHECKS), syncs.clip(0, 1)) * moments.during_phase("backward")
            moments.move(self.name, np.maximum(checking, moments.in_code(_saves_traceback)), "on_cpu", "unmeasured")

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        if inputs.device and _do_launches_block(inputs.device):
            steps.measures["launches_block"] = np.ones(len(steps))
            # Without it, the host's work would overlap the kernels.
            steps.move(self.name, steps.measure("kernel_us"), "on_cpu", "unmeasured")

    def caveats(self, run: Run, coverage: Coverage, inputs: Inputs) -> Iterator[str]:
        for setting in _UNTIMED.keys() & inputs.profile.settings.items():
            yield f"{_UNTIMED[setting]} is on. It slows a job, by an amount that is not measured here."

    def describe(self, facts: Facts) -> Words:
        if facts.of("launches_block") > 0:
            advice = "Unset CUDA_LAUNCH_BLOCKING, or HIP_LAUNCH_BLOCKING and AMD_SERIALIZE_KERNEL."
            return Words("Each launch waits for its kernel to end", [], advice)
        evidence = ["It saves a traceback for each op, and checks each gradient for NaN."]
        return Words(
            "Autograd's anomaly detection is on", evidence, "Remove set_detect_anomaly(True) or detect_anomaly()."
        )


def _saves_traceback(place: Place) -> bool:
    return place.function == "format_stack" and place.file.endswith("traceback.py")


def _do_launches_block(device: Activity) -> bool:
    timeline = device.timeline
    is_launch = np.append(timeline.calls.named(device.names, LAUNCH.match), False)[timeline.launches]
    kernels, calls = timeline.work[is_launch], timeline.calls[timeline.launches[is_launch]]
    waited = kernels.durs[calls.ends >= kernels.ends].sum()
    return len(kernels) >= _FEWEST_KERNELS and bool(waited > _NEARLY_ALL * kernels.durs.sum())


CAUSE = DebugMode()
