"""What a comparison holds. Times are microseconds, for one step."""

from dataclasses import dataclass
from typing import Literal

from profiler_daemon.reports.compare.side import Side

Kind = Literal["part", "phase", "op", "kernel", "function"]
Verdict = Literal["slower", "faster", "same"]

_LEAST_DRIFT = 0.01


@dataclass(frozen=True)
class Difference:
    """Each kind divides the same step in its own way, so only those of one kind add up."""

    kind: Kind
    name: str
    extra_us: float
    before_us: float
    after_us: float
    status: Literal["new", "vanished", "changed"]
    file: str | None = None  # Of a function,
    line: int | None = None  # with the line that changed most.


@dataclass(frozen=True)
class Setting:
    name: str
    before: str
    after: str


@dataclass
class Outcome:
    sides: tuple[Side, Side]
    step_us: tuple[float, float]  # The means, as they were measured,
    corrected_us: tuple[float, float]  # and with the machine's drift taken out.
    verdict: Verdict
    change: float
    interval: tuple[float, float]
    too_few_steps: bool
    differences: list[Difference]
    setup: list[Setting]
    notes: list[str]
    unread: list[str]  # Why each file that was left out could not be read.

    @property
    def measured_change(self) -> float:
        return round(self.step_us[1] / self.step_us[0] - 1, 4)

    @property
    def is_corrected(self) -> bool:
        """Whether the machine's drift is large enough to speak of."""
        return abs(self.change - self.measured_change) >= max(_LEAST_DRIFT, abs(self.change) / 10)
