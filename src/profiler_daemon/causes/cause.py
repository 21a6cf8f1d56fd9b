"""What a cause is. Its defaults claim nothing, and suit a cause that adds time to some steps or to all."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from profiler_daemon.analysis import step_series
from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.op_times import Hits, OpTimes
from profiler_daemon.analysis.pooled import Pooled
from profiler_daemon.analysis.profile import Coverage, Profile, Role, Series
from profiler_daemon.analysis.ranks import Ranks
from profiler_daemon.analysis.run import Calls, Finding, Run
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.step_totals import Totals
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.traced import Traced
from profiler_daemon.analysis.witnesses import Witness
from profiler_daemon.formats.arrays import Floats, Ints, Mask

if TYPE_CHECKING:
    from profiler_daemon.causes.cases import Case, Comparison
    from profiler_daemon.causes.facts import Facts

WORTH_SAYING = 0.05  # Of a run's time, for a caveat.


class Part(NamedTuple):
    name: str
    title: str
    colour: str


class Shown(NamedTuple):
    """A series, by its name, one of its labels' values, and its owner's role."""

    name: str
    label: str | None = None
    role: Role | None = None


class Words(NamedTuple):
    title: str
    evidence: list[str]  # Empty ones are dropped.
    advice: str
    is_estimate: bool = False


@dataclass
class Inputs:
    """What a cause may read while it claims time from whole steps."""

    profile: Profile
    usual: Mask  # The steps that the others are compared with.
    ranges: Slices  # The steps. Those that are ranges of a trace have the merge's keys as columns.
    ops: OpTimes | None = None  # None without a trace.
    notes: list[str] = field(default_factory=list)  # A cause may add to these.
    witnesses: list[Witness] = field(default_factory=list)  # And to these.
    remarks: dict[str, str] = field(default_factory=dict)  # And to these, under its name.
    traced: Traced | None = None
    pooled: Pooled | None = None  # A journal's samples.
    places: Mapping[str, Tally[Site]] = field(default_factory=dict)  # For each part and measure of the moments.

    @property
    def device(self) -> Activity | None:
        """None without kernels."""
        return self.traced.device if self.traced else None

    def series(self, *names: str, label: str | None = None) -> list[Series]:
        return step_series.select(self.profile.series, *names, label=label)

    def hits_of(self, part: str) -> Hits | None:
        """The ops in which a part of the moments fell. It must be in the cause's `op_parts`."""
        return self.ops.hits(self.ops.own(self.ops.time(part))) if self.ops else None


def varies(steps: Steps, part: str) -> bool:
    values = steps.part(part)
    return bool(values.max() > 1.5 * np.median(values) and values.sum() > WORTH_SAYING * steps.durs.sum())


class Cause:
    name: str  # In findings, and of its part. With `_us`, its column in tables.
    title: str  # Of its part.
    colour: str

    # Thresholds.
    steady_share: ClassVar[float] = math.inf  # Of what a step takes with no other cause. From here, every step pays it.
    steady_share_on_device: ClassVar[float] = 0.1  # The same where kernels show what a device lost, of the whole step.
    least_alone_us: ClassVar[float] = 20_000  # For a finding about one step that it doubled.
    is_noisy: ClassVar[bool] = False  # Healthy runs have a little of it, so it must be strong in several steps.
    is_in_healthy_steps: ClassVar[bool] = False  # Each has some of it, so `steady_share` is never lowered.
    is_normal_at_start: ClassVar[bool] = False  # It is no finding in a trace that may show only a job's start.
    differs_between_ranks: ClassVar[bool] = False  # Equal ranks have unequal amounts of it.

    # What kind of time it is.
    is_part: ClassVar[bool] = True  # Whether it claims any.
    held_in: ClassVar[tuple[str, ...]] = ()  # If it claims none: the parts that hold its time.
    is_work: ClassVar[bool] = False  # The step would take it with no fault at all.
    is_on_cpu: ClassVar[bool] = False  # The thread ran meanwhile.
    is_of_profiler: ClassVar[bool] = False  # The job would not take it without a capture.
    is_of_neighbours: ClassVar[bool] = False  # Other programs cause some of it, the more the longer the thread runs.
    is_device_busy: ClassVar[bool] = False  # Where there are kernels, they ran meanwhile.
    is_of_the_code: ClassVar[bool] = True  # Where it struck says something of why, so its words name the place.
    is_waiting_for_ranks: ClassVar[bool] = False  # It is claimed only when ranks are compared.

    # Inputs, and where views show its evidence.
    op_parts: ClassVar[tuple[str, ...]] = ()  # Parts of moments whose time in each op it needs.
    place_parts: ClassVar[tuple[str, ...]] = ()  # Parts of moments, besides its own, that say where it happened.
    columns: ClassVar[Mapping[str, str]] = {}  # Its measures that tables keep, by column.
    series: ClassVar[tuple[Shown, ...]] = ()  # The page opens with these when it has a finding.

    def claim_moments(self, moments: Moments) -> None:
        """From a trace with the threads' states, moment by moment."""

    def claim_totals(self, totals: Totals) -> None:
        """From what an attached job reports of each step, where there are no states."""

    def claim_samples(self, pooled: Pooled) -> None:
        """From a journal's stacks, after its totals."""

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        """Adds to `steps.measures`. Every cause has done so before any claims from whole steps."""

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        """From whole steps, by their evidence. It may return the ops that it hit."""
        return None

    def claim_device(self, steps: Steps, inputs: Inputs) -> None:
        """Last, when the part `device` is final."""

    def time(self, steps: Steps) -> Floats | None:
        """What it cost each step."""
        return steps.parts.get(self.name)

    def idle_time(self, steps: Steps) -> Floats:
        """How much of its part a traced device was idle for."""
        return steps.part(self.name) * (not self.is_device_busy)

    def calls(self, inputs: Inputs) -> Calls | None:
        """The calls that it blames, if it counts any."""
        return None

    def places(self, inputs: Inputs) -> Tally[Site] | None:
        """Where in the job's code its time fell."""
        found = [inputs.places[name] for name in (self.name, *self.place_parts) if name in inputs.places]
        return Tally.joined(found) if found else None

    def caveats(self, run: Run, coverage: Coverage, inputs: Inputs) -> Iterator[str]:
        """What it could not see, where that weakens the answer."""
        return iter(())

    def across_ranks(self, ranks: Ranks, causes: Mapping[str, "Cause"]) -> Iterator[Finding]:
        """Findings from comparing the ranks of one capture of one job that do the same work."""
        return iter(())

    def of_whole_run(self, run: Run, inputs: Inputs) -> Iterator[Finding]:
        """Findings that are not about the time of its steps. They come before those that are."""
        return iter(())

    def of_all_runs(self, runs: list[Run]) -> Iterator[Finding]:
        """The same from all runs together, also those with no steps. They come first."""
        return iter(())

    def cases(self, comparison: "Comparison") -> Iterator["Case"]:
        """The sets of steps that are worth a finding."""
        return comparison.cases_of(self) if self.is_of_one_host else iter(())

    def joins(self, steps: Steps, before: Ints, after: Ints) -> Mask | None:
        """For a cause that strikes now and then on behalf of several steps: whether the steps between two count too."""
        return None

    @property
    def has_words(self) -> bool:
        return type(self).describe is not Cause.describe

    @property
    def is_of_one_host(self) -> bool:
        """Whether it makes findings from one run's steps, with no other rank to compare them with."""
        return self.has_words and not self.is_waiting_for_ranks

    def describe(self, facts: "Facts") -> Words:
        """A cause that does not have this makes no findings of its own."""
        raise NotImplementedError
