"""What this daemon has lost since it started, by source. Only the loop's thread adds to it."""

from collections import Counter

import msgpack

from profiler_daemon import jobs, records
from profiler_daemon.collectors.base import Emit
from profiler_daemon.records import Packet, Series

# These are there from the start, so that a first loss shows as an increase.
LOST = Counter(dict.fromkeys(("perf", "ebpf", "queue", "steps", "python_gc"), 0))
_GAP = records.pack({"type": "gap"})[1:]  # After the byte that gives the size of the map.


def is_gap(packet: Packet) -> bool:
    return packet.data.startswith(_GAP, 1)


def source_of(series: Series) -> str:
    """Under which name a job's lost spans are counted."""
    return "steps" if series == jobs.STEP else series.name


def span_gap(series: Series, pid: int, count: int, start: int, end: int, reason: str) -> Packet:
    """Stands in for a job's lost steps or GC pauses. It has their rows, so a queue that drops it keeps the count."""
    gap = records.gap(source_of(series), start, end, reason, count=count, series=[]) | {"pid": pid}
    return Packet(records.pack(gap), (series,), count, start, end)


def counting(emit: Emit) -> Emit:
    """`emit`, with the gaps that pass through it counted as a recording's reader counts them."""

    def count_and_emit(packet: Packet) -> None:
        if not packet.rows and is_gap(packet):
            gap = msgpack.unpackb(packet.data)
            LOST[gap["source"]] += gap.get("count", 1)
        emit(packet)

    return count_and_emit
