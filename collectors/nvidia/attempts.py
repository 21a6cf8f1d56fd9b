"""Makes one failing call cost one metric, and keeps it from being made at every reading."""

from collections.abc import Callable

from profiler_daemon.collectors.base import SampleBatch
from profiler_daemon.collectors.nvidia.binding import pynvml
from profiler_daemon.units import MINUTE, SECOND

# Even these can change while the driver is loaded, as when MIG is turned off.
_LASTING = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: "this GPU does not support it",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "the driver is too old for it",
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH: "the driver is too old for it",
    pynvml.NVML_ERROR_INVALID_ARGUMENT: "the driver does not know it",
    pynvml.NVML_ERROR_NO_PERMISSION: "the driver does not let the daemon's user read it",
}
_LOST = "the GPU is lost. See `dmesg` for an Xid"


def is_lasting(code: int) -> bool:
    return code in _LASTING


class Attempts:
    """The failures of one GPU's metrics."""

    def __init__(self, index: int) -> None:
        self.is_mig = False
        self._index = index
        self._retry_at: dict[str, int] = {}
        self._reasons: dict[str, str] = {}

    def is_due(self, metric: str, now: int) -> bool:
        return self._retry_at.get(metric, now) <= now

    def run(self, metric: str, read: Callable[[SampleBatch], None], batch: SampleBatch, now: int) -> None:
        if metric in self._retry_at:
            if now < self._retry_at[metric]:
                return
            self.forget(metric)
        try:
            read(batch)
        except pynvml.NVMLError as error:
            self.fail(metric, error.value, now)

    def fail(self, metric: str, code: int, now: int) -> None:
        if code == pynvml.NVML_ERROR_GPU_IS_LOST:
            reason = _LOST
        else:
            reason = _LASTING.get(code) or f"NVML says: {pynvml.NVMLError(code)}"
        if self.is_mig and is_lasting(code):
            reason += " (MIG is on)"
        self._retry_at[metric] = now + (MINUTE if is_lasting(code) else SECOND)
        self._reasons[f"gpu{self._index}.{metric}"] = f"{reason}."

    def forget(self, metric: str) -> None:
        if self._retry_at.pop(metric, None) is not None:
            del self._reasons[f"gpu{self._index}.{metric}"]

    def report(self, batch: SampleBatch) -> None:
        for name, reason in self._reasons.items():
            batch.lacks(name, reason)
