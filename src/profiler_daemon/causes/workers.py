"""What the causes share that blame a DataLoader's workers."""

import numpy as np

from profiler_daemon.analysis.code import RUNNING, Site
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.causes.cause import Cause, Inputs
from profiler_daemon.formats.arrays import Ints, Mask
from profiler_daemon.places import FETCHING_FILE, Place


class WorkerCause(Cause):
    def joins(self, steps: Steps, before: Ints, after: Ints) -> Mask:
        """N workers hand over N batches at once."""
        return after - before <= steps.measure("workers")[before]


def _is_fetching(place: Place) -> bool:
    return place.file.endswith(FETCHING_FILE)


def worker_places(inputs: Inputs, is_running: bool) -> Tally[Site] | None:
    """Of their samples while they made a batch: those on a CPU, or those asleep. None if no worker was sampled."""
    if pooled := inputs.pooled:  # The stepping thread makes the batches of a loader that has no workers.
        chosen = pooled.through(_is_fetching) & (pooled.is_running == is_running)
        return pooled.tally(chosen) if chosen.any() else None
    if not inputs.traced or not (code := (own := inputs.traced.code).code):
        return None
    stacks, pids = code.stacks, code.worker_pids()
    of_workers = np.array([pid in pids for pid, _, _ in stacks.names], bool)[stacks.threads]
    is_fetching = code.through(_is_fetching)[stacks.stacks]
    samples, _ = code.samples(of_workers & is_fetching & ((stacks.states == RUNNING) == is_running))
    return own.tally(samples, np.ones(len(samples.times), bool)) if len(samples.times) else None
