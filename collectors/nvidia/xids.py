"""Xid errors, which the driver queues until they are asked for."""

from collections import Counter
from typing import Any

from profiler_daemon.collectors.base import SampleBatch
from profiler_daemon.collectors.devices import Device
from profiler_daemon.collectors.nvidia.binding import pynvml

_MOST_AT_ONCE = 64  # A storm must not hold up the reading. The rest wait for the next.


class Xids:
    def __init__(self, device: Device, handle: Any) -> None:
        self._device, self._handle = device, handle
        self._total = device.series("xid_events", "Xid errors", "events", "counter")
        self._counts: Counter[int] = Counter()
        self._queue: Any = None
        self._is_registered = False

    def read(self, batch: SampleBatch) -> None:
        if self._queue is None:
            self._queue = pynvml.nvmlEventSetCreate()
        if not self._is_registered:
            pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, self._queue)
            self._is_registered = True
        try:
            for _ in range(_MOST_AT_ONCE):
                self._counts[pynvml.nvmlEventSetWait_v2(self._queue, 0).eventData] += 1
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                raise
        batch.add(self._total, sum(self._counts.values()), self._device.index)

    def add_codes(self, batch: SampleBatch) -> None:
        """Apart from `read`, because the Xid that tells why a GPU was lost matters most once its calls fail."""
        for code, count in self._counts.items():
            series = self._device.series("xid_seen_events", "Xid errors seen", "events", xid=str(code))
            batch.add(series, count, self._device.index)

    def close(self) -> None:
        if self._queue is not None:
            pynvml.nvmlEventSetFree(self._queue)
