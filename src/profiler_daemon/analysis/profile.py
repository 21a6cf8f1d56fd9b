"""`Profile`: what happened in one process of a job, and around it.

Readers make one from a trace, a recording, both, tables or the journal. Times are microseconds from its `origin`,
and values are in base units, such as bytes and seconds. NaN is what was not measured.
"""

import enum
from dataclasses import dataclass, field, replace

import numpy as np

from profiler_daemon.analysis.device.model import DeviceSummary
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.states import States
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.formats.arrays import Floats, Ints
from profiler_daemon.formats.stacks import Stacks
from profiler_daemon.hangs.model import Snapshot
from profiler_daemon.journal.chunks import Rank
from profiler_daemon.places import Place
from profiler_daemon.pods import Pod

Id = int | str | None  # Of a process or a thread. Older traces have names for them.
VOLUME, IS_RANGE = "\0volume", "\0range"  # Columns of ops: the elements in the inputs; whether it is a user's range.
SEQUENCE = "Sequence number"  # A column of ops. One that trains shares it with its node of the backward pass.
CORRELATION = "correlation"  # A column of calls and kernels. A kernel has that of the call that launched it.
KIND, BYTES, BLOCKS = "kind", "bytes", "blocks"  # Columns of kernels: a `Work`; a copy's size; a grid's size.
ON_CPU_SERIES, RUNNABLE_SERIES = "threads_on_cpu", "threads_runnable"  # Worked out from the threads' states.


@dataclass
class Identity:
    job: str | None = None
    rank: int | None = None
    host: str = ""
    pid: int | None = None
    world_size: int | None = None
    # These tell apart two jobs that have no id, or the same one.
    master_port: int | None = None
    launcher: int | None = None  # The pid of its parent.
    pod: Pod | None = None


class Role(enum.Enum):
    JOB = "job"
    DATALOADER_WORKER = "dataloader_worker"  # Or a process that one has started.
    CHILD = "child"
    DEVICE = "device"
    HOST = "host"


@dataclass(eq=False)
class Owner:
    """A process, a device or the host."""

    role: Role
    name: str = ""
    pid: int | None = None  # A process's as the job knows it. A device's is that of its kernels in the trace.
    is_own: bool = False  # The job's process, or one of its devices.

    @property
    def title(self) -> str:
        titles = {Role.JOB: "Job", Role.DEVICE: self.name, Role.HOST: f"Host {self.name}".rstrip()}
        return titles.get(self.role, f"{self.name or 'process'} (child)")


@dataclass
class Thread:
    owner: Owner
    tid: int
    name: str
    is_main: bool
    states: States


@dataclass
class Series:
    """`values[i]` holds from `times[i]` on. A rate is in `unit` for each second."""

    owner: Owner
    name: str
    title: str
    unit: str
    is_rate: bool
    times: Floats
    values: Floats
    labels: dict[str, str] = field(default_factory=dict)  # Less those that say which accelerator it is of.
    scope: str = ""


@dataclass
class Spans:
    """Intervals that the job reported, such as its steps or its garbage collections."""

    name: str
    title: str
    pid: int | None
    starts: Floats
    ends: Floats
    columns: dict[str, Floats] = field(default_factory=dict)  # With each one's value, under the name of its unit.
    labels: list[str] | None = None  # Each one's own name, if they differ.
    track: str = ""
    is_counted_on_ops: bool = False

    def as_slices(self) -> Slices:
        return replace(Slices.between(self.starts, self.ends), columns=self.columns)


@dataclass
class Gap:
    start: float
    end: float
    reason: str


@dataclass
class Trace:
    """What PyTorch's profiler saw. The slices' `names` and `threads` are indices into these lists."""

    names: list[str] = field(default_factory=list)
    threads: list[tuple[Id, Id]] = field(default_factory=list)
    ops: Slices = field(default_factory=Slices)  # By thread and time, with the merge's keys as columns.
    calls: Slices = field(default_factory=Slices)  # Into a device's runtime.
    kernels: Slices = field(default_factory=Slices)  # With copies and fills.
    frames: Slices = field(default_factory=Slices)  # Python's calls, if it was taken `with_stack`.

    def of_pid(self, slices: Slices, pid: Id) -> Slices:
        is_its_own = np.array([each == pid for each, _ in self.threads], bool)[slices.threads]
        return slices if is_its_own.all() else slices[is_its_own]


@dataclass
class Leaves:
    """Samples of where the job's threads were in native code, in order of time."""

    symbols: list[tuple[str, str]]  # A library, and a function or nothing.
    times: Floats
    tids: Ints
    indices: Ints  # Into `symbols`.


@dataclass
class Coverage:
    """How the host's side was measured, and what of it is missing."""

    estimated: dict[str, bool] = field(default_factory=dict)  # For each event that was counted: whether by samples.
    unavailable: dict[str, str] = field(default_factory=dict)
    lost: dict[str, int] = field(default_factory=dict)
    lost_steps: int | None = None


@dataclass
class Life:
    """What a journal adds. One of its steps may be a row: the mean of several steps of about one length."""

    rank: Rank
    counts: Floats  # Of the steps in each row.
    lasts: Ints  # The number of each row's last step,
    ends: Floats  # and when that ended.
    sample_rows: Ints  # For each row of the stacks, its row of steps.
    last_stack: list[Place]  # Of the stepping thread, the innermost frame first.
    since: float  # From when it was asked for. 0 is its start.


@dataclass
class Profile:
    file: str
    origin: int = 0  # Unix nanoseconds.
    identity: Identity = field(default_factory=Identity)
    trace: Trace | None = None
    coverage: Coverage | None = None  # None if nothing was recorded of the host.
    owners: list[Owner] = field(default_factory=list)
    threads: list[Thread] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)
    spans: list[Spans] = field(default_factory=list)
    stacks: Stacks | None = None
    leaves: Leaves | None = None
    life: Life | None = None
    snapshot: Snapshot | None = None
    settings: dict[str, str] = field(default_factory=dict)  # What the job said of itself, such as torch's threads.
    shapes: dict[str, str] = field(default_factory=dict)  # By op: the inputs of its first call.
    gaps: list[Gap] = field(default_factory=list)
    steps: Steps | None = None  # A table's, which are split into parts already.
    device: DeviceSummary | None = None  # A table's.
    step_source: str = ""
    is_cut_short: bool = False
    notes: list[str] = field(default_factory=list)

    def spans_of(self, name: str) -> Slices:
        return Slices.joined([each.as_slices() for each in self.spans if each.name == name])

    def threads_of(self, *roles: Role) -> list[Thread]:
        return [each for each in self.threads if each.owner.role in roles]

    def states_of(self, pid: Id, tid: Id) -> list[States]:
        """One for each time that the thread was followed."""
        return [each.states for each in self.threads if (each.owner.pid, each.tid) == (pid, tid)]
