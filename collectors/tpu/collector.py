"""Turns the answers of the TPU runtime's metrics service into series."""

from collections.abc import Sequence
from typing import NamedTuple

from profiler_daemon.collectors.base import Collector, Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.devices import Device
from profiler_daemon.collectors.processes import Process
from profiler_daemon.collectors.tpu import probe
from profiler_daemon.config.schema import TpuSettings
from profiler_daemon.units import SECOND

MAX_DEVICES = 256  # Any user can listen on the port, and each device that it names is more series.


class _Metric(NamedTuple):
    name: str
    title: str
    unit: str
    window: int = 0


_TOTAL = "tpu.runtime.hbm.memory.total.bytes"
_USED = "tpu.runtime.hbm.memory.usage.bytes"
_DUTY_CYCLE = "tpu.runtime.tensorcore.dutycycle.percent"
_METRICS = {
    _TOTAL: _Metric("memory_total_bytes", "TPU memory installed", "bytes"),
    _USED: _Metric("memory_used_bytes", "TPU memory used", "bytes"),
    _DUTY_CYCLE: _Metric("utilization_ratio", "TPU utilization", "ratio", window=5 * SECOND),
    "tpu.runtime.hbm.utilization.percent": _Metric("memory_utilization_ratio", "TPU memory utilization", "ratio"),
}


def _by_core(by_chip: dict[int, float], cores: list[int]) -> dict[int, float]:
    """The duty cycle is a chip's, and some chips are two devices. Each gets its chip's figure, as in tpu-info."""
    if not by_chip or len(cores) not in (len(by_chip), 2 * len(by_chip)):
        return by_chip
    values = [by_chip[chip] for chip in sorted(by_chip)]
    return {core: values[place * len(values) // len(cores)] for place, core in enumerate(cores)}


class TpuCollector(Collector):
    def __init__(self, settings: TpuSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        try:
            from profiler_daemon.collectors.tpu.service import Service
        except ImportError as error:
            raise UnavailableError(f"{probe.INSTALL} ({error})") from error
        self._services = [Service(port) for port in probe.ports(settings)]
        self._seen: set[tuple[int, int]] = set()

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        for service in self._services:  # All at once, so that stuck ones share one deadline.
            service.ask(_METRICS)
        for service in self._services:
            answers, failures = service.collect()
            if not answers:
                cause = next(iter(failures.values()))
                batch.lacks(str(service.port), f"no runtime answers on this port ({cause}). It does while a job runs.")
                continue
            for source, cause in failures.items():
                batch.lacks(f"{service.port}.{_METRICS[source].name}", f"the runtime does not report it ({cause})")
            if _DUTY_CYCLE in answers:
                cores = sorted(answers.get(_TOTAL) or answers.get(_USED) or ())
                answers[_DUTY_CYCLE] = _by_core(answers[_DUTY_CYCLE], cores)
            for source, values in answers.items():
                self._add(batch, service.port, _METRICS[source], values)

    def _add(self, batch: SampleBatch, port: int, metric: _Metric, values: dict[int, float]) -> None:
        # With a runtime for each chip, each may call its own device 0.
        label = str(port) if len(self._services) > 1 else ""
        for index, value in sorted(values.items()):
            if not 0 <= value <= (100 if metric.unit == "ratio" else 1 << 63):
                batch.lacks(f"{port}.{metric.name}", "the runtime reported an impossible value")
            elif (port, index) not in self._seen and len(self._seen) >= MAX_DEVICES:
                batch.lacks(f"{port}.devices", f"only the first {MAX_DEVICES} are read")
            else:
                self._seen.add((port, index))
                device = Device("tpu", index)
                series = device.series(metric.name, metric.title, metric.unit, window=metric.window, port=label)
                batch.add(series, value / 100 if metric.unit == "ratio" else value, index)

    def close(self) -> None:
        for service in self._services:
            service.close()
