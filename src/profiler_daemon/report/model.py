"""What a report holds. Times are microseconds, and NaN is what was not measured."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from profiler_daemon.traces.model import Floats

Ints = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

# Every part that a step's time is split into, with its title. The first three are a healthy step's.
PARTS = {
    "on_cpu": "On CPU",
    "device": "Device at work",
    "collective": "In collectives",
    "straggler": "Waiting for a straggler",
    "more_work": "More work",
    "page_faults": "Page faults",
    "python_gc": "Python GC",
    "xla_tracing": "XLA tracing",
    "xla_compile": "XLA compilation",
    "torch_compile": "torch.compile compiling",
    "cpu_contention": "Waiting for a CPU",
    "cpu_throttling": "cgroup CPU quota",
    "gpu_throttling": "GPU throttling",
    "dataloader_cpu": "DataLoader computing",
    "dataloader_wait": "DataLoader waiting",
    "dataloader": "Waiting for data",
    "disk_io": "Disk I/O",
    "blocked": "Blocked otherwise",
    "unmeasured": "Not measured",
}


@dataclass
class Steps:
    """One row for each step, in order of time."""

    numbers: Ints
    starts: Floats  # From the run's `origin`.
    durs: Floats
    parts: dict[str, Floats] = field(default_factory=dict)  # They add up to `durs`. One that is left out is zero.
    measures: dict[str, Floats] = field(default_factory=dict)  # Evidence, which is no share of the time.

    def __len__(self) -> int:
        return len(self.numbers)

    def part(self, name: str) -> Floats:
        return self.parts.get(name, np.zeros(len(self)))

    def measure(self, name: str) -> Floats:
        return self.measures.get(name, np.full(len(self), np.nan))

    def move(self, name: str, wanted: Floats, *sources: str) -> None:
        """Give a part as much of what it wants as these others have, so that the sum stays the same."""
        for source in sources:
            moved = np.clip(np.nan_to_num(wanted), 0, self.part(source))
            self.parts[source], self.parts[name] = self.part(source) - moved, self.part(name) + moved
            wanted = wanted - moved


class Counter(NamedTuple):
    """`values[i]` holds from `times[i]` on."""

    group: str  # Whose it is: "Job", "Host NAME", "GPU 0", "python (child)".
    title: str  # With its unit in brackets.
    series: str  # The name of the series that it was drawn from, if any.
    times: Floats  # From the run's `origin`.
    values: Floats
    labels: tuple[str, ...] = ()  # The values of the series' labels, less those that name a device.
    is_own: bool = False  # Of the job's process, its cgroup or one of its devices.


class Hits(NamedTuple):
    """Where a part's time fell: `amounts[i]` of it in an op named `names[i]`, in the step at `rows[i]`."""

    rows: Ints
    names: Ints  # Indices into the run's `ops.names`.
    amounts: Floats


class Witness(NamedTuple):
    """Who held the CPU for a wait, or woke the thread from one."""

    kind: str  # "held_by", "woken_by" or "blocked_on".
    name: str
    amounts: Floats  # For each step.


@dataclass
class OpTotals:
    """One row for each op name, or for each of `cells`. Children are included."""

    names: list[str] = field(default_factory=list)
    columns: dict[str, Floats] = field(default_factory=dict)  # `calls`, `dur`, and each key that the merge adds.
    estimates: set[str] = field(default_factory=set)  # The columns that were sampled.
    cells: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # A step's row × len(names) + a name's index.


@dataclass
class Finding:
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
    remainder_us: float = 0  # What no cause explains of the difference from the usual steps.
    rank: int | None = None
    host: str = ""
    file: str = ""
    host_cause: str = ""  # Of a straggler.

    @property
    def total_us(self) -> float:
        return self.extra_us * len(self.steps)

    @property
    def message(self) -> str:
        return " ".join([f"{self.title}.", *self.evidence, self.advice]).rstrip()


@dataclass
class Run:
    """One process's steps."""

    file: str
    steps: Steps
    origin: int = 0  # Unix nanoseconds.
    rank: int | None = None
    host: str = ""
    pid: int | None = None
    step_source: str = ""  # What marked the steps, in words.
    world_size: int | None = None
    counters: list[Counter] = field(default_factory=list)
    ops: OpTotals = field(default_factory=OpTotals)
    ops_by_step: OpTotals | None = None
    hits: dict[str, Hits] = field(default_factory=dict)  # By part.
    witnesses: list[Witness] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What weakens the answer.
    lost_steps: int | None = None  # Only a recording says.

    @property
    def label(self) -> str:
        return self.file if self.rank is None else f"rank {self.rank}" + f" on {self.host}" * bool(self.host)


@dataclass
class Report:
    runs: list[Run]
    findings: list[Finding]  # The largest first.
    notes: list[str] = field(default_factory=list)  # Those that are of no one run.
    unread: list[str] = field(default_factory=list)  # Why each file that was left out could not be read.

    def all_notes(self) -> list[str]:
        """Each once, with whose it is unless it is everyone's."""
        owners: dict[str, list[Run]] = {}
        for run in self.runs:
            for note in dict.fromkeys(run.notes):
                owners.setdefault(note, []).append(run)
        found = [*(f"Left out: {why}" for why in self.unread), *self.notes]
        for note, runs in owners.items():
            more = f" and {len(runs) - 1:,} more" * (len(runs) > 1)
            found.append(note if len(runs) == len(self.runs) else f"{runs[0].label}{more}: {note}")
        return found
