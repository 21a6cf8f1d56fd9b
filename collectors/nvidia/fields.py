"""The metrics that NVML gives as fields: many in one call, each with a status of its own."""

import ctypes
import struct
from dataclasses import dataclass

from profiler_daemon.collectors.base import SampleBatch
from profiler_daemon.collectors.devices import Device
from profiler_daemon.collectors.nvidia.attempts import Attempts
from profiler_daemon.collectors.nvidia.binding import pynvml
from profiler_daemon.records import Series
from profiler_daemon.units import KIB

INSTANT_POWER = "instant_power"
_ALL_LINKS = 0xFFFFFFFF
# nvmlFieldValue_t. The binding's own wrapper runs Python code for each member that is set or read.
_REQUEST = struct.Struct("II32x")
_REPLY = struct.Struct("24xII8s")
_VALUE_TYPES = dict(enumerate(struct.Struct(code).unpack_from for code in "dILQqiH"))


@dataclass(slots=True)
class _Field:
    metric: str
    id: int  # A number, because older bindings lack the names.
    series: Series
    scale: float = 1
    scope: int = 0
    wraps: bool = False
    last: int = 0
    carried: int = 0

    def unwrap(self, value: int) -> int:
        """The counter's width is not documented, so it is taken from the last value. Any other fall is a reset."""
        if value < self.last:
            self.carried += 1 << 32 if self.last < 1 << 32 else 1 << 64 if self.last >> 63 else self.last
        self.last = value
        return self.carried + value


class Fields:
    def __init__(self, device: Device, handle: object, attempts: Attempts) -> None:
        self._handle, self._key, self._attempts = handle, device.index, attempts

        def traffic(link: str, direction: str) -> Series:
            return device.series(f"{link.lower()}_{direction}_bytes", f"{link} {direction}", "bytes", "counter")

        def ecc(kind: str) -> Series:
            return device.series(f"ecc_{kind}_events", f"ECC errors {kind}", "events", "counter")

        self._fields = [
            _Field(INSTANT_POWER, 186, device.series("power_watts", "GPU power", "watts"), 1e-3),
            _Field("pcie_sent", 197, traffic("PCIe", "sent"), wraps=True),
            _Field("pcie_received", 198, traffic("PCIe", "received"), wraps=True),
            _Field("nvlink_sent", 138, traffic("NVLink", "sent"), KIB, _ALL_LINKS),
            _Field("nvlink_received", 139, traffic("NVLink", "received"), KIB, _ALL_LINKS),
            _Field("ecc_corrected", 3, ecc("corrected")),
            _Field("ecc_uncorrected", 4, ecc("uncorrected")),
        ]
        self._ask_for(self._fields)

    def _ask_for(self, fields: list[_Field]) -> None:
        self._asked = fields
        self._request = b"".join(_REQUEST.pack(field.id, field.scope) for field in fields)
        self._buffer = ctypes.create_string_buffer(len(self._request))

    def read(self, batch: SampleBatch, now: int) -> None:
        attempts = self._attempts
        if len(self._asked) < len(self._fields):
            self._ask_for([field for field in self._fields if attempts.is_due(field.metric, now)])
            for field in self._asked:
                attempts.forget(field.metric)
            if not self._asked:
                return
        self._buffer.raw = self._request
        try:
            get = pynvml._nvmlGetFunctionPointer("nvmlDeviceGetFieldValues")
            failure = get(self._handle, len(self._asked), self._buffer)
        except pynvml.NVMLError as error:
            failure = error.value
        for field, (kind, status, data) in zip(self._asked, _REPLY.iter_unpack(self._buffer.raw), strict=True):
            if failure or status or kind not in _VALUE_TYPES:
                attempts.fail(field.metric, failure or status or pynvml.NVML_ERROR_NOT_SUPPORTED, now)
                self._asked = []
            else:
                (value,) = _VALUE_TYPES[kind](data)
                batch.add(field.series, field.unwrap(int(value)) if field.wraps else value * field.scale, self._key)
