"""The model ran and was not trained."""

import dataclasses

import numpy as np

from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.phases import EVALUATING
from profiler_daemon.analysis.pooled import Pooled
from profiler_daemon.analysis.sampled_phases import evaluating
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Floats


class Evaluation(Cause):
    name, title, colour = "evaluation", "Evaluation", "#66d9e8"
    steady_share, is_in_healthy_steps = 0.2, True
    is_on_cpu = True

    def claim_moments(self, moments: Moments) -> None:
        moments.move(self.name, moments.during_phase(EVALUATING), "on_cpu", "blocked", "unmeasured")

    def claim_samples(self, pooled: Pooled) -> None:
        pooled.move(self.name, evaluating(pooled))

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        if (traced := inputs.traced) and traced.device and len(traced.phases.get(EVALUATING, ())):
            cover, before = traced.phase_cover(EVALUATING), steps.part(self.name)
            spans = Slices.between(cover.starts, cover.ends)
            busy = traced.steps.sums(
                spans.starts + spans.durs / 2, traced.device.timeline.busy.time(spans.starts, spans.ends)
            )
            steps.move(self.name, busy, "device")
            steps.measures["evaluation_kernels_us"] = steps.part(self.name) - before

    def idle_time(self, steps: Steps) -> Floats:
        return steps.part(self.name) - np.nan_to_num(steps.measure("evaluation_kernels_us"))

    def places(self, inputs: Inputs) -> Tally[Site] | None:
        """Where the model was called, and not where in the model the time went."""
        if inputs.pooled and (found := inputs.places.get(self.name)):
            return dataclasses.replace(found, indices=inputs.pooled.code.outside_models()[found.indices])
        if not (traced := inputs.traced) or not (own := traced.code).code or EVALUATING not in traced.phases:
            return super().places(inputs)
        found = own.tally(own.samples, traced.phases[EVALUATING].holding(own.samples.times) >= 0)
        return dataclasses.replace(found, indices=own.code.outside_models()[found.indices])

    def describe(self, facts: Facts) -> Words:
        return Words(
            f"Running the model without training it{facts.at()}", [], "Evaluate less often, or on fewer samples."
        )


CAUSE = Evaluation()
