"""The job's threads or workers queued for the few CPUs that they are pinned to, while others were idle."""

import numpy as np

from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.profile import Profile, Role
from profiler_daemon.analysis.steps import RUNNABLE, Steps
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.wording import counted_noun, ranges
from profiler_daemon.causes.cause import Inputs, Words
from profiler_daemon.causes.cpu_contention import OWN_QUEUE
from profiler_daemon.causes.facts import Facts
from profiler_daemon.causes.workers import WorkerCause, worker_places
from profiler_daemon.formats.stacks import Process

_LEAST_IDLE = 0.2  # Cores, among those that its cgroup may use.


class CpuAffinity(WorkerCause):
    name, title, colour = "cpu_affinity", "Pinned to too few CPUs", "#ffb8a0"
    steady_share = 0.15
    place_parts = (RUNNABLE,)
    columns = {name: name for name in ("pinned_workers", "pinned_cpus", "idle_cpus")}

    def claim_moments(self, moments: Moments) -> None:
        if _crowded_workers(moments.traced.profile):
            workers = moments.workers
            moments.move(self.name, moments.awaiting_workers * workers.runnable * workers.on_cpu, "blocked")

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        profile = inputs.profile
        own = [each for each in _pinned(profile) if each.pid == profile.identity.pid]
        for_workers = steps.part(self.name).sum()
        if own:
            steps.move(self.name, steps.part(RUNNABLE) * (steps.measure("own_queue_share") >= OWN_QUEUE), RUNNABLE)
        workers = _crowded_workers(profile) if 2 * for_workers >= steps.part(self.name).sum() else []
        for each in (workers or own)[:1]:
            figures = {"pinned_workers": len(workers), "pinned_cpus": len(each.cpus), "idle_cpus": each.idle_elsewhere}
            steps.measures |= {name: np.full(len(steps), float(value)) for name, value in figures.items()}
            inputs.remarks[self.name] = f"CPU{'s' * (len(each.cpus) > 1)} {ranges(each.cpus)}"

    def places(self, inputs: Inputs) -> Tally[Site] | None:
        return worker_places(inputs, is_running=True) if _crowded_workers(inputs.profile) else super().places(inputs)

    def describe(self, facts: Facts) -> Words:
        cpus = facts.run.remarks.get(self.name) or counted_noun(facts.of("pinned_cpus"), "CPU")
        workers = facts.of("pinned_workers")
        who = counted_noun(workers, "DataLoader worker") if workers > 0 else "The job's threads"
        pin = "worker_init_fn, taskset or OMP_PROC_BIND" if workers > 0 else "taskset, numactl or srun's --cpu-bind"
        return Words(
            f"{who} share {cpus}, while {facts.of('idle_cpus'):.1f} other CPUs are idle",
            [f"The work is{facts.at()}." * bool(facts.where)],
            f"Widen their CPU affinity, which {pin} may have set.",
        )


def _pinned(profile: Profile) -> list[Process]:
    processes = profile.stacks.processes if profile.stacks else []
    return [each for each in processes if each.cpus and each.idle_elsewhere >= _LEAST_IDLE]


def _crowded_workers(profile: Profile) -> list[Process]:
    """The largest set of workers that have the same CPUs, if they outnumber those."""
    pids = {each.pid for each in profile.owners if each.role is Role.DATALOADER_WORKER}
    sets: dict[tuple[int, ...], list[Process]] = {}
    for each in _pinned(profile):
        if each.pid in pids:
            sets.setdefault(tuple(each.cpus), []).append(each)
    return max((each for cpus, each in sets.items() if len(each) > len(cpus)), key=len, default=[])


CAUSE = CpuAffinity()
