"""The devices of a recording, and which of them is the one that a trace shows under a pid.

A job numbers only the devices that it may see, in an order of its own, so equal numbers prove nothing.
"""

from dataclasses import dataclass, field
from typing import Any

from profiler_daemon.analysis.attribution.processes import Process
from profiler_daemon.formats.chrome.device_pids import DevicePid, Survey
from profiler_daemon.formats.chrome.events import NEW_IDS
from profiler_daemon.formats.recording.model import Recording, Segment, Series
from profiler_daemon.formats.recording.wire import IDENTITY

_FIRST_OWN_PID = 3 * NEW_IDS


@dataclass(eq=False)
class Device:
    kind: str
    index: str
    uuid: str
    pci: str
    series: list[tuple[Segment, Series]] = field(default_factory=list)

    def of_process(self, process: Process) -> list[Series]:
        return [
            series
            for segment, series in self.series
            if segment is process.segment and series.about.scope == "process" and process.key in series.points
        ]


@dataclass
class Placement:
    device: Device
    pid: int  # Of its tracks.
    matched: str | None = None
    job_index: int | None = None

    def report(self) -> dict[str, Any]:
        device = self.device
        found = {"pid": self.pid, "accelerator": device.kind, "device": device.index}
        job_index = {} if self.job_index is None else {"job_index": self.job_index}
        return found | ({"uuid": device.uuid} if device.uuid else {}) | {"matched": self.matched} | job_index


@dataclass
class Layout:
    placements: list[Placement] = field(default_factory=list)
    unmatched: list[DevicePid] = field(default_factory=list)
    not_shown: int = 0

    def matched(self) -> list[Device]:
        return [each.device for each in self.placements if each.matched]

    def report(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "devices": [each.report() for each in self.placements],
            "devices_not_shown": self.not_shown,
        }
        return {key: value for key, value in found.items() if value}

    def unavailable(self) -> dict[str, str]:
        if not self.unmatched:
            return {}
        pids = ", ".join(str(each.pid) for each in self.unmatched)
        return {
            "device_match": f"nothing says which of the host's devices ran the kernels under pid {pids}, "
            "so their tracks are in groups of their own, and steps have no energy"
        }


def devices_of(recording: Recording) -> list[Device]:
    found: dict[tuple[str, ...], Device] = {}
    for segment in recording.segments:
        for series in segment.series:
            if "accelerator" in series.about.labels and series.points:
                kind, index, uuid, pci = identity = tuple(series.about.labels.get(label, "") for label in IDENTITY)
                found.setdefault(identity, Device(kind, index, uuid, pci)).series.append((segment, series))
    return sorted(found.values(), key=lambda each: (each.kind, len(each.index), each.index, each.uuid, each.pci))


def lay_out(devices: list[Device], recording: Recording, processes: list[Process], survey: Survey) -> Layout:
    job, pids = survey.job(), survey.devices()
    notes = [note for note in recording.notes if note.devices and note.pid in job]
    named = {
        int(index): _named(devices, names)
        for note in notes
        for index, names in note.devices.items()
        if index.isdecimal() and len(index) < 10
    }
    listed = [each for each in devices if any(each.of_process(process) for process in processes if process.pid in job)]
    is_by_index = not any(note.renumbered for note in notes)
    # A number that the job does not have shows that its profiler counts in some other way.
    is_by_index = is_by_index and all(each.number in named for each in pids)

    layout = Layout()
    for pid in pids:
        is_alone = not any(other != pid and other.kinds == pid.kinds for other in pids)
        placement = _match(pid, devices, named, listed, is_by_index=is_by_index, is_alone=is_alone)
        if placement and placement.device not in layout.matched():
            placement.job_index = next((index for index in named if named[index] is placement.device), None)
            layout.placements.append(placement)
        elif any(pid.admits(device.kind) for device in devices):
            layout.unmatched.append(pid)

    # Other jobs' devices would bury this one's, so they are left out where it is known which are its own.
    matched = layout.matched()
    settled = {device.kind for device in matched if not any(pid.admits(device.kind) for pid in layout.unmatched)}
    own = listed or [device for device in named.values() if device and all(named.values())]
    for number, device in enumerate(devices):
        if device in matched:
            continue
        if device in listed or not (
            device.kind in settled or (device not in own and any(each.kind == device.kind for each in own))
        ):
            layout.placements.append(Placement(device, _FIRST_OWN_PID + number))
        else:
            layout.not_shown += 1
    return layout


def _match(
    pid: DevicePid,
    devices: list[Device],
    named: dict[int, Device | None],
    listed: list[Device],
    *,
    is_by_index: bool,
    is_alone: bool,
) -> Placement | None:
    devices = [each for each in devices if pid.admits(each.kind)]
    listed = [each for each in listed if each in devices]
    only_listed = listed[0] if is_alone and len(listed) == 1 else None
    said = named[pid.number] if is_by_index else next(iter(named.values())) if is_alone and len(named) == 1 else None
    # The driver has seen where the job runs, which outweighs a profiler's number.
    if said and said in devices and only_listed in (None, said):
        return Placement(said, pid.pid, "job")
    if only_listed:
        return Placement(only_listed, pid.pid, "process list")
    if is_alone and len(devices) == 1:
        [only] = devices
        # A job that names only devices that were not recorded does not run on this one.
        if not named or only in named.values() or not (only.uuid or only.pci):
            return Placement(only, pid.pid, "only device")
    return None


def _named(devices: list[Device], names: list[str]) -> Device | None:
    for name in filter(None, map(str.lower, names)):
        found = [each for each in devices if name in (each.uuid.lower(), each.pci.lower())]
        found = found or [each for each in devices if each.uuid.lower().startswith(name)]
        if len(found) == 1:
            return found[0]
    return None
