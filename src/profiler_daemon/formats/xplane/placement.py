"""Which plane each device of a trace belongs on.

A GPU or TPU plane changes XProf's overview, and a GPU plane hides every TPU plane. So only a device that ran
something or was measured gets one, and only where its number cannot be mistaken for another device's.
"""

from typing import NamedTuple

from profiler_daemon.formats.chrome.events import SUMMARY_KEY, as_id
from profiler_daemon.formats.xplane.space import CUSTOM, OURS, device_of
from profiler_daemon.formats.xplane.survey import Survey


class Place(NamedTuple):
    plane: str
    device: str  # What to call it on a plane that it shares.


def _place(kind: str, number: int) -> Place:
    name = f"{kind} {number}"
    return Place(f"/device:{kind}:{number}" if kind in ("GPU", "TPU") else CUSTOM + name, name)


def place_devices(trace: Survey, existing: set[str]) -> dict[object, Place]:
    """By pid. `existing` names the planes of the profile that is being added to."""
    places = {pid: _place(*device) for pid, device in trace.active.items()}
    listed = trace.member(SUMMARY_KEY, "devices")
    unmatched = []
    for entry in listed if isinstance(listed, list) else ():
        if not isinstance(entry, dict) or not isinstance(pid := entry.get("pid"), int | str) or pid in places:
            continue
        kind, number = str(entry.get("accelerator")).upper(), as_id(entry.get("device"))
        if kind == "GPU" and (in_job := as_id(entry.get("job_index"))) is not None:
            places[pid] = _place(kind, in_job)
        elif number is not None:
            unmatched.append((pid, kind, _place(kind, number)))
    planes = existing | {place.plane for place in places.values()}
    kinds = {device[0] for device in map(device_of, planes) if device}
    has_tpu = any(kind == "TPU" for _, kind, _ in unmatched)
    for pid, kind, place in unmatched:
        if kind == "TPU":
            fits = place.plane in planes or not kinds
        elif kind == "GPU":  # The job's planes are in CUDA's order, and this number is the driver's.
            fits = not kinds and not has_tpu
        else:
            fits = place.plane not in planes
        places[pid] = place if fits else Place(OURS, f"Host's {place.device}")
    return places
