"""A first pass over a trace, for what it says only at its end: whose each pid is, and when it all began."""

import re
from dataclasses import dataclass, field
from typing import Any

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.chrome.args import args_of, decoded
from profiler_daemon.formats.chrome.columns import Columns
from profiler_daemon.formats.chrome.events import OP_CATEGORIES, OUR_CATEGORY, SUMMARY_KEY, Extent, as_id
from profiler_daemon.formats.chrome.prescan import prescan
from profiler_daemon.formats.chrome.reader import TraceReader
from profiler_daemon.formats.source import Source

RANGES = "cuda_profiler_range"
ON_DEVICE = frozenset(
    ("kernel", "gpu_memcpy", "gpu_memset", "gpu_user_annotation", "cuda_sync", RANGES, "Kernel", "Memcpy", "Memset")
)
_LABEL = re.compile(r"([A-Za-z]\w*) ([0-9]{1,9})")


@dataclass
class Survey:
    base: int = 0
    start: float = 0.0  # As `ts`.
    end: float = 0.0
    keys: dict[str, Any] = field(default_factory=dict)
    processes: dict[object, str] = field(default_factory=dict)
    threads: dict[tuple[object, str], str] = field(default_factory=dict)
    job: set[object] = field(default_factory=set)  # The pids that have slices of PyTorch's on a CPU.
    active: dict[object, tuple[str, int]] = field(default_factory=dict)  # Devices that ran something, by pid.
    is_cut_short: bool = False

    def unix(self, ts: float) -> int:
        """In two parts, as a float64 cannot hold Unix nanoseconds."""
        whole, part = divmod(ts, 1)
        return self.base + int(whole) * 1000 + round(part * 1000)

    def member(self, key: str, inner: str) -> Any:
        outer = self.keys.get(key)
        return outer.get(inner) if isinstance(outer, dict) else None

    def host(self) -> str:
        return str(self.keys.get("host_name") or self.member(SUMMARY_KEY, "host") or "host")

    def worker(self) -> str:
        """What tells this trace from the other ranks'."""
        if (rank := as_id(self.member("distributedInfo", "rank"))) is not None:
            return f"{self.host()}-rank{rank}"
        pids = [pid for pid in map(as_id, self.job) if pid is not None and pid > 0]
        return f"{self.host()}-{min(pids)}" if pids else self.host()


def survey(source: Source) -> Survey:
    found, extent, reader = Survey(), Extent(), TraceReader(source)
    labels: dict[object, str] = {}
    kinds: set[tuple[object, str | None]] = set()
    for chunk in reader.chunks():
        extent.add(columns := Columns(chunk.events))
        kinds.update((kind.pid, kind.cat) for kind in columns.kinds if kind.ph == "X")
        for event in (event for event in chunk.events if event.ph == "M"):
            args = args_of(event)
            if event.name == "process_name":
                found.processes[event.pid] = str(args.get("name", ""))
            elif event.name == "process_labels":
                labels[event.pid] = str(args.get("labels", ""))
            elif event.name == "thread_name":
                found.threads[event.pid, str(event.tid)] = str(args.get("name", "")).strip()
    if extent.start > extent.end:
        raise ProfilerError(f"{source.path} has no events with a time, so there is nothing to convert.")
    keys = reader.before | reader.after
    found.base, found.start, found.end = prescan(source, keys).base, float(extent.start), float(extent.end)
    found.keys = {key: decoded(keys[key]) for key in (SUMMARY_KEY, "distributedInfo", "host_name") if key in keys}
    found.is_cut_short = reader.is_cut_short
    # Kineto labels more GPUs than the machine has, so only events show that a device is there.
    for pid in sorted({pid for pid, category in kinds if category in ON_DEVICE}, key=str):
        label = _LABEL.fullmatch(labels.get(pid, "")) or _LABEL.fullmatch(found.processes.get(pid, ""))
        number = as_id(pid)
        if label:
            found.active[pid] = (label[1].upper(), int(label[2]))
        elif number is not None and 0 <= number < 256:
            found.active[pid] = ("GPU", number)
    found.job = {pid for pid, category in kinds if category not in (OUR_CATEGORY, "Trace")} - found.active.keys()
    found.job |= {pid for pid, category in kinds if category in OP_CATEGORIES}
    return found
