"""A recording as arrays.

Times are float nanoseconds from the recording's `origin`, which a float64 holds exactly for 104 days.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.recording import wire

Points = tuple[Floats, Floats]  # Times in order, and values. Neither may be written to.
NO_POINTS: Points = (np.empty(0), np.empty(0))


@dataclass
class Thread:
    """A thread for as long as it was followed without a break."""

    key: int
    process: int
    start: float
    end: float = math.inf
    pid: int | None = None  # As the job knows them.
    tid: int | None = None
    parent: int | None = None
    name: str = ""
    state: str | None = None
    next_start: float = math.inf  # When another thread took the key.
    is_first: bool = True


@dataclass
class Series:
    about: wire.Series
    points: dict[int, Points] = field(default_factory=dict)  # By key.
    by_pid: dict[int, Points] = field(default_factory=dict)  # What a job reported, by its own pid.

    def of(self, thread: Thread) -> Points:
        times, values = self.points.get(thread.key, NO_POINTS)
        first, last = np.searchsorted(times, [-math.inf if thread.is_first else thread.start, thread.next_start])
        return times[first:last], values[first:last]


@dataclass
class Spans:
    about: wire.Series
    pid: int | None
    starts: Floats
    ends: Floats
    values: Floats | None
    details: dict[str, Floats]
    track: str
    names: list[str]  # If there are any, a span's value is the index of its name.
    rank: int | None = None
    job_id: str | None = None
    master_port: int | None = None


@dataclass
class Gap:
    about: wire.Gap
    start: float
    end: float


@dataclass
class Segment:
    """What came over one connection. Keys and series mean something only within it."""

    series: list[Series] = field(default_factory=list)
    threads: list[Thread] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    whole_until: float = -math.inf


@dataclass
class Recording:
    name: str
    origin: int = 0
    host: str = ""
    segments: list[Segment] = field(default_factory=list)
    spans: list[Spans] = field(default_factory=list)
    pairs: list[wire.Clock] = field(default_factory=list)
    marks: list[wire.Marks] = field(default_factory=list)
    pods: dict[int, wire.InPod] = field(default_factory=dict)  # By pid.
    notes: list[wire.Note] = field(default_factory=list)
    stacks: list[wire.Stacks] = field(default_factory=list)
    leaves: list[wire.Leaves] = field(default_factory=list)
    snapshots: list[wire.Snapshot] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)
    is_cut_short: bool = False

    def gaps(self) -> Iterator[Gap]:
        for segment in self.segments:
            yield from segment.gaps
