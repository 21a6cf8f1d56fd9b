"""The energy that CPU packages and memory use, from the kernel's powercap files."""

from collections.abc import Sequence
from pathlib import Path

from profiler_daemon.collectors.base import Collector, Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import CollectorSettings
from profiler_daemon.errors import describe
from profiler_daemon.records import declare

_FILES = "/sys/class/powercap/intel-rapl:*/energy_uj"
_FORBIDDEN = (
    "the kernel lets only root read RAPL's energy. To allow the service, run as root after each boot: "
    f"chgrp profiler-daemon {_FILES} && chmod g+r {_FILES}"
)


def _name(folder: Path) -> str:
    """Every package has a "core" and a "dram", so a subzone goes by its parent's name too."""
    try:
        name = (folder / "name").read_text().strip()
    except OSError:
        return folder.name
    parent = folder.name.rpartition(":")[0]
    return f"{_name(folder.with_name(parent))}/{name}" if ":" in parent else name


class _Zone:
    def __init__(self, folder: Path) -> None:
        self.name = _name(folder)
        self.series = declare("rapl_energy_joules", "RAPL", "joules", "counter", "host", labels=(("zone", self.name),))
        self._folder = folder
        self._last = self._carried = 0

    def joules(self) -> float:
        count = int((self._folder / "energy_uj").read_bytes())
        if count < self._last:  # It wraps every few minutes under load.
            try:
                self._carried += int((self._folder / "max_energy_range_uj").read_bytes())
            except (OSError, ValueError):
                self._carried += self._last
        self._last = count
        return (self._carried + count) / 1e6


class RaplCollector(Collector):
    def __init__(self, settings: CollectorSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        # AMD's CPUs use this name too. The zones of intel-rapl-mmio would count a package twice.
        self._zones = [_Zone(folder) for folder in sorted(roots.sys.glob("class/powercap/intel-rapl:*"))]
        if not self._zones:
            raise UnavailableError(
                "this machine shows no RAPL zones (common in VMs). On x86 hardware, try `modprobe intel_rapl_msr`."
            )

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        forbidden = 0
        for zone in self._zones:
            try:
                batch.add(zone.series, zone.joules())
            except PermissionError:
                forbidden += 1
                batch.lacks(zone.name, _FORBIDDEN)
            except (OSError, ValueError) as error:
                batch.lacks(zone.name, f"its energy cannot be read ({describe(error)})")
        if forbidden == len(self._zones):
            raise UnavailableError(_FORBIDDEN)
