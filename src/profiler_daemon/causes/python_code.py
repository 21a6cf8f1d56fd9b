"""The job's own Python ran, outside any op.

A healthy model spends time between its ops too, in torch's Python and in its own `forward`. That comes in stretches of
microseconds, so in those places only longer stretches count.
"""

import re

import numpy as np

from profiler_daemon.analysis.code import RUNNING
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.pooled import Pooled
from profiler_daemon.analysis.sampled_phases import is_in_module, is_loading
from profiler_daemon.analysis.step_marks import WHOLE_TRACE
from profiler_daemon.analysis.steps import IN_PYTHON, Steps
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Floats

_LEAST_IN_A_PASS_US, _LEAST_IN_A_FRAMEWORK_US = 500, 5000
_NOT_PYTHONS = re.compile(
    r"(^|/)(torch/(autograd|profiler|_dynamo|_inductor|cuda|distributed|jit)|torch_xla|profiler_daemon)/"
)


def explain_python(steps: Steps, time: Floats) -> None:
    """For a cause whose time holds some that samples show as Python, so that it is not claimed twice."""
    if IN_PYTHON in steps.measures:
        steps.measures[IN_PYTHON] = (steps.measures[IN_PYTHON] - np.nan_to_num(time)).clip(0)


class PythonCode(Cause):
    name, title, colour = "python_code", "Python code", "#c9a66b"
    steady_share, is_in_healthy_steps = 0.2, True
    is_on_cpu = True
    place_parts = (IN_PYTHON,)

    def claim_moments(self, moments: Moments) -> None:
        traced = moments.traced
        # With no op to go by, a call into torch looks like any other.
        if not (code := traced.code.code) or not (traced.has_ops or traced.marked.source != WHOLE_TRACE):
            return
        samples, lengths = traced.code.samples, moments.time_between_ops()
        is_python = (samples.states == RUNNING) & ~code.below_own(lambda place: _NOT_PYTHONS.search(place.file))[
            samples.stacks
        ]
        is_direct = ~code.is_in_framework[samples.stacks]
        in_a_pass = (
            moments.during_phase("forward") + moments.during_phase("backward") + moments.during_phase("optimizer")
        )
        direct = moments.in_samples(is_python & is_direct) * ((in_a_pass == 0) | (lengths >= _LEAST_IN_A_PASS_US))
        others = moments.in_samples(is_python & ~is_direct) * (lengths >= _LEAST_IN_A_FRAMEWORK_US)
        moments.measure(IN_PYTHON, (direct + others) * (lengths > 0), "on_cpu")

    def claim_samples(self, pooled: Pooled) -> None:
        """With no ops to go by, the GIL tells: an op releases it."""
        is_own = ~pooled.code.is_in_framework[pooled.stacks.stacks] & (pooled.stacks.stacks >= 0)
        is_outside = ~pooled.through(lambda place: is_in_module(place) or is_loading(place))
        pooled.measure(IN_PYTHON, pooled.is_running & pooled.stacks.holds_gil & is_own & is_outside)
        explain_python(pooled.steps, pooled.totals.column("gc_us"))

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        """After the causes that say why code was slow."""
        steps.move(self.name, steps.measure(IN_PYTHON), "on_cpu")

    def describe(self, facts: Facts) -> Words:
        advice = "Use tensor ops for it, do it less often, or move it to another process."
        if facts.growth():
            advice = "Do only the new part each time, such as appending to a file, and keep no growing list."
        return Words(f"Python code{facts.at()}", [facts.leaf()], advice)


CAUSE = PythonCode()
