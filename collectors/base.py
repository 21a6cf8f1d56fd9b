"""What a collector is.

A `Collector` is shared by all clients and read at an interval, on a thread of its own. A `Follower`
belongs to one subscription and watches its threads. It shares a thread with its user's other followers.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from profiler_daemon import records
from profiler_daemon.collectors.kernel_files import KernelFiles
from profiler_daemon.collectors.processes import Process
from profiler_daemon.errors import ProfilerError
from profiler_daemon.records import Packet, Series

# Who may see a row, besides those who may see the process whose pid stands in this place.
EVERYONE = 0
OPERATORS = -1


class UnavailableError(ProfilerError):
    """The source is absent or forbidden here, which is not a failure. The message gives the remedy."""


class Roots(NamedTuple):
    proc: Path = Path("/proc")
    sys: Path = Path("/sys")


class Rows:
    """Samples of any series, all taken at one time."""

    def __init__(self, series: Iterable[Series] = (), keys: Sequence[int] = (), values: Sequence[float] = ()) -> None:
        self.series = list(series)
        self.keys = array("I", keys)
        self.values = array("d", values)

    def add(self, series: Series, value: float, key: int = 0) -> None:
        self.series.append(series)
        self.keys.append(key)
        self.values.append(value)

    def packet(self, time: int) -> Packet:
        return self._packet(time, time, time)

    @staticmethod
    def joined(parts: Sequence[tuple[int, "Rows"]]) -> Packet:
        """Several readings as one packet. Each comes with its time, the oldest first."""
        whole, times = Rows(), array("q")
        for time, rows in parts:
            whole.series += rows.series
            whole.keys += rows.keys
            whole.values += rows.values
            times += array("q", [time]) * len(rows.series)
        return whole._packet(times.tobytes(), parts[0][0], parts[-1][0])

    def _packet(self, time: int | bytes, start: int, end: int) -> Packet:
        ids = [series.id for series in self.series]
        record = {
            "type": "samples",
            "rows": len(self.series),
            "series": array("I", ids).tobytes(),
            "time": time,
            "key": self.keys.tobytes() if any(self.keys) else 0,
            "value": self.values.tobytes(),
        }
        distinct = tuple(dict(zip(ids, self.series, strict=True)).values())
        return Packet(records.pack(record), distinct, len(self.series), start, end)


class SampleBatch:
    """What one reading of a collector found, sorted by who may see it."""

    def __init__(self) -> None:
        self.rows: dict[int, Rows] = {}
        self.unavailable: dict[str, str] = {}

    def add(self, series: Series, value: float, key: int = 0, about: int = EVERYONE) -> None:
        if about not in self.rows:
            self.rows[about] = Rows()
        self.rows[about].add(series, value, key)

    def lacks(self, name: str, reason: str) -> None:
        """Say why a figure is absent."""
        self.unavailable[name] = reason


Sheet = SampleBatch  # Its name in the first release, which collectors may still import.


class Collector:
    """Either method may raise: `UnavailableError` if the source is absent, anything else if it failed."""

    is_idle = False  # Whether it has nothing to read, so that asking it often is in vain.
    files: KernelFiles | None = None  # If it reads nothing else, `sample` can also be run on copies of them.

    def __init__(self, settings: Any, roots: Roots) -> None:
        self.roots = roots

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if self.files:
            self.files.close()


class Cost(NamedTuple):
    """What a follower holds, to be set against its user's limits."""

    descriptors: int = 0
    ring_memory: int = 0


class Follower(Protocol):
    def poll(self, final: bool = False) -> None:
        """Emit all that has happened so far."""

    def cost(self) -> Cost:
        """From any thread."""

    def close(self) -> None:
        """Release everything. Emits nothing."""


class Watcher(Protocol):
    """The part of its thread's loop that a follower uses."""

    def watch_edges(self, fd: int, callback: Callable[[], None]) -> None: ...

    def unwatch(self, fd: int) -> None: ...


Emit = Callable[[Packet], None]
