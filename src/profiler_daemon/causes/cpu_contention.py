"""The thread waited for a CPU that something else held."""

import numpy as np

from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.profile import RUNNABLE_SERIES
from profiler_daemon.analysis.steps import RUNNABLE, Steps
from profiler_daemon.analysis.wording import duration, listed
from profiler_daemon.causes.cause import Cause, Inputs, Shown, Words
from profiler_daemon.causes.facts import Facts, sentence


class CpuContention(Cause):
    name, title, colour = "cpu_contention", "Waiting for a CPU", "#ee8a24"
    steady_share = 0.22
    least_alone_us = 150_000  # Even an idle machine takes a CPU away now and then.
    is_noisy = True
    op_parts = place_parts = (RUNNABLE,)
    columns = {"children_cpu_us": "children_cpu_us"}
    series = (Shown(RUNNABLE_SERIES), Shown("host_pressure_seconds", "cpu"))

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        steps.move(self.name, steps.part(RUNNABLE), RUNNABLE)
        return inputs.hits_of(RUNNABLE)

    def describe(self, facts: Facts) -> Words:
        own = f"({facts.run.identity.pid})"
        names = ["the job's own threads" if name.endswith(own) else name for name in facts.witnesses("held_by")]
        holders = sentence("The CPU was held by {}.", listed(names))
        used = np.fmax(facts.of("children_cpu_us"), facts.of("workers_cpu_us"))
        is_busy = used >= facts.extra and not holders
        children = f"The job's own children used {duration(used)} of CPU a step." if is_busy else ""
        return Words(
            "Waiting for a CPU that something else held",
            [holders, children, facts.interrupted()],
            "Move the other work, pin the job to cores of its own, or use fewer threads and workers.",
        )


CAUSE = CpuContention()
