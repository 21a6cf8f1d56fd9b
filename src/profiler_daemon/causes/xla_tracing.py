"""PyTorch/XLA traced the step's ops into a graph."""

import numpy as np

from profiler_daemon.analysis.step_totals import Totals
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.causes import xla_compile
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts

_WAITS = (xla_compile.CAUSE.name, "device")  # torch_xla times an op's wait for these as tracing too.


class XlaTracing(Cause):
    name, title, colour = "xla_tracing", "XLA tracing", "#e58fc0"
    steady_share, is_in_healthy_steps = 0.3, True
    op_parts = _WAITS

    def claim_totals(self, totals: Totals) -> None:
        tracing = (totals["xla_tracing_us"] - totals["xla_compile_us"]) * totals.running
        totals.steps.move(self.name, tracing - totals.steps.part("device"), "on_cpu")

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        if (ops := inputs.ops) and "lazy_tracing_us" in ops.slices.columns:
            own = ops.own(np.nan_to_num(ops.slices.column("lazy_tracing_us")))
            waited = ops.own(np.sum([ops.time(name) for name in _WAITS], axis=0))
            steps.move(self.name, ops.by_step(own - np.minimum(waited, own)), "on_cpu", "unmeasured")

    def describe(self, facts: Facts) -> Words:
        advice = "Compile the step with torch.compile or torch_xla.compile, so that it is traced once."
        return Words("XLA's lazy tracing", [], advice)


CAUSE = XlaTracing()
