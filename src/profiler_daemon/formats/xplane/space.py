"""Building an XSpace, or adding to one. Events are serialized as they come, so memory stays near the file's size."""

import itertools
import re
from collections.abc import Hashable, Mapping
from typing import Any

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.xplane.messages import LINES, PLANES, framed, messages, stats_of

HOST = "/host:CPU"
CUSTOM = "/device:CUSTOM:"
OURS = f"{CUSTOM}profiler-daemon"
ENVIRONMENT = "Task Environment"
MOST_BYTES = 2**31 - 1

Parts = list[bytes | bytearray]
Value = int | float | str

_DEVICE = re.compile(r"/device:(GPU|TPU):([0-9]{1,9})")


def device_of(plane_name: str) -> tuple[str, int] | None:
    match = _DEVICE.fullmatch(plane_name)
    return (match[1], int(match[2])) if match else None


class Space:
    """`name` is for messages. `original` is a parsed XSpace, all of which is kept."""

    def __init__(self, name: object, original: Any = None) -> None:
        self.message = messages().XSpace() if original is None else original
        self._name, self._size = name, 0
        self._planes: dict[str, Plane] = {}

    def names(self) -> set[str]:
        return {plane.name for plane in self.message.planes}

    def plane(self, name: str) -> "Plane":
        if name not in self._planes:
            message = next((plane for plane in self.message.planes if plane.name == name), None)
            if message is None:
                message = self.message.planes.add(id=self._id_for(name), name=name)
            self._planes[name] = Plane(self, message)
        return self._planes[name]

    def _id_for(self, name: str) -> int:
        """The viewer tells devices apart by id, and custom planes likewise."""
        if device := device_of(name):
            return device[1]
        taken = {plane.id for plane in self.message.planes if plane.name.startswith(CUSTOM)}
        return next(number for number in itertools.count() if number not in taken)

    def grow(self, size: int) -> None:
        self._size += size
        self._check(self._size)

    def _check(self, size: int) -> None:
        if size > MOST_BYTES:
            raise ProfilerError(
                f"{self._name} would pass the 2 GB that protobuf, and so XProf, can read. "
                "Profile fewer steps, or without with_stack and record_shapes."
            )

    def finish(self) -> Parts:
        """The file's bytes. The space is spent afterwards."""
        parts: Parts = []
        for message in self.message.planes:
            plane = self._planes.pop(message.name, None)
            parts += framed(PLANES, message.SerializeToString(), *(plane.lines() if plane else ()))
        del self.message.planes[:]
        parts.append(self.message.SerializeToString())
        self._check(sum(map(len, parts)))
        return parts


class _Names:
    """A plane's table of event or stat names."""

    def __init__(self, entries: Any) -> None:
        self._entries = entries
        self._ids: dict[str, int] = {entry.value.name: entry.key for entry in entries}
        taken = {entry.key for entry in entries}
        self._free = (number for number in itertools.count(1) if number not in taken)

    def id_of(self, name: str) -> int:
        if (number := self._ids.get(name)) is None:
            number = self._ids[name] = next(self._free)
            self._entries.add(key=number, value={"id": number, "name": name})
        return number


class Plane:
    """Times are picoseconds from the profile's start."""

    def __init__(self, space: Space, message: Any) -> None:
        self._space, self._message = space, message
        self._line_class = messages().XLine
        self._events, self._stats = _Names(message.event_metadata), _Names(message.stat_metadata)
        self._lines: dict[Hashable, bytearray] = {}
        self._taken = {number for line in message.lines for number in (line.id, line.display_id)}
        self._free = (number for number in itertools.count(1) if number not in self._taken)
        self._device = device_of(message.name)

    def set_stats(self, stats: Mapping[str, Value]) -> None:
        """Those that the plane has already are left alone."""
        present = stats_of(self._message, self._message)
        self._put(self._message, {name: value for name, value in stats.items() if name not in present})

    def line(self, key: Hashable, name: str, number: int | None = None) -> bytearray:
        if (line := self._lines.get(key)) is None:
            # The viewer cuts an id to 32 bits.
            if number is None or number in self._taken or not 0 <= number < 2**31:
                number = next(self._free)
            self._taken.add(number)
            line = self._lines[key] = bytearray(self._line_class(id=number, name=name).SerializeToString())
        return line

    def add(self, line: bytearray, name: str, start: int, duration: int, stats: Mapping[str, Value]) -> None:
        holder = self._line_class()
        self._put(holder.events.add(metadata_id=self._events.id_of(name), offset_ps=start, duration_ps=duration), stats)
        data = holder.SerializeToString()
        self._space.grow(len(data))
        line.extend(data)

    def add_step(self, name: str, unit: str, time: int, value: float) -> None:
        """A step of a counter track, which the viewer draws only if it has exactly one stat."""
        self.add(self.line("steps", "_counters_"), name, time, 0, {unit or "value": float(value)})

    def add_row(self, key: Hashable, source: str, name: str, time: int, value: int, about: str, group: str) -> None:
        """A row of the perf_counters tool, which reads integers only, and only on a plane that has a device_id."""
        if self._device and abs(value) < 2**64:
            if ("rows", key) not in self._lines:
                self.set_stats({"device_id": self._device[1]})
            line = self.line(("rows", key), f"counters_{source}")  # The prefix keeps it out of the trace viewer.
            details = {"performance_counter_description": about, "performance_counter_sets": group}
            # The tool reads the value as unsigned.
            self.add(line, name, time, 0, {"counter_value": max(value, 0), **details})

    def lines(self) -> Parts:
        return [part for line in self._lines.values() for part in framed(LINES, line)]

    def _put(self, holder: Any, stats: Mapping[str, Value]) -> None:
        add, id_of = holder.stats.add, self._stats.id_of
        for name, value in stats.items():
            if isinstance(value, float):
                add(metadata_id=id_of(name), double_value=value)
            elif isinstance(value, str) or not -(2**63) <= value < 2**64:
                add(metadata_id=id_of(name), str_value=str(value))
            elif value < 2**63:
                add(metadata_id=id_of(name), int64_value=value)
            else:
                add(metadata_id=id_of(name), uint64_value=value)
