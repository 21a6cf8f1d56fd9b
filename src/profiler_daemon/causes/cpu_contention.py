"""The thread waited for a CPU that something else held."""

import numpy as np

from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.profile import RUNNABLE_SERIES, Profile
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.states import total_time
from profiler_daemon.analysis.steps import RUNNABLE, Steps
from profiler_daemon.analysis.traced import Traced
from profiler_daemon.analysis.wording import counted_noun, duration, listed
from profiler_daemon.causes.cause import Cause, Inputs, Shown, Words
from profiler_daemon.causes.facts import Facts, sentence
from profiler_daemon.formats.arrays import Floats

OWN_QUEUE = 0.7  # Of its CPUs' time while the stepping thread waited: what the job itself used.
_MUCH_SPINNING = 0.25


class CpuContention(Cause):
    name, title, colour = "cpu_contention", "Waiting for a CPU", "#ee8a24"
    is_of_neighbours = True
    steady_share = 0.22
    least_alone_us = 150_000  # Even an idle machine takes a CPU away now and then.
    is_noisy, is_of_the_code = True, False
    op_parts = place_parts = (RUNNABLE,)
    columns = {name: name for name in ("children_cpu_us", "own_queue_share", "torch_threads", "cpus", "spinning_share")}
    series = (Shown(RUNNABLE_SERIES), Shown("host_pressure_seconds", "cpu"))

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        profile, traced = inputs.profile, inputs.traced
        own = [each for each in profile.stacks.processes if each.pid == profile.identity.pid] if profile.stacks else []
        cpus, threads = len(own[0].cpus) if own else _setting(profile, "cpus"), _setting(profile, "threads")
        steps.measures |= {
            "cpus": np.full(len(steps), cpus or np.nan),
            "torch_threads": np.full(len(steps), threads or np.nan),
        }
        if traced and traced.native:
            steps.measures["spinning_share"] = traced.native.spinning_share(traced.steps)
        if traced and cpus:
            steps.measures["own_queue_share"] = _own_queue(traced, cpus)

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
        cpus, threads, own_share, spinning = map(
            facts.of, ("cpus", "torch_threads", "own_queue_share", "spinning_share")
        )
        spins = f"{spinning:.0%} of its ops' CPU time was OpenMP's spinning." if spinning >= _MUCH_SPINNING else ""
        if threads > cpus and not own_share < OWN_QUEUE / 3:
            many = f"torch has {threads:.0f} threads for {counted_noun(cpus, 'CPU')}."
            advice = f"Set OMP_NUM_THREADS={cpus:.0f}, and give torch.set_num_threads no more."
            return Words(
                "Waiting for a CPU that the job's own threads held", [many, spins, facts.interrupted()], advice
            )
        if own_share >= OWN_QUEUE:
            advice = (
                "Lower OMP_NUM_THREADS, to leave cores for its workers."
                if threads > 1
                else "Use fewer workers, or more cores."
            )
            return Words(
                "Waiting for a CPU that the job's own threads and children held",
                [holders, children, spins, facts.interrupted()],
                advice,
            )
        advice = "Move the other work, or pin the job to cores of its own."
        if np.isnan(own_share):
            advice = "Move the other work, pin the job to cores of its own, or use fewer threads and workers."
        return Words(
            "Waiting for a CPU that something else held", [holders, children, spins, facts.interrupted()], advice
        )


def _setting(profile: Profile, name: str) -> int:
    text = profile.settings.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 9 else 0


def _own_queue(traced: Traced, cpus: int) -> Floats:
    """While the stepping thread waited in each step: how much of its CPUs the job's own threads and children used."""
    profile, own = traced.profile, traced.profile.states_of(traced.pid, traced.tid)
    waits = Slices.joined(
        [Slices.between(each.knots[:-1], each.knots[1:])[each.shares().runnable > 0.5] for each in own]
    )
    used = total_time((each.states for each in profile.threads), "on_cpu", waits.starts, waits.ends)
    whole = traced.steps.sums(waits.starts, waits.durs) * cpus
    return np.where(whole > 0, np.minimum(traced.steps.sums(waits.starts, used) / np.maximum(whole, 1e-9), 1), np.nan)


CAUSE = CpuContention()
