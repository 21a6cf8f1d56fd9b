"""A trace's events, as the events of planes."""

import itertools
import re
from typing import Any

import msgspec

from profiler_daemon.formats.chrome.args import args_of, is_number
from profiler_daemon.formats.chrome.columns import times_of
from profiler_daemon.formats.chrome.events import OUR_CATEGORY, as_id
from profiler_daemon.formats.chrome.reader import Event, TraceReader
from profiler_daemon.formats.source import Source
from profiler_daemon.formats.xplane.placement import Place, place_devices
from profiler_daemon.formats.xplane.space import HOST, OURS, Plane, Space, Value
from profiler_daemon.formats.xplane.survey import ON_DEVICE, RANGES, Survey
from profiler_daemon.records import MARK_PREFIX

_UNIT = re.compile(r"(.*) \(([^()]*)\)", re.DOTALL)
# Units whose usual values would not survive rounding to an integer.
_FINER = {"ratio": ("%", 100), "s/s": ("ms/s", 1000), "ms": ("us", 1000), "GiB": ("MiB", 1024)}
# XProf acts on stats with these names, where the trace meant only to show them.
_RESERVED = frozenset(("flow", "group_id", "step_name", "is_async", "counter_value"))
_LATEST = 2**62  # Picoseconds: 53 days.


class Conversion:
    """`origin` is the profile's start in Unix nanoseconds."""

    def __init__(self, trace: Survey, space: Space, origin: int) -> None:
        self.out_of_range = 0
        self._trace, self._space, self._origin = trace, space, origin
        self._places = place_devices(trace, space.names())
        self._ranges = itertools.count()
        self._lines: dict[tuple[object, ...], tuple[Plane, bytearray]] = {}

    def add(self, source: Source, *, only_ours: bool = False) -> None:
        for chunk in TraceReader(source).chunks():
            stamps, durations = (column.tolist() for column in times_of(chunk.events))
            for event, ts, dur in zip(chunk.events, stamps, durations, strict=True):
                # Kineto gives the time 0 to an event whose time it lost.
                if event.ph not in ("X", "C", "i", "I") or not ts >= self._trace.start:
                    continue
                start = (self._trace.unix(ts) - self._origin) * 1000
                duration = round(dur * 1000) * 1000 if dur > 0 else 0
                if start + duration > _LATEST:
                    self.out_of_range += 1
                elif event.ph == "C":
                    self._counter(event, max(start, 0))
                elif event.cat == OUR_CATEGORY or not (only_ours or _is_bookkeeping(event)):
                    self._slice(event, max(start, 0), duration)

    def _slice(self, event: Event, start: int, duration: int) -> None:
        key = (event.pid, str(event.tid), event.cat)
        if key not in self._lines:
            self._lines[key] = self._line_for(event)
        plane, line = self._lines[key]
        name, args = str(event.name or ""), args_of(event)
        stats = {f"{key}_" if key in _RESERVED else key: _stat(value) for key, value in args.items()}
        plane.add(line, name, start, duration, stats)
        if event.cat == RANGES:
            number = next(self._ranges)
            for counter, value in args.items():
                # CUPTI's metrics are named unit__quantity, and Kineto's own likewise.
                if "__" in counter and is_number(value):
                    about = "" if value == round(value) else f"Rounded from {value}"
                    plane.add_row(number, name, counter, start, round(value), about, "CUPTI")

    def _line_for(self, event: Event) -> tuple[Plane, bytearray]:
        pid, tid = event.pid, str(event.tid)
        name = self._trace.threads.get((pid, tid)) or tid
        place = self._places.get(pid) if event.cat in ON_DEVICE else self._device_at(pid)
        key: tuple[object, ...] = (pid, tid)
        if event.cat == OUR_CATEGORY:  # On a device's plane, XProf would count a throttle period as work.
            plane, name = self._space.plane(OURS), self._owner(pid) + name
        elif place:
            plane, name = self._space.plane(place.plane), f"Stream #{tid.removeprefix('stream ')}"
            if event.cat in ("gpu_user_annotation", "cuda_sync", RANGES):  # These overlap the stream's kernels.
                key, name = (*key, event.cat), f"{name} {event.cat}"
        else:
            plane = self._space.plane(HOST)
        return plane, plane.line(key, name, as_id(tid))

    def _device_at(self, pid: object) -> Place | None:
        """In a container, the job's pid can be a GPU's too. Only kernels are then known to be the GPU's."""
        return None if pid in self._trace.job else self._places.get(pid)

    def _owner(self, pid: object) -> str:
        """Our plane holds the tracks of several processes, whose names would clash."""
        if place := self._device_at(pid):
            return f"{place.device}: "
        name = self._trace.processes.get(pid, "")
        if name == "Host" or name.startswith("Host "):
            return "Host: "
        return "" if self._trace.job == {pid} else f"{name or 'Process'} {pid}: "

    def _counter(self, event: Event, time: int) -> None:
        place = self._device_at(event.pid)
        plane = self._space.plane(place.plane if place else OURS)
        owner = "" if place and place.plane != OURS else self._owner(event.pid)
        for key, value in args_of(event).items():
            if is_number(value):
                name = f"{event.name} {key}".rstrip()
                title, unit = match.groups() if (match := _UNIT.fullmatch(name)) else (name, "")
                plane.add_step(owner + name, unit, time, value)
                if place:
                    finer, scale = _FINER.get(unit, (unit, 1))
                    name = f"{title} ({finer})" if unit else name
                    about = f"{value:g} {unit} from {time / 1e9:.3f} ms"
                    plane.add_row("device", "profiler-daemon", name, time, round(value * scale), about, "device")


def _is_bookkeeping(event: Event) -> bool:
    return event.cat == "Trace" or event.pid in ("Traces", "") or str(event.name).startswith(MARK_PREFIX)


def _stat(value: Any) -> Value:
    if type(value) in (int, float, str):
        scalar: Value = value
        return scalar
    return msgspec.json.encode(value).decode()
