"""The counters of many threads: read now, and turned into records later."""

from array import array
from collections.abc import Sequence

from profiler_daemon import records
from profiler_daemon.collectors.base import Rows
from profiler_daemon.collectors.perf import counters
from profiler_daemon.collectors.perf.counters import HEADER, Counters, Group, Tally
from profiler_daemon.records import Packet


class CounterTable:
    """While no group has been multiplexed, the kernel's values are the totals, and go out with no arithmetic.

    Take the `packets` before adding or removing a thread.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.threads: dict[int, Counters] = {}
        encodings = [encoding for group in groups for encoding in group]
        self.series = {each.name: each.series("counter", "thread", accuracy="sampled") for each in encodings}
        self.cost = len(encodings)  # Descriptors for one thread.
        self._groups = groups
        self._widths = [HEADER + len(group) for group in groups]
        self._size = 8 * max(self._widths, default=0)
        self._needs_sums = len(self.series) < len(encodings) or any(each.scale != 1 for each in encodings)
        self._leaders: list[int] = []  # Each thread's in turn.
        self._times: list[int] = []
        self._readings: list[bytes] = []  # Each leader's, for each time.
        self._untallied: list[bytes] = []

    def add(self, tid: int) -> None:
        self._catch_up()
        self.threads[tid] = Counters(self._groups, tid, -1)
        self._leaders = []

    def remove(self, tid: int) -> Tally:
        self._catch_up()
        removed = self.threads.pop(tid)
        removed.close()
        self._leaders = []
        return removed.tally

    def read(self, time: int) -> None:
        self._leaders = self._leaders or [leader for each in self.threads.values() for leader in each.leaders]
        if self._leaders:
            self._readings += counters.read_packed(self._leaders, self._size)
            self._times.append(time)

    def packets(self) -> list[Packet]:
        """All that was read since the last call."""
        times, readings, count = self._times, self._readings, len(self._leaders)
        self._times, self._readings = [], []
        if not times:
            return []
        if plain := self._plain(times, readings):
            self._untallied = readings[-count:]
            return plain
        self._catch_up()
        tallied = (self._tally(readings[start : start + count]) for start in range(0, len(readings), count))
        return [rows.packet(time) for time, rows in zip(times, tallied, strict=True) if rows.series]

    def _plain(self, times: list[int], readings: list[bytes]) -> list[Packet] | None:
        """One for each group. None if a group was multiplexed or detached."""
        if self._needs_sums:
            return None
        packets = []
        for index, (group, width) in enumerate(zip(self._groups, self._widths, strict=True)):
            words = array("Q", b"".join(readings[index :: len(self._groups)]))
            if len(words) != width * len(self.threads) * len(times) or words[1::width] != words[2::width]:
                return None
            for dropped in range(HEADER):
                del words[:: width - dropped]
            packets.append(self._packet(group, times, words))
        return packets

    def _packet(self, group: Group, times: list[int], values: "array[int]") -> Packet:
        series = tuple(self.series[each.name] for each in group)
        keys = b"".join([tid.to_bytes(4, "little") * len(group) for tid in self.threads])
        rows = len(values) // len(times)
        record = {
            "type": "samples",
            "rows": len(values),
            "series": array("I", [each.id for each in series]).tobytes() * (len(values) // len(group)),
            "time": b"".join([time.to_bytes(8, "little") * rows for time in times]) if times[1:] else times[0],
            "key": keys * len(times),
            "value": array("d", values.tolist()).tobytes(),
        }
        return Packet(records.pack(record), series, len(values), times[0], times[-1])

    def _tally(self, readings: list[bytes]) -> Rows:
        rows, unpacked = Rows(), map(counters.unpack, readings)
        for tid, each in self.threads.items():
            for name, count in (each.account([next(unpacked) for _ in self._groups]) or {}).items():
                rows.add(self.series[name], count, tid)
        return rows

    def _catch_up(self) -> None:
        """Tell each thread's tally how far it was counted in full, so that only what follows is scaled."""
        if self._untallied:
            self._tally(self._untallied)
            self._untallied = []

    def close(self) -> None:
        self._leaders, self._times, self._readings, self._untallied = [], [], [], []
        while self.threads:
            self.threads.popitem()[1].close()
