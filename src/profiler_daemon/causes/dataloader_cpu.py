"""The step waited for a batch while a DataLoader's worker, or the stepping thread itself, computed it."""

import numpy as np

from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.profile import ON_CPU_SERIES, Role
from profiler_daemon.analysis.step_totals import Totals
from profiler_daemon.analysis.steps import LOADING, Steps
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.wording import duration
from profiler_daemon.causes.cause import Inputs, Shown, Words
from profiler_daemon.causes.facts import Facts, sentence
from profiler_daemon.causes.workers import WorkerCause, worker_places
from profiler_daemon.formats.arrays import Floats


class DataLoaderCpu(WorkerCause):
    name, title, colour = "dataloader_cpu", "DataLoader computing", "#3f9c45"
    steady_share, is_in_healthy_steps = 0.2, True
    op_parts = (name,)
    series = (Shown(ON_CPU_SERIES, role=Role.DATALOADER_WORKER),)

    def claim_moments(self, moments: Moments) -> None:
        moments.move(self.name, moments.loading, "on_cpu")
        moments.move(self.name, moments.awaiting_workers * moments.workers.on_cpu, "blocked")

    def claim_totals(self, totals: Totals) -> None:
        steps, workers_cpu = totals.steps, totals.steps.measure("workers_cpu_us")
        by_itself = (totals["data_us"] - steps.part(LOADING)) * totals.running * ~(workers_cpu > 0)
        steps.move(self.name, by_itself, "on_cpu")
        steps.move(self.name, steps.part(LOADING) * _busy_share(steps, workers_cpu), LOADING)

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        return inputs.hits_of(self.name)

    def places(self, inputs: Inputs) -> Tally[Site] | None:
        return worker_places(inputs, is_running=True) or super().places(inputs)

    def describe(self, facts: Facts) -> Words:
        if facts.of("batches_without_workers") > 0 or not facts.of("workers_cpu_us") >= facts.extra / 4:
            evidence = ["The training thread prepared the batches itself.", facts.mostly_in() * (not facts.where)]
            return Words(f"Loading data{facts.at()}", evidence, "Set num_workers, to prepare them beside the training.")
        return Words(
            "Waiting for DataLoader workers that were computing",
            [sentence("Their time on CPU a step: {}.", facts.compared("workers_cpu_us", duration))],
            _advice(facts),
        )


def _advice(facts: Facts) -> str:
    if np.isnan(cpus := facts.of("cpus")):
        return "Add workers if there are free cores, or make the preprocessing cheaper."
    if facts.of("workers") + 1 < cpus:
        return f"Raise num_workers: the job has {cpus:.0f} CPUs."
    return "Make the preprocessing cheaper, or do it once beforehand: more workers would find no free CPU."


def _busy_share(steps: Steps, workers_cpu: Floats) -> Floats:
    """Workers run ahead of the steps, so a step's neighbours count too."""
    nearby = np.ones(3)
    used, passed = (np.convolve(each, nearby)[1:-1] for each in (np.nan_to_num(workers_cpu), steps.durs))
    share = used / np.maximum(passed, 1)
    return np.where(share > 0.8, 1, share)


CAUSE = DataLoaderCpu()
