"""The journal's stored values. docs/journal.md describes them. Times are Unix nanoseconds unless a field says not."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from profiler_daemon import packing
from profiler_daemon.pods import Pod
from profiler_daemon.records import FOREVER
from profiler_daemon.units import MIB

VERSION = 1
MOST_STEPS = 1 << 53  # Their numbers are sent as floats.
_MOST_CHUNK, _MOST_SAMPLES = 64 * MIB, MIB  # Unpacked.

Frame = tuple[str, str, int]
Whole = Annotated[int, Meta(ge=0, lt=FOREVER)]
Time = Annotated[int, Meta(gt=-FOREVER, lt=FOREVER)]
StepNumber = Annotated[int, Meta(ge=0, le=MOST_STEPS)]
Pid = Annotated[int, Meta(ge=0, lt=1 << 32)]
Small = Annotated[int, Meta(ge=0, lt=256)]
Node = Annotated[int, Meta(ge=-1)]


class Ended(Struct):
    how: Literal["exit", "signal", "out_of_memory", "unknown"]
    status: int | None = None  # The exit status, or the signal's number.
    time: Time | None = None
    oom_kills: int = 0  # In its cgroup, in its last seconds.
    error: str = ""  # The class of an exception that nothing caught,
    raised_at: list[Frame] = []  # and its frames, the innermost first.


class Rank(Struct):
    """One process of a job."""

    key: str  # It names the process across hosts and reboots.
    job: str
    host: str
    pid: int
    name: str
    started: Time
    job_ids: list[str] = []
    rank: int | None = None
    master_port: int | None = None
    ancestors: list[str] = []  # The keys of its parent and so on.
    steps: int = 0
    last: Time = 0  # When it was last known to live.
    ended: Ended | None = None
    uid: int = 0
    pod: Pod | None = None

    def is_named(self, name: str) -> bool:
        """By any of its job's ids, or by its pod's NAMESPACE/NAME."""
        return name in (self.job, *self.job_ids) or (self.pod is not None and name == str(self.pod))


class Samples(Struct):
    frames: list[Frame] = []
    nodes: list[tuple[Node, Whole]] = []  # A stack: its caller's node or -1, and its frame.
    # When, the node, the state, the thread's role, and the count. Once thinned, the index of a row stands for when.
    rows: list[tuple[Whole, Node, Small, Small, Annotated[int, Meta(ge=1, lt=1 << 31)]]] = []
    memory: list[tuple[Pid, Whole, Whole]] = []  # A pid, when, and its private bytes.
    missed: Whole = 0


class Track(Struct):
    name: str
    title: str
    unit: str
    labels: dict[str, str]
    pid: Pid | None  # None unless it is of one process.
    times: list[Time]
    values: list[float]


class Batch(Struct):
    """Steps, as a `spans` record has them."""

    start: bytes
    end: bytes
    value: bytes
    details: dict[str, bytes]


class Recent(Struct, tag="recent"):
    """What came in a few seconds. Its steps and samples are on the monotonic clock."""

    offset: Time  # From that clock to Unix time.
    steps: list[Batch] = []
    samples: list[bytes] = []  # Each is packed `Samples`, as the job's watcher sent it.
    tracks: list[Track] = []


class Thinned(Struct, tag="thinned"):
    columns: list[str]
    # Steps of about one length: the first's and the last's number, their count, the first's start and the last's end,
    # and then sums of their lengths and of each column.
    rows: list[tuple[StepNumber, StepNumber, StepNumber, Time, Time, Whole, list[float]]]
    samples: Samples
    tracks: list[Track]


_chunks: "msgspec.msgpack.Decoder[Recent | Thinned]" = msgspec.msgpack.Decoder(Recent | Thinned)
_samples = msgspec.msgpack.Decoder(Samples)


def unpack(data: bytes) -> Recent | Thinned:
    """Raises ValueError."""
    return packing.unpack(data, _chunks, _MOST_CHUNK)


def unpack_samples(data: bytes) -> Samples:
    """Raises ValueError."""
    return packing.unpack(data, _samples, _MOST_SAMPLES)
