"""Finds the GPUs, and reads each in turn."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from profiler_daemon import clock
from profiler_daemon.collectors.base import Collector, Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.devices import Device
from profiler_daemon.collectors.nvidia.attempts import Attempts
from profiler_daemon.collectors.nvidia.basics import Basics, utilization_window
from profiler_daemon.collectors.nvidia.binding import pynvml
from profiler_daemon.collectors.nvidia.fields import INSTANT_POWER, Fields
from profiler_daemon.collectors.nvidia.gpm import Gpm
from profiler_daemon.collectors.nvidia.probe import NO_LIBRARY
from profiler_daemon.collectors.nvidia.usage import Usage
from profiler_daemon.collectors.nvidia.xids import Xids
from profiler_daemon.collectors.processes import Process
from profiler_daemon.units import SECOND

_REMEDIES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: NO_LIBRARY,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "NVIDIA's driver is not loaded. Run `nvidia-smi` as root to load it.",
    pynvml.NVML_ERROR_NO_PERMISSION: "the daemon may not open /dev/nvidia*. Add its user to their group.",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "NVIDIA's library and kernel module differ in version. Reboot.",
}
_IDLE = 10 * SECOND  # Beyond two intervals, with no reading.
_REOPEN_WAIT = SECOND  # Well within a reading's deadline.


class NvidiaCollector(Collector):
    """A GPU that NVML has open cannot be reset or change its MIG mode, so NVML is closed while nobody reads."""

    def __init__(self, settings: Any, roots: Roots) -> None:
        super().__init__(settings, roots)
        self._idle = _IDLE + 2 * settings.interval
        self._session: _Session | None = _Session()
        self._read_at = clock.now()
        self._reopening: Future[_Session] | None = None
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._close_when_idle, name="nvidia-idle", daemon=True).start()

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        with self._lock:
            if session := self._session or self._reopen(_REOPEN_WAIT):
                session.read(batch, {process.pid for process in processes})
            else:
                batch.lacks("start", "NVML was closed while idle, and the driver is still waking the GPUs.")
            self._read_at = clock.now()

    def _reopen(self, patience: int) -> "_Session | None":
        """On another thread, because waking the GPUs can take longer than a reading may."""
        if self._reopening is None:
            pool = ThreadPoolExecutor(1)
            self._reopening = pool.submit(_Session)
            pool.shutdown(wait=False)
        if wait([self._reopening], patience / SECOND).done:
            done, self._reopening = self._reopening, None
            self._session = done.result()
        return self._session

    def _close_when_idle(self) -> None:
        while not self._is_closed.wait(self._idle / SECOND / 4):
            with self._lock:
                if clock.now() - self._read_at > self._idle:
                    self._close_session()

    def _close_session(self) -> None:
        session, reopening, self._session, self._reopening = self._session, self._reopening, None, None
        if session:
            session.close()
        if reopening:
            reopening.add_done_callback(lambda done: None if done.exception() else done.result().close())

    def close(self) -> None:
        self._is_closed.set()
        with self._lock:
            self._close_session()


class _Session:
    """From nvmlInit to nvmlShutdown. No handle outlasts it, and the GPUs may differ in the next."""

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise UnavailableError(_REMEDIES.get(error.value, f"NVML did not start: {error}.")) from None
        self._slots: list[_Slot] = []
        try:
            self._slots = [_Slot(index) for index in range(pynvml.nvmlDeviceGetCount())]
            if not self._slots:
                raise UnavailableError("NVIDIA's driver finds no GPU. See `nvidia-smi`.")
        except BaseException:
            self.close()
            raise

    def read(self, batch: SampleBatch, pids: set[int]) -> None:
        now = clock.now()
        for slot in self._slots:
            slot.read(batch, pids, now)

    def close(self) -> None:
        for slot in self._slots:
            if slot.gpu:
                slot.gpu.close()
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


class _Slot:
    """One of NVML's indexes, whose GPU may be lost or forbidden from the start."""

    def __init__(self, index: int) -> None:
        self.gpu: _Gpu | None = None
        self._index, self._attempts = index, Attempts(index)
        # Waking a GPU can take seconds, which a collector's start is allowed and a reading is not.
        self._attempts.run("device", self._open, SampleBatch(), clock.now())

    def _open(self, batch: SampleBatch) -> None:
        self.gpu = _Gpu(self._index, self._attempts)

    def read(self, batch: SampleBatch, pids: set[int], now: int) -> None:
        if self.gpu is None:
            self._attempts.run("device", self._open, batch, now)
        if self.gpu:
            self.gpu.read(batch, pids, now)
        self._attempts.report(batch)


class _Gpu:
    def __init__(self, index: int, attempts: Attempts) -> None:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        device = Device("gpu", index, pynvml.nvmlDeviceGetUUID(handle), _pci_address(handle))
        with contextlib.suppress(pynvml.NVMLError):
            attempts.is_mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        window = utilization_window(handle)
        self._attempts = attempts
        self._basics = Basics(device, handle, window)
        self._fields = Fields(device, handle, attempts)
        self._usage = Usage(device, handle, attempts, window)
        self._gpm = Gpm(device, handle, attempts)
        self._xids = Xids(device, handle)
        self._readers = self._basics.readers | {"gpm": self._gpm.read, "xid": self._xids.read}

    def read(self, batch: SampleBatch, pids: set[int], now: int) -> None:
        attempts = self._attempts
        for metric, read in self._readers.items():
            attempts.run(metric, read, batch, now)
        self._xids.add_codes(batch)
        self._fields.read(batch, now)
        if attempts.is_due(INSTANT_POWER, now):
            attempts.forget("power")
        else:
            attempts.run("power", self._basics.power, batch, now)
        if pids:
            self._usage.read(batch, pids, now)

    def close(self) -> None:
        for part in (self._gpm, self._xids):
            with contextlib.suppress(pynvml.NVMLError):
                part.close()


def _pci_address(handle: Any) -> str:
    with contextlib.suppress(pynvml.NVMLError, ValueError):
        domain, rest = pynvml.nvmlDeviceGetPciInfo(handle).busId.lower().split(":", 1)
        return f"{int(domain, 16):04x}:{rest}"  # NVML pads the domain to eight digits.
    return ""
