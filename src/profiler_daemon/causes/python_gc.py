"""Python's garbage collector ran. It holds the GIL, so it stops the stepping thread from any thread."""

from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.pooled import Pooled
from profiler_daemon.analysis.step_totals import Totals
from profiler_daemon.causes.cause import Cause, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.jobs import PYTHON_GC


class PythonGc(Cause):
    name, title, colour = "python_gc", "Python GC", "#8a9a1e"
    steady_share = 0.15
    is_on_cpu = True

    def claim_moments(self, moments: Moments) -> None:
        moments.move(self.name, moments.during(PYTHON_GC.name), "on_cpu", "blocked", "unmeasured")

    def claim_totals(self, totals: Totals) -> None:
        totals.steps.move(self.name, totals["gc_us"] * totals.running, "on_cpu", "unmeasured")

    def claim_samples(self, pooled: Pooled) -> None:
        pooled.place(self.name, pooled.is_stepping & pooled.stacks.holds_gil)

    def describe(self, facts: Facts) -> Words:
        advice = "Call gc.freeze() once the model is built, raise gc's thresholds, or drop calls of gc.collect()."
        return Words(f"Python's garbage collector{facts.at()}", [], advice)


CAUSE = PythonGc()
