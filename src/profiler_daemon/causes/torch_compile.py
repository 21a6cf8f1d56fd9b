"""torch.compile compiled a graph."""

import re

from profiler_daemon.analysis.moments import Moments
from profiler_daemon.causes.cause import Cause, Words
from profiler_daemon.causes.facts import Facts

_COMPILING = re.compile(r".* \(dynamo_timed\)$")


class TorchCompile(Cause):
    name, title, colour = "torch_compile", "torch.compile compiling", "#5b3a8c"
    steady_share = 0.1

    def claim_moments(self, moments: Moments) -> None:
        moments.move(self.name, moments.during_ops(_COMPILING), "on_cpu", "blocked", "unmeasured")

    def describe(self, facts: Facts) -> Words:
        advice = "Run with TORCH_LOGS=recompiles to see why. Pad inputs to a few fixed shapes, or pass dynamic=True."
        return Words("torch.compile compiled a new graph", [], advice)


CAUSE = TorchCompile()
