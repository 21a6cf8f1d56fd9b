"""GPM, on Hopper and later: how busy the parts of the chip were between two samples."""

import math
import struct
from typing import Any

from profiler_daemon import clock
from profiler_daemon.collectors.base import SampleBatch
from profiler_daemon.collectors.devices import Device
from profiler_daemon.collectors.nvidia.attempts import Attempts
from profiler_daemon.collectors.nvidia.binding import pynvml
from profiler_daemon.records import Series
from profiler_daemon.units import MILLISECOND

_METRICS = {
    2: ("sm_activity", "SM activity"),
    3: ("sm_occupancy", "SM occupancy"),
    5: ("tensor_activity", "Tensor activity"),
    10: ("dram_activity", "DRAM activity"),
}
_NVML_MINIMUM = 100 * MILLISECOND
_ROUNDING = 50 * MILLISECOND
_FIRST = pynvml.c_nvmlGpmMetricsGet_t.metrics.offset
_RESULTS = struct.Struct("4xId24x" * len(_METRICS))  # The status and value of each nvmlGpmMetric_t.


class Gpm:
    def __init__(self, device: Device, handle: Any, attempts: Attempts) -> None:
        self._device, self._handle, self._attempts = device, handle, attempts
        self._samples: list[Any] = []
        self._sampled_at: int | None = None
        self._window = 0
        self._series: list[Series] = []
        self._query = pynvml.c_nvmlGpmMetricsGet_t()
        self._query.version, self._query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_METRICS)
        for slot, metric in enumerate(_METRICS):
            self._query.metrics[slot].metricId = metric

    def read(self, batch: SampleBatch) -> None:
        if not self._samples and not pynvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        while len(self._samples) < 2:
            self._samples.append(pynvml.nvmlGpmSampleAlloc())
        since = self._sampled_at
        if since is not None and clock.now() - since <= _NVML_MINIMUM:
            return
        self._sampled_at = None  # After a failure, start from a fresh pair.
        self._samples.reverse()
        pynvml.nvmlGpmSampleGet(self._handle, self._samples[1])
        self._sampled_at = now = clock.now()
        if since is None:
            return
        self._query.sample1, self._query.sample2 = self._samples
        pynvml.nvmlGpmMetricsGet(self._query)
        self._fit_window(now - since)
        results = _RESULTS.unpack_from(self._query, _FIRST)
        for (name, _), series, status, percent in zip(
            _METRICS.values(), self._series, results[::2], results[1::2], strict=True
        ):
            if status or not math.isfinite(percent):
                self._attempts.fail(name, status or pynvml.NVML_ERROR_NO_DATA, now)
            else:
                self._attempts.forget(name)
                batch.add(series, percent / 100, self._device.index)

    def _fit_window(self, elapsed: int) -> None:
        """Each window is a new series, so jitter must not change it."""
        if abs(elapsed - self._window) > self._window // 5:
            self._window = round(elapsed / _ROUNDING) * _ROUNDING
            self._series = [
                self._device.series(f"{name}_ratio", title, "ratio", window=self._window)
                for name, title in _METRICS.values()
            ]

    def close(self) -> None:
        while self._samples:
            pynvml.nvmlGpmSampleFree(self._samples.pop())
