"""The metrics that have an NVML call each."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

from profiler_daemon.collectors.base import SampleBatch
from profiler_daemon.collectors.devices import Device
from profiler_daemon.collectors.nvidia.attempts import is_lasting
from profiler_daemon.collectors.nvidia.binding import pynvml
from profiler_daemon.units import MILLISECOND, SECOND

# Idleness, and clocks that an operator chose, slow no job down unasked.
_THROTTLES = {"power_cap": 0x4, "hardware_slowdown": 0x8, "sync_boost": 0x10, "thermal": 0x60, "power_brake": 0x80}
_SHORTEST_PERIOD = SECOND // 6


def utilization_window(handle: Any) -> int:
    """NVML documents only "1/6 s to 1 s", but the spacing of the driver's own samples tells, whatever their epoch."""
    with contextlib.suppress(pynvml.NVMLError):
        _, samples = pynvml.nvmlDeviceGetSamples(handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, 0)
        stamps = sorted({int(sample.timeStamp) for sample in samples})
        if steps := sorted(after - before for before, after in itertools.pairwise(stamps)):
            period = round(steps[len(steps) // 2] / 10_000) * 10 * MILLISECOND
            return min(max(period, _SHORTEST_PERIOD), SECOND)
    return _SHORTEST_PERIOD


def _either(newer: Callable[[], Any] | None, older: Callable[[], Any]) -> Callable[[], Any]:
    """The newer call, until it proves to be absent from the driver."""

    def call() -> Any:
        nonlocal newer
        if newer:
            try:
                return newer()
            except pynvml.NVMLError as error:
                if not is_lasting(error.value):
                    raise
                value = older()
                newer = None
                return value
        return older()

    return call


class Basics:
    def __init__(self, device: Device, handle: Any, window: int) -> None:
        self._handle, self._key = handle, device.index
        series = device.series
        self._busy = series("utilization_ratio", "GPU utilization", "ratio", window=window)
        self._memory_busy = series("memory_utilization_ratio", "GPU memory utilization", "ratio", window=window)
        self._used = series("memory_used_bytes", "GPU memory used", "bytes")
        self._total = series("memory_total_bytes", "GPU memory total", "bytes")
        self._joules = series("energy_joules", "GPU energy", "joules", "counter")
        self._watts = series("power_watts", "GPU power", "watts", window=self._power_window())
        self._sm_hertz = series("clock_hertz", "GPU clock", "hertz", clock="sm")
        self._memory_hertz = series("clock_hertz", "GPU clock", "hertz", clock="memory")
        self._max_hertz = series("max_clock_hertz", "GPU clock at most", "hertz")
        self._celsius = series("temperature_celsius", "GPU temperature", "celsius")
        self._flags = [(series("throttled", "Throttled", "flag", reason=why), bits) for why, bits in _THROTTLES.items()]

        def bound(name: str, *arguments: object) -> Callable[[], Any]:
            return functools.partial(getattr(pynvml, f"nvmlDeviceGet{name}"), handle, *arguments)

        # Version 1 counts what the driver reserves as used, which nvidia-smi does not.
        self._get_memory = _either(bound("MemoryInfo", pynvml.nvmlMemory_v2), bound("MemoryInfo"))
        self._get_reasons = _either(bound("CurrentClocksEventReasons"), bound("CurrentClocksThrottleReasons"))
        self._max_megahertz = 0
        with contextlib.suppress(pynvml.NVMLError):
            self._max_megahertz = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM)
        sensor = pynvml.NVML_TEMPERATURE_GPU
        versioned = hasattr(pynvml, "nvmlDeviceGetTemperatureV1")
        self._get_celsius = _either(bound("TemperatureV1", sensor) if versioned else None, bound("Temperature", sensor))
        self.readers: dict[str, Callable[[SampleBatch], None]] = {
            "utilization": self._utilization,
            "memory": self._memory,
            "energy": self._energy,
            "sm_clock": self._sm_clock,
            "memory_clock": self._memory_clock,
            "temperature": self._temperature,
            "throttling": self._throttling,
        }

    def _power_window(self) -> int:
        """PowerUsage is a one-second average on every chip after GA100."""
        with contextlib.suppress(pynvml.NVMLError):
            return SECOND if tuple(pynvml.nvmlDeviceGetCudaComputeCapability(self._handle)) > (8, 0) else 0
        return 0

    def power(self, batch: SampleBatch) -> None:
        """For a driver that has no instant reading."""
        batch.add(self._watts, pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1e3, self._key)

    def _utilization(self, batch: SampleBatch) -> None:
        rates = pynvml.nvmlDeviceGetUtilizationRates(self._handle)
        batch.add(self._busy, rates.gpu / 100, self._key)
        batch.add(self._memory_busy, rates.memory / 100, self._key)

    def _memory(self, batch: SampleBatch) -> None:
        memory = self._get_memory()
        batch.add(self._used, memory.used, self._key)
        batch.add(self._total, memory.total, self._key)

    def _energy(self, batch: SampleBatch) -> None:
        batch.add(self._joules, pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) / 1e3, self._key)

    def _sm_clock(self, batch: SampleBatch) -> None:
        batch.add(self._sm_hertz, pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM) * 1e6, self._key)
        if self._max_megahertz:
            batch.add(self._max_hertz, self._max_megahertz * 1e6, self._key)
        else:
            batch.lacks(f"{self._key}.max_clock", "the driver does not give it.")

    def _memory_clock(self, batch: SampleBatch) -> None:
        megahertz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_MEM)
        batch.add(self._memory_hertz, megahertz * 1e6, self._key)

    def _temperature(self, batch: SampleBatch) -> None:
        batch.add(self._celsius, self._get_celsius(), self._key)

    def _throttling(self, batch: SampleBatch) -> None:
        reasons = self._get_reasons()
        for series, bits in self._flags:
            batch.add(series, 1.0 if reasons & bits else 0.0, self._key)
