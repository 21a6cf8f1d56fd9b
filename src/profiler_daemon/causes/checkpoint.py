"""The stepping thread saved state, as with torch.save."""

from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.pooled import Pooled
from profiler_daemon.analysis.steps import ON_DISK
from profiler_daemon.causes.cause import Cause, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.places import is_saving


class Checkpoint(Cause):
    name, title, colour = "checkpoint", "Saving a checkpoint", "#5c940d"
    steady_share = 0.1

    def claim_moments(self, moments: Moments) -> None:
        moments.move(self.name, moments.in_code(is_saving), "on_cpu", "blocked", ON_DISK, "unmeasured")

    def claim_samples(self, pooled: Pooled) -> None:
        pooled.move(self.name, pooled.through(is_saving))

    def describe(self, facts: Facts) -> Words:
        advice = "Save less often, or in the background with torch.distributed.checkpoint.async_save."
        return Words(f"Saving a checkpoint{facts.at()}", [], advice)


CAUSE = Checkpoint()
