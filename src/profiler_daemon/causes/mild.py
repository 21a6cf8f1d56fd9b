"""What is worth a finding when a report would have none: half as much, of a cause that healthy jobs do not have."""

import math
from collections.abc import Iterator

from profiler_daemon.causes.cases import Case, Comparison
from profiler_daemon.causes.cause import Cause
from profiler_daemon.formats.arrays import Floats, Mask

_FEWEST_STEPS = 3
_STEADY_SHARE = 0.1


class MildComparison(Comparison):
    least_share, least_hit = Comparison.least_share / 2, Comparison.least_hit / 2
    least_slowdown = 0.0  # Steps vary by as much as such a cause adds.

    def cases_of(self, cause: Cause) -> Iterator[Case]:
        return iter(()) if cause.is_noisy else super().cases_of(cause)

    def steady_share(self, cause: Cause) -> float:
        is_fixed = cause.is_in_healthy_steps or math.isinf(cause.steady_share)
        return cause.steady_share if is_fixed else min(cause.steady_share, _STEADY_SHARE)

    def matters(self, cause: Cause, extra: Floats, hit: Mask) -> bool:
        return not cause.is_noisy and hit.sum() >= _FEWEST_STEPS and super().matters(cause, extra, hit)
