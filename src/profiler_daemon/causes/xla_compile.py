"""PyTorch/XLA compiled a graph."""

import numpy as np

from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.step_totals import Totals
from profiler_daemon.analysis.steps import LOADING, Steps, excess
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts, sentence

_MOST_LOWERING = 0.5  # Of the compilation's time.


class XlaCompile(Cause):
    name, title, colour = "xla_compile", "XLA compilation", "#b5368c"
    steady_share = 0.1
    columns = {"xla_recompiles": "xla_recompiles"}

    def claim_moments(self, moments: Moments) -> None:
        moments.move(self.name, moments.during("xla_compile"), "on_cpu", "blocked", "unmeasured")

    def claim_totals(self, totals: Totals) -> None:
        sources = ("blocked", LOADING, "device", "on_cpu", "unmeasured")  # The thread usually sleeps meanwhile.
        totals.steps.move(self.name, totals["xla_compile_us"] * totals.running, *sources)
        totals.steps.measures["xla_recompiles"] = totals["xla_recompiles"]

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        """torch_xla's timer leaves out the lowering of the graph, which the stepping thread does first."""
        if self.name in steps.parts:
            lowering = np.minimum(excess(steps.part("on_cpu"), inputs.usual), _MOST_LOWERING * steps.part(self.name))
            steps.move(self.name, lowering, "on_cpu")

    def describe(self, facts: Facts) -> Words:
        count = sentence("Compilations a step: {}.", facts.compared("xla_recompiles", lambda value: f"{value:.2g}"))
        advice = "Pad inputs to a few fixed shapes, and keep scalars in tensors."
        return Words("XLA compiled a new graph", [count], advice)


CAUSE = XlaCompile()
