"""The stepping thread slept in a call of the job's own: on a socket, a pipe, a lock, a child or a timer."""

import re
from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.code import RUNNING
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.pooled import Pooled
from profiler_daemon.analysis.profile import Coverage
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.sampled_phases import is_loading
from profiler_daemon.analysis.step_code import StepCode
from profiler_daemon.analysis.step_totals import has_pool
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.analysis.witnesses import Witness
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Mask
from profiler_daemon.places import Place
from profiler_daemon.records import STACK_STATES

_ASLEEP, _ASLEEP_ON = "asleep_in_calls_us", "asleep_on"
# It waits there for a device, for other ranks, for autograd's thread or for the profiler.
_OF_TRAINING = re.compile(
    r"(^|/)(torch/(distributed|autograd|cuda|profiler|utils/data|nn/parallel)|torch_xla|profiler_daemon)/"
)
_OFF_THREAD = "Do it from another thread, or less often."
_WORDS = {
    "socket": ("Waiting on a socket", "Send or fetch from another thread, or less often."),
    "poll": ("Waiting on a socket or a pipe", "Send or fetch from another thread, or less often."),
    "pipe": ("Waiting on a pipe", "Have its other end keep up, or use it from another thread."),
    "lock": (
        "Waiting for a lock, a queue or a thread",
        "Do not wait for that thread in each step, or make its work quicker.",
    ),
    "sleep": ("Sleeping", "Remove the sleep, or poll from another thread."),
    "child": ("Waiting for a child process", "Start it without waiting for it, or less often."),
    "disk": ("Waiting for a file system", _OFF_THREAD),
    "stopped": ("Stopped by a signal or a debugger", "Look for what sends it SIGSTOP, or attaches to it."),
}


class BlockingCall(Cause):
    name, title, colour = "blocking_call", "Asleep in a call", "#e64980"
    steady_share = 0.15
    place_parts = (_ASLEEP,)

    def claim_moments(self, moments: Moments) -> None:
        if (own := moments.traced.code).code:
            moments.measure(_ASLEEP, moments.in_samples(_in_own_calls(own)) * (1 - moments.computing), "blocked")

    def claim_samples(self, pooled: Pooled) -> None:
        stacks, code = pooled.stacks, pooled.code
        chosen = (
            ~pooled.is_running
            & ~code.is_in_framework[stacks.stacks]
            & (stacks.stacks >= 0)
            & ~pooled.through(is_loading)
        )
        if has_pool(pooled.steps):  # An op that the user calls waits on a lock for its threads.
            chosen &= (stacks.states != STACK_STATES.index("lock")) | code.below_own(lambda _: True)[stacks.stacks]
        pooled.measure(_ASLEEP, chosen)
        for state in np.unique(stacks.states[chosen]).tolist():
            pooled.witnesses.append(
                Witness(_ASLEEP_ON, STACK_STATES[state], pooled.time(chosen & (stacks.states == state)))
            )

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        """After the causes that know more of a sleep."""
        if not steps.has_unseen_device:
            steps.move(self.name, steps.measure(_ASLEEP), "blocked")
        if not inputs.traced or not (own := inputs.traced.code).code:
            return
        times, states = (each[_in_own_calls(own)] for each in (own.samples.times, own.samples.states))
        for state in np.unique(states).tolist():
            inputs.witnesses.append(Witness(_ASLEEP_ON, STACK_STATES[state], own.time(times[states == state])))

    def claim_device(self, steps: Steps, inputs: Inputs) -> None:
        """A sleep during which the device worked may be a wait for it, so only what that has left counts."""
        if steps.has_unseen_device:
            steps.move(self.name, steps.measure(_ASLEEP), "blocked")

    def caveats(self, run: Run, coverage: Coverage, inputs: Inputs) -> Iterator[str]:
        share = run.steps.part("blocked").sum() / max(run.steps.durs.sum(), 1e-9)
        if not inputs.profile.stacks and "stacks" not in coverage.unavailable and share >= self.steady_share:
            yield (
                f"No stacks were sampled, so nothing says in which call the thread slept for {share:.0%} of the time. "
                "`run`, `trace` and `profile` sample them, unless --stack-rate is 0."
            )

    def describe(self, facts: Facts) -> Words:
        title, advice = _WORDS.get(next(iter(facts.witnesses(_ASLEEP_ON)), ""), ("Asleep", _OFF_THREAD))
        return Words(title + facts.at(), [facts.leaf()], advice)


def _in_own_calls(own: StepCode) -> Mask:
    assert own.code is not None
    is_asleep = ~np.isin(own.samples.states, (RUNNING, STACK_STATES.index("gil")))
    return is_asleep & ~own.code.below_own(_is_of_training)[own.samples.stacks]


def _is_of_training(place: Place) -> bool:
    return bool(_OF_TRAINING.search(place.file))


CAUSE = BlockingCall()
