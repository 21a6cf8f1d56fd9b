"""The stepping thread waited for Python's GIL. Its place is the code of the thread that held it."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.code import RUNNING, Samples, Site
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.pooled import Pooled
from profiler_daemon.analysis.profile import Coverage
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.sampled import nearest
from profiler_daemon.analysis.step_code import StepCode
from profiler_daemon.analysis.steps import Steps, excess
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.witnesses import Witness
from profiler_daemon.analysis.wording import listed
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Ints, Mask
from profiler_daemon.jobs import OTHER_THREAD
from profiler_daemon.records import STACK_STATES

_WAITING = STACK_STATES.index("gil")
_HELD_BY = "gil_held_by"


class GilContention(Cause):
    name, title, colour = "gil_contention", "Waiting for the GIL", "#c2255c"
    steady_share = 0.12

    def claim_moments(self, moments: Moments) -> None:
        if (own := moments.traced.code).code:
            _, holders, waits = _holders(own)
            is_ours = np.append(own.code.is_ours, False)[holders]
            moments.move(self.name, moments.in_samples(waits & ~is_ours), "blocked")

    def claim_samples(self, pooled: Pooled) -> None:
        pooled.move(self.name, pooled.stacks.states == _WAITING)
        pooled.place(self.name, pooled.stacks.holds_gil & (pooled.stacks.threads == OTHER_THREAD))

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        if inputs.traced and (own := inputs.traced.code).code:
            _, holders, waits = _holders(own)
            # Short waits slip between samples. In a step whose sleeping samples all waited for it, so did the rest.
            times, is_asleep = own.samples.times, own.samples.states != RUNNING
            is_all = (steps.part(self.name) > 0) & (own.time(times[is_asleep & ~waits]) == 0)
            steps.move(self.name, excess(steps.part("blocked"), inputs.usual) * is_all, "blocked")
            for thread in np.unique(holders[waits & (holders >= 0)]).tolist():
                _, tid, name = own.code.stacks.names[thread]
                inputs.witnesses.append(
                    Witness(_HELD_BY, name or str(tid), own.time(own.samples.times[waits & (holders == thread)]))
                )

    def places(self, inputs: Inputs) -> Tally[Site] | None:
        if not inputs.traced or not (own := inputs.traced.code).code:
            return super().places(inputs)
        theirs, _, waits = _holders(own)
        return own.tally(theirs, waits)

    def caveats(self, run: Run, coverage: Coverage, inputs: Inputs) -> Iterator[str]:
        if why := coverage.unavailable.get("stacks.gil"):
            yield f"A wait for the GIL cannot be told from one for another lock: {why}"

    def describe(self, facts: Facts) -> Words:
        names = facts.witnesses(_HELD_BY)
        holder = f"the thread{'s' * (len(names) > 1)} {listed(names)}" if names else "another thread"
        advice = "Move that work to another process, or into code that releases the GIL."
        return Words(f"Waiting for the GIL, which {holder} held{facts.at()}", [facts.leaf()], advice)


def _holders(own: StepCode) -> tuple[Samples, Ints, Mask]:
    """For each of the stepping thread's samples: the holder's sample and its thread, or -1; and whether it waited."""
    assert own.code is not None
    stacks = own.code.stacks
    is_sibling = np.array([pid == stacks.names[own.thread][0] for pid, _, _ in stacks.names])[stacks.threads]
    theirs, threads = own.code.samples(stacks.holds_gil & is_sibling & (stacks.threads != own.thread))
    found = nearest(theirs.times, own.samples.times, own.interval)
    held = own.samples._replace(stacks=np.append(theirs.stacks, -1)[found])
    return held, np.append(threads, -1)[found], own.samples.states == _WAITING


CAUSE = GilContention()
