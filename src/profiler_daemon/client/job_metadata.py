"""What only the job can add to a recording: who it is, which devices its indices mean, and torch_xla's metrics."""

import contextlib
import os
import sys

from profiler_daemon import jobs, records
from profiler_daemon.client import xla
from profiler_daemon.client.identity import own_identity
from profiler_daemon.client.settings import settings_note
from profiler_daemon.errors import describe
from profiler_daemon.records import Record


def _is_renumbered() -> bool:
    """ROCm's tracer counts CPU sockets as devices too, so its numbers are not the job's. Only used ones can be told."""
    return bool(getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None))


def device_map() -> dict[str, list[str]]:
    """Never initialises CUDA. A job that has not done so has no kernels to place tracks beside."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return jobs.visible_devices(os.environ)
    found = {}
    for index in range(cuda.device_count()):
        if _is_renumbered() and not cuda.memory_reserved(index):
            continue
        device, names = cuda.get_device_properties(index), []
        with contextlib.suppress(AttributeError):
            names.append(f"GPU-{device.uuid}")
        with contextlib.suppress(AttributeError):  # A MIG instance, or an AMD card, is known by this alone.
            names.append(f"{device.pci_domain_id:04x}:{device.pci_bus_id:02x}:{device.pci_device_id:02x}.0")
        found[str(index)] = names
    return found


class JobMetadata:
    """From when it is made until `records` is called. It never raises."""

    def __init__(self) -> None:
        self._watch: xla.XlaWatch | None = None
        self._had_xla = xla.binding() is not None
        with contextlib.suppress(Exception):
            self._watch = xla.XlaWatch() if self._had_xla else None

    def catch_up(self) -> None:
        """Call just before the trace ends. What is first read after that falls outside it."""
        with contextlib.suppress(Exception):
            if self._watch:
                self._watch.read()

    def records(self, offset: int) -> list[Record]:
        found = [jobs.identity_note(os.getpid(), own_identity()), settings_note()]
        try:
            if devices := device_map():
                note = {"pid": os.getpid(), "devices": devices, "renumbered": _is_renumbered()}
                found.append({"type": "note", "source": "client", **note})
        except Exception as error:
            found.append(records.unavailable("device_map", describe(error)))
        try:
            if xla.binding() is not None:  # If it was imported meanwhile, its rings still hold the last samples.
                found += (self._watch or xla.XlaWatch(from_its_start=not self._had_xla)).records(offset)
        except Exception as error:
            found.append(records.unavailable("xla", f"torch_xla's metrics cannot be read: {describe(error)}"))
        return found
