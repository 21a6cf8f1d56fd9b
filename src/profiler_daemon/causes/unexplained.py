"""Steps were slow, and no cause accounts for it."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.profile import Coverage
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import Steps, level
from profiler_daemon.analysis.wording import duration, listed
from profiler_daemon.causes.cases import Case, Comparison, without_slight
from profiler_daemon.causes.cause import WORTH_SAYING, Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts, sentence
from profiler_daemon.formats.arrays import Floats

_RUNNING = ("on_cpu", "unmeasured")
_WAITS = ("blocked", "collective", "device", "device_queued")
# Of a usual step. A shared machine's speed can halve, so plain time on CPU must grow by more than that.
_LEAST_WAIT, _LEAST_RUNNING, _LEAST_STEADY_SLEEP = 0.35, 1.5, 0.15

SEE_STACKS = "Look at it in Perfetto, where a trace with stacks shows the Python call."
_BY_PART = {
    "on_cpu": (
        "The thread was on CPU for longer.",
        "Compare a slow step with a usual one in Perfetto, where a trace with stacks shows the Python calls.",
    ),
    "blocked": ("The thread slept for longer.", SEE_STACKS),
    "collective": (
        "The time went in collectives.",
        "Unless the report has all ranks already, give them together: it then looks for the one that they wait for.",
    ),
    "device": ("The device had work for longer.", "Compare the kernels of a slow step with a usual one's."),
    "device_queued": ("Work was queued, and the GPU ran none.", "Look for another process that uses the same GPU."),
    "unmeasured": ("Nothing says what the thread did.", "Take the trace with profiler_daemon.profile."),
}
_HOW = {
    "on_cpu": "on CPU",
    "blocked": "asleep",
    "collective": "in collectives",
    "device": "on the device",
    "device_queued": "queued on the GPU",
    "unmeasured": "not measured",
}
_LEAST_NAMED = 0.15  # Of the unexplained time, for one way in which it went.


class Unexplained(Cause):
    name, title, colour = "unexplained", "Unexplained", "#1b2a78"
    is_part, is_noisy = False, True
    held_in = ("blocked", "on_cpu", "collective", "device", "device_queued", "unmeasured")
    op_parts, place_parts = ("blocked",), ("blocked", "on_cpu")

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        return inputs.hits_of("blocked")

    def caveats(self, run: Run, coverage: Coverage, inputs: Inputs) -> Iterator[str]:
        steps = run.steps
        unknown = steps.part("blocked") * (1 - np.nan_to_num(steps.measure("ebpf_share")))
        if not run.life and unknown.sum() > 2 * WORTH_SAYING * steps.durs.sum():
            share, why = (
                unknown.sum() / steps.durs.sum(),
                coverage.unavailable.get("ebpf", "it did not cover that time."),
            )
            yield f"The thread slept for {share:.0%} of the time for no known reason. eBPF would tell, but {why}"

    def cases(self, comparison: Comparison) -> Iterator[Case]:
        steps, remainder, usual_us = comparison.steps, comparison.remainder, comparison.usual_us
        remainder = remainder - np.nan_to_num(steps.measure("catch_up_us"))
        if "device" in steps.parts and not steps.has_kernels:
            remainder = remainder - _made_up(comparison.excess["device"] * comparison.included, _LEAST_WAIT * usual_us)
        waits, running = (
            np.sum([comparison.excess.get(name, np.zeros(len(steps))) for name in names], axis=0)
            for names in (_WAITS, _RUNNING)
        )
        for part, other, least in ((waits, running, _LEAST_WAIT), (running, waits, _LEAST_RUNNING)):
            hit = comparison.included & (np.minimum(part, remainder) >= least * usual_us) & (part > other)
            if comparison.matters(self, remainder, hit):
                yield Case(self, without_slight(remainder, hit) if steps.counts is None else hit, remainder)
        asleep = steps.part("blocked") * steps.has_kernels  # The device was idle meanwhile.
        if (base := level(asleep, comparison.usual)) >= _LEAST_STEADY_SLEEP * usual_us > 0:
            yield Case(self, comparison.included, np.minimum(asleep, base), is_steady=True)

    def describe(self, facts: Facts) -> Words:
        steps = facts.run.steps
        grown = {name: facts.mean(steps.part(name)) - facts.usual(steps.part(name)) for name in _BY_PART}
        where, *others = sorted(grown, key=lambda name: -grown[name])
        ways = [where, *(name for name in others if grown[name] > _LEAST_NAMED * sum(grown.values()) > 0)]
        seen, advice = _BY_PART["blocked" if facts.case.is_steady else where]
        if facts.case.is_steady:
            seen, ways = "The GPU was idle while the thread slept.", ["blocked"]
        elif len(ways) > 1:
            seen = f"It took {listed([f'{duration(grown[name])} more {_HOW[name]}' for name in ways])}."
        if facts.run.life:
            advice = "If it happens again, `profiler-daemon trace` shows more."
        evidence = [seen]
        if "blocked" in ways:
            evidence.append(sentence("It waited on: {}.", listed(facts.witnesses("blocked_on"))))
            evidence += [sentence("It was woken by {}.", listed(facts.witnesses("woken_by"))), facts.mostly_in()]
        return Words("Unexplained", evidence, advice)


def _made_up(extra: Floats, least: float) -> Floats:
    """Of each step's extra wait for a device, how much earlier steps had skipped by running ahead of it."""
    balance = np.cumsum(np.append(0, -extra * (np.abs(extra) >= least)))
    found: Floats = (-np.diff(balance - np.minimum.accumulate(balance))).clip(0)
    return found


CAUSE = Unexplained()
