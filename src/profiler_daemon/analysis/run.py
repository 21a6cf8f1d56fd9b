"""One process's steps, explained, and a finding about them. Times are microseconds, and NaN was not measured."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.code import Code, Site
from profiler_daemon.analysis.device.model import DeviceSummary
from profiler_daemon.analysis.native import OpLeaves
from profiler_daemon.analysis.op_times import Hits, OpTotals
from profiler_daemon.analysis.profile import Identity, Life, Series
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.where import Where
from profiler_daemon.analysis.witnesses import Witness
from profiler_daemon.formats.arrays import Mask
from profiler_daemon.hangs.model import Snapshot
from profiler_daemon.places import Place

_MOST_LISTED = 100_000  # Steps.


class Peers(NamedTuple):
    """Of all ranks' usual steps."""

    least_exposed_us: float  # In collectives with no compute beside them.
    most_kernel_us: float
    has_stages: bool  # Whether some run different kernels.


class Calls(NamedTuple):
    """The calls that a cause blames, by what was called and from where."""

    counts: Tally[tuple[str, Place | None]]
    times: Tally[tuple[str, Place | None]]
    meanwhile: Tally[str]  # The long idle stretches after them, by what the host was in.


@dataclass
class Costs:
    """What each step's time went to, by name. None was not measured."""

    ops: Tally[str] | None = None
    kernels: Tally[str] | None = None
    sites: Tally[Site] | None = None  # Of the stepping thread,
    sites_running: Tally[Site] | None = None  # and while that was on a CPU.


@dataclass(eq=False)
class Run:
    file: str
    steps: Steps
    origin: int = 0  # Unix nanoseconds.
    identity: Identity = field(default_factory=Identity)
    step_source: str = ""  # What marked the steps, in words.
    series: list[Series] = field(default_factory=list)
    ops: OpTotals = field(default_factory=OpTotals)
    ops_by_step: OpTotals | None = None
    costs: Costs = field(default_factory=Costs)
    hits: dict[str, Hits] = field(default_factory=dict)  # By cause.
    places: dict[str, Tally[Site]] = field(default_factory=dict)  # By cause: where its time fell.
    calls: dict[str, Calls] = field(default_factory=dict)  # By cause.
    remarks: dict[str, str] = field(default_factory=dict)  # By cause: evidence that is no number.
    functions: list[Where] = field(default_factory=list)  # Of the usual steps.
    samples: int | None = None  # Of the stepping thread's stack.
    native: list[OpLeaves] = field(default_factory=list)
    code: Code | None = None
    stepping_thread: int = -1  # Among the code's.
    life: Life | None = None
    snapshot: Snapshot | None = None
    findings: list["Finding"] = field(default_factory=list)  # Those that are not of its steps' time.
    settings: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, str] = field(default_factory=dict)  # By op: the inputs of its first call.
    device: DeviceSummary | None = None
    witnesses: list[Witness] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What weakens the answer.
    lost_steps: int | None = None  # Only a recording says.
    is_cut_short: bool = False
    peers: Peers | None = None  # If its job's other ranks have kernels too.
    group: str = ""  # Its job and capture in words, if a report has several.

    def unix_ns(self, time: float) -> float:
        return self.origin + 1000 * float(time)

    @property
    def is_dump(self) -> bool:
        """Of a Flight Recorder."""
        return bool(self.snapshot and self.snapshot.collectives and not self.snapshot.processes)

    @property
    def label(self) -> str:
        rank, host = self.identity.rank, self.identity.host
        if rank is None:
            return f"pod {self.identity.pod}" if self.life and self.identity.pod else self.file
        in_pod = f" in pod {self.identity.pod}" * bool(self.identity.pod)
        return f"rank {rank}{in_pod}" + f" on {host}" * bool(host) + f" of {self.group}" * bool(self.group)


@dataclass(eq=False)
class Finding:
    """Of some steps. Its `extra_us`, `other_us` and `remainder_us` add up to `step_us` less `usual_us`."""

    run: Run
    cause: str
    steps: list[int]
    extra_us: float  # What it cost each of those steps, on average.
    step_us: float  # What they took, on average.
    usual_us: float | None  # None if every step pays it.
    title: str
    evidence: list[str]
    advice: str
    ops: list[str] = field(default_factory=list)  # Those that it hit, the worst first.
    is_estimate: bool = False
    rows: Mask = field(default_factory=lambda: np.zeros(0, bool))  # Which of the run's steps they are.
    other_us: dict[str, float] = field(default_factory=dict)  # What other causes cost the same steps.
    remainder_us: float = 0
    host_cause: str = ""  # Of a finding across ranks: the cause on its rank's host.
    within: "Finding | None" = None  # The finding that this one explains. Its time is a part of that one's.
    where: list[tuple[Place, float]] = field(default_factory=list)  # With each one's share, the costliest first.
    busy_share: float | None = None  # Of its steps, if kernels were traced.
    is_across_ranks: bool = False
    late_rows: dict[Run, Mask] = field(default_factory=dict)  # Of one across ranks: the steps in which each was late.
    is_of_job: bool = False  # It is of no one rank. `run` is a typical one.
    shared_by: list[int] = field(default_factory=list)  # The ranks that have it, if it is said once for them.
    thinned: tuple[int, int, int] | None = None  # If `steps` lacks some: the first, the last and their count.
    # Of one that is not about steps' time: what stands above it, when it began, and its own keys in JSON.
    headline: str = ""
    unix_ns: int | None = None
    details: dict[str, object] = field(default_factory=dict)

    def name_steps(self) -> None:
        """From its rows. One of several steps gives their numbers only if it has no holes."""
        steps = self.run.steps
        firsts, lasts = steps.numbers[self.rows], steps.last_numbers[self.rows]
        first, last, count = int(firsts.min()), int(lasts.max()), int(steps.weights[self.rows].sum())
        if count == len(firsts):
            self.steps = firsts.tolist()
        elif count == last - first + 1 <= _MOST_LISTED:
            self.steps = list(range(first, last + 1))
        else:
            self.steps, self.thinned = np.union1d(firsts, lasts).tolist(), (first, last, count)

    @property
    def rank(self) -> int | None:
        return None if self.is_of_job else self.run.identity.rank

    @property
    def whose(self) -> str:
        of_group = f" of {self.run.group}" * bool(self.run.group)
        ranks = (
            f"ranks {', '.join(map(str, self.shared_by))}"
            if len(self.shared_by) <= 4
            else f"{len(self.shared_by):,} ranks"
        )
        return ranks + of_group if self.is_of_job else self.run.label

    @property
    def total_us(self) -> float:
        return self.extra_us * (self.thinned[2] if self.thinned else len(self.steps))

    @property
    def message(self) -> str:
        return " ".join([f"{self.title}.", *self.evidence, self.advice]).rstrip()
