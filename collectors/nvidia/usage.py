"""What each followed process uses of one GPU. The driver lists everyone's, and the rest goes no further than here."""

from typing import Any

from profiler_daemon.collectors.base import SampleBatch
from profiler_daemon.collectors.devices import Device
from profiler_daemon.collectors.nvidia.attempts import Attempts
from profiler_daemon.collectors.nvidia.binding import pynvml


class Usage:
    def __init__(self, device: Device, handle: Any, attempts: Attempts, window: int) -> None:
        self._handle, self._attempts = handle, attempts
        self._bytes = device.series("process_memory_bytes", "GPU memory", "bytes", scope="process")
        self._busy = device.series(
            "process_utilization_ratio", "GPU utilization", "ratio", scope="process", window=window
        )
        self._followed: set[int] = set()
        self._present: set[int] = set()
        self._seen_until = 0

    def read(self, batch: SampleBatch, pids: set[int], now: int) -> None:
        self._followed, self._present = pids, set()
        self._attempts.run("process_memory", self._memory, batch, now)
        if self._present:
            self._attempts.run("process_utilization", self._utilization, batch, now)

    def _memory(self, batch: SampleBatch) -> None:
        sizes: dict[int, list[Any]] = {}  # Under MIG a process is listed once for each instance.
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses_v3(self._handle):
            if process.pid in self._followed:
                sizes.setdefault(process.pid, []).append(process.usedGpuMemory)
        self._present = set(sizes)
        for pid, parts in sizes.items():
            if None in parts:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_DATA)
            batch.add(self._bytes, sum(parts), pid, about=pid)

    def _utilization(self, batch: SampleBatch) -> None:
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, self._seen_until)
        except pynvml.NVMLError as error:
            if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):  # The driver has no new sample.
                return
            raise
        latest = {}
        for stamp, pid, percent in sorted((each.timeStamp, each.pid, each.smUtil) for each in samples):
            self._seen_until = max(self._seen_until, stamp)
            latest[pid] = percent
        for pid in self._present.intersection(latest):
            batch.add(self._busy, latest[pid] / 100, pid, about=pid)
