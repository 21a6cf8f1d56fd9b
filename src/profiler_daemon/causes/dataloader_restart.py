"""A DataLoader stopped its workers and started new ones, as it does for each epoch by default."""

import numpy as np

from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.profile import Role
from profiler_daemon.analysis.steps import Steps, excess
from profiler_daemon.analysis.traced import Traced
from profiler_daemon.analysis.wording import counted_noun
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.causes.op_faults import MAX_FAULT_US
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.places import Place

_STARTING_OR_STOPPING = ("_get_iterator", "_shutdown_workers")
_LONGEST_LEAD_US = 1e6  # From a worker's start until its first batch is asked for.
_LATE_US = 1000  # A worker that is first seen this long after its job was started meanwhile.


class DataLoaderRestart(Cause):
    name, title, colour = "dataloader_restart", "Restarting workers", "#74b816"
    steady_share = 0.15
    columns = {"workers_started": "workers_started"}

    def claim_moments(self, moments: Moments) -> None:
        if not len(births := _births(moments.traced)):
            return
        batches = moments.batches
        following = np.searchsorted(batches.ends, births)
        first = batches[following[is_followed := following < len(batches)]]
        first = first[first.starts - births[is_followed] < _LONGEST_LEAD_US]
        share = np.maximum(moments.grid.within(first), moments.in_code(_is_restarting))
        moments.move(self.name, share, "on_cpu", "blocked", "unmeasured")

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        if inputs.traced:
            steps.measures["workers_started"] = inputs.traced.steps.sums(_births(inputs.traced))

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        """After a fork, the job's first write to each of its pages is a fault."""
        started = steps.measure("workers_started") > 0
        if not started.any():
            return
        is_after_fork = started | np.append(False, started[:-1])
        faults = np.nan_to_num(excess(steps.measure("faults"), inputs.usual)).clip(0) * is_after_fork
        steps.move(self.name, np.minimum(excess(steps.part("on_cpu"), inputs.usual), faults * MAX_FAULT_US), "on_cpu")
        steps.explain_faults(faults)

    def describe(self, facts: Facts) -> Words:
        started = f"It started {counted_noun(facts.of('workers_started'), 'worker')}, and waited for the first batch."
        return Words(
            f"The DataLoader's workers were started again{facts.at()}", [started], "Set persistent_workers=True."
        )


def _is_restarting(place: Place) -> bool:
    return place.function in _STARTING_OR_STOPPING and place.file.endswith("utils/data/dataloader.py")


def _births(traced: Traced) -> Floats:
    """When workers started. The kernel says it exactly, and the reader of stacks within 50 ms."""
    profile, found = traced.profile, {}
    if (code := traced.code.code) and code.stacks.births:
        workers = code.worker_pids()
        found = {pid: time for pid, time in code.stacks.births.items() if pid in workers}
    since = min((each.states.knots[0] for each in profile.threads_of(Role.JOB) if len(each.states)), default=np.inf)
    for each in profile.threads_of(Role.DATALOADER_WORKER):
        if each.is_main and each.owner.pid and len(each.states) and each.states.knots[0] > since + _LATE_US:
            found[each.owner.pid] = each.states.knots[0]
    return np.array(sorted(found.values()))


CAUSE = DataLoaderRestart()
