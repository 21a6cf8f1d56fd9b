"""The step waited for a batch, and nothing shows what the loader did meanwhile."""

import numpy as np

from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts

_NO_WORKERS = "enumerate(DataLoader)#_SingleProcess"


class DataLoader(Cause):
    name, title, colour = "dataloader", "Waiting for data", "#8ccb8a"
    steady_share, is_in_healthy_steps = 0.2, True
    op_parts = (name,)
    columns = {"batches_without_workers": "batches_without_workers"}

    def claim_moments(self, moments: Moments) -> None:
        moments.move(self.name, moments.awaiting_workers, "unmeasured")

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        if ops := inputs.ops:
            steps.measures["batches_without_workers"] = ops.by_step(
                np.ones(len(ops.slices)), ops.starting_with(_NO_WORKERS)
            )
        return inputs.hits_of(self.name)

    def describe(self, facts: Facts) -> Words:
        title = "The GPU waited for data" if facts.run.steps.has_kernels else "Waiting for data"
        if facts.of("batches_without_workers") > 0:
            evidence = ["The DataLoader has no workers, so the training thread prepared each batch.", facts.mostly_at()]
            return Words(title, evidence, "Set num_workers.")
        return Words(
            title,
            ["Nothing says whether the DataLoader's workers computed or waited."],
            "Raise num_workers or prefetch_factor. A trace from profiler_daemon.profile shows what the workers do.",
        )


CAUSE = DataLoader()
