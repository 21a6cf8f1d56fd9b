"""AMD GPUs, from amdgpu's sysfs files, so that ROCm need not be installed."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from profiler_daemon.collectors.base import Collector, Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.devices import Device
from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import CollectorSettings
from profiler_daemon.errors import describe

_VENDOR = "0x1002"


class _Gauge(NamedTuple):
    name: str
    title: str
    unit: str
    divisor: int
    files: tuple[str, ...]  # The first that can be read is used.
    clock: str = ""


_HWMON = "hwmon/hwmon*/"
_GAUGES = (
    _Gauge("utilization_ratio", "GPU utilization", "ratio", 100, ("gpu_busy_percent",)),
    _Gauge("memory_utilization_ratio", "GPU memory utilization", "ratio", 100, ("mem_busy_percent",)),
    _Gauge("memory_used_bytes", "GPU memory used", "bytes", 1, ("mem_info_vram_used",)),
    _Gauge("memory_total_bytes", "GPU memory installed", "bytes", 1, ("mem_info_vram_total",)),
    _Gauge("power_watts", "GPU power", "watts", 10**6, (f"{_HWMON}power1_input", f"{_HWMON}power1_average")),
    _Gauge("power_limit_watts", "GPU power limit", "watts", 10**6, (f"{_HWMON}power1_cap",)),
    _Gauge("clock_hertz", "GPU clock", "hertz", 1, (f"{_HWMON}freq1_input",), clock="sm"),
    _Gauge("clock_hertz", "GPU clock", "hertz", 1, (f"{_HWMON}freq2_input",), clock="memory"),
    # The junction is what throttles, and all that an MI300 has. Older cards have only the edge.
    _Gauge("temperature_celsius", "GPU temperature", "celsius", 1000, (f"{_HWMON}temp2_input", f"{_HWMON}temp1_input")),
    _Gauge("memory_temperature_celsius", "GPU memory temperature", "celsius", 1000, (f"{_HWMON}temp3_input",)),
)


class _Layout(NamedTuple):
    """Offsets in one version of the kernel's struct gpu_metrics. 0 where it has no such field."""

    energy: int
    throttle_bits: int = 0  # indep_throttle_status. The bits of plain throttle_status differ from chip to chip.
    residencies: int = 0


_LAYOUTS = {
    (1, 3): _Layout(24, throttle_bits=112),
    (1, 4): _Layout(24),
    (1, 5): _Layout(88),
    (1, 6): _Layout(16, residencies=36),
    (1, 7): _Layout(24, residencies=44),
    (1, 8): _Layout(24, residencies=44),
}
_THROTTLE_BITS = {"power_cap": 0xFFFF, "current": 0xFFFF << 16, "thermal": 0xFFFF << 32}
_RESIDENCIES = ("thermal", "power_cap", "thermal", "thermal", "thermal")  # PROCHOT, PPT, socket, regulator and HBM.
_UNSET_32, _UNSET_64 = (1 << 32) - 1, (1 << 64) - 1  # The driver fills the table with ones first.
_COUNTS_A_JOULE = 1 << 16


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _first_number(paths: Sequence[Path]) -> int:
    for path in paths[:-1]:
        if (text := _text(path)).isdecimal():
            return int(text)
    return int(paths[-1].read_bytes())


class _Card:
    def __init__(self, index: int, folder: Path) -> None:
        serial = _text(folder / "unique_id")
        self._device = device = Device("gpu", index, serial and f"GPU-{serial}", folder.name)
        self._folder = folder
        self._gauges = [
            (
                gauge,
                device.series(gauge.name, gauge.title, gauge.unit, clock=gauge.clock),
                [path for file in gauge.files for path in folder.glob(file)],
            )
            for gauge in _GAUGES
        ]
        self._energy = device.series("energy_joules", "GPU energy", "joules", "counter")
        self._last_energy = self._carried_energy = 0
        self._last_residencies: tuple[int, ...] = ()

    def sample(self, batch: SampleBatch) -> None:
        index = self._device.index
        if _text(self._folder / "power/runtime_status") == "suspended":
            batch.lacks(str(index), "it is asleep, and reading it would keep it awake")
            return
        for gauge, series, paths in self._gauges:
            name = f"{gauge.clock}_{gauge.name}".lstrip("_")
            try:
                if paths:
                    batch.add(series, _first_number(paths) / gauge.divisor, index)
                else:
                    self._lacks(batch, name, f"there is no {gauge.files[0]}")
            except (OSError, ValueError) as error:
                self._lacks(batch, name, describe(error))
        try:
            table = (self._folder / "gpu_metrics").read_bytes()
            version = struct.unpack_from("2xBB", table)
            if layout := _LAYOUTS.get(version):
                self._add_energy(batch, struct.unpack_from("=Q", table, layout.energy)[0])
                self._add_throttling(batch, table, layout)
            else:
                batch.lacks(
                    f"{index}.gpu_metrics", "energy and throttling are not read from version {}.{}".format(*version)
                )
        except (OSError, struct.error) as error:
            self._lacks(batch, "gpu_metrics", describe(error))

    def _lacks(self, batch: SampleBatch, name: str, cause: str) -> None:
        batch.lacks(f"{self._device.index}.{name}", f"this card or driver does not offer it ({cause})")

    def _add_energy(self, batch: SampleBatch, count: int) -> None:
        if count in (0, _UNSET_64):
            self._lacks(batch, "energy_joules", "its firmware leaves it unset")
            return
        if count < self._last_energy:  # Some firmware counts in 32 bits. Otherwise the GPU was reset.
            has_wrapped = 1 << 31 <= self._last_energy <= _UNSET_32
            self._carried_energy += 1 << 32 if has_wrapped else self._last_energy
        self._last_energy = count
        batch.add(self._energy, (self._carried_energy + count) / _COUNTS_A_JOULE, self._device.index)

    def _add_throttling(self, batch: SampleBatch, table: bytes, layout: _Layout) -> None:
        flags: dict[str, bool] = {}
        if layout.throttle_bits and (bits := struct.unpack_from("=Q", table, layout.throttle_bits)[0]) != _UNSET_64:
            flags = {reason: bool(bits & mask) for reason, mask in _THROTTLE_BITS.items()}
        elif layout.residencies and {*(counts := struct.unpack_from("=5I", table, layout.residencies))} != {_UNSET_32}:
            # Each grows while its limit holds the clock down, so the first reading says nothing.
            for reason, before, now in zip(_RESIDENCIES, self._last_residencies, counts, strict=False):
                flags[reason] = flags.get(reason, False) or now != before
            self._last_residencies = counts
        else:
            self._lacks(batch, "throttled", "its gpu_metrics gives no reasons")
        for reason, flag in flags.items():
            series = self._device.series("throttled", "Throttled", "flag", reason=reason)
            batch.add(series, flag, self._device.index)


class AmdCollector(Collector):
    def __init__(self, settings: CollectorSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        self._links: set[Path] = set()
        self._cards: list[_Card] = []

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        # At boot the driver takes seconds over each card, so the first listing may not have them all.
        links = {card / "device" for card in self.roots.sys.glob("class/drm/card*") if card.name[4:].isdecimal()}
        if links != self._links:
            # In PCI order, as amd-smi numbers them. A card's own number also counts other vendors' cards.
            folders = {link.resolve() for link in links if _text(link / "vendor") == _VENDOR}
            self._cards = [_Card(*each) for each in enumerate(sorted(folders, key=lambda folder: folder.name))]
            self._links = links
        if not self._cards:
            raise UnavailableError("no AMD GPU was found. If there is one, load the amdgpu driver.")
        for card in self._cards:
            card.sample(batch)
