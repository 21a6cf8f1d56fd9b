"""IBM AIU (Spyre) cards, from the metrics files that their runtime keeps while a job runs."""

import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from profiler_daemon.collectors.base import Collector, Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.devices import Device, find_on_pci
from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import AiuSettings
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.units import KIB, MIB, MILLISECOND, MINUTE, SECOND

MAX_CARDS = 64  # Of those that only a file's name vouches for.
_MAX_LISTED = 4096
_VENDOR, _MODELS = "0x1014", ("0x06a7", "0x06a8")  # The card, and its virtual functions.
_FILE_NAME = re.compile(r"metrics\.([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_START_A_JOB = "Start the job with AIUPTI_ENABLE_METRICS=true AIUPTI_USE_NEW_FORMAT=true."
_GRACE = 5 * SECOND
_RUNTIME, _COUNTERS = 0x10, 0x20


class _Metric(NamedTuple):
    section: int
    id: int
    name: str
    title: str
    unit: str
    scale: float
    combine: Callable[[Sequence[int]], float]  # A metric can have many words. These are IBM's rules for them.
    is_averaged: bool = False


def _mean(words: Sequence[int]) -> float:
    return sum(words) / len(words)


_METRICS = (
    _Metric(_COUNTERS, 0x10, "power_watts", "AIU power", "watts", 0.1, lambda words: words[0]),
    _Metric(_COUNTERS, 0x11, "temperature_celsius", "AIU temperature", "celsius", 0.1, max),
    _Metric(_COUNTERS, 0x12, "memory_read_bytes", "AIU memory read", "bytes", KIB, sum),
    _Metric(_COUNTERS, 0x13, "memory_written_bytes", "AIU memory write", "bytes", KIB, sum),
    _Metric(_COUNTERS, 0x14, "pcie_in_bytes", "AIU PCIe in", "bytes", KIB, sum),
    _Metric(_COUNTERS, 0x15, "pcie_out_bytes", "AIU PCIe out", "bytes", KIB, sum),
    _Metric(_COUNTERS, 0x16, "rdma_read_bytes", "AIU RDMA read", "bytes", KIB, sum),
    _Metric(_COUNTERS, 0x17, "rdma_written_bytes", "AIU RDMA write", "bytes", KIB, sum),
    _Metric(_RUNTIME, 0x81, "memory_used_bytes", "AIU memory used", "bytes", MIB, _mean, is_averaged=True),
    _Metric(_RUNTIME, 0x82, "memory_peak_bytes", "AIU memory peak", "bytes", MIB, max),
)


def _window(interval: int) -> int:
    """To one digit and within bounds, because each window is another series and the file chooses it."""
    return interval and int(float(f"{min(max(interval, 10 * MILLISECOND), MINUTE):.0e}"))


class AiuCollector(Collector):
    def __init__(self, settings: AiuSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        self._folder = Path(settings.folder)
        self._cards = find_on_pci(roots.sys, _VENDOR, _MODELS)
        self._goes_by_names = not self._cards
        # Otherwise any user of any host could invent a device by writing to /tmp.
        if not self._cards and self._folder == Path(AiuSettings().folder):
            raise UnavailableError(
                "no IBM AIU was found. If sysfs does not show yours, "
                "set collectors.aiu.folder to a folder other than /tmp that holds its metrics files."
            )

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        if self._goes_by_names:
            self._list(batch)
        for index, address in enumerate(self._cards):
            path = self._folder / f"metrics.{address}"
            try:
                self._add(batch, Device("aiu", index, pci=address), path)
            except FileNotFoundError:
                batch.lacks(str(index), f"there is no {path}. {_START_A_JOB}")
            except PermissionError:
                batch.lacks(str(index), f"the daemon may not read {path}. Start the job with `umask 022`.")
            except (OSError, ProfilerError) as error:
                batch.lacks(str(index), f"{path} is ignored: {describe(error)}")

    def _list(self, batch: SampleBatch) -> None:
        """A card keeps its index once it has one, so that its series outlive the job."""
        try:
            with os.scandir(self._folder) as entries:
                matches = [_FILE_NAME.fullmatch(entry.name) for entry in itertools.islice(entries, _MAX_LISTED)]
        except OSError as error:
            batch.lacks("files", f"{describe(error)}. Check collectors.aiu.folder.")
            return
        cards = self._cards + sorted({match[1] for match in matches if match}.difference(self._cards))
        self._cards = cards[:MAX_CARDS]
        if not cards:
            batch.lacks("files", f"{self._folder} has no metrics files. {_START_A_JOB}")
        elif len(cards) > MAX_CARDS:
            batch.lacks("files", f"only {MAX_CARDS} are read. Remove the others from {self._folder}, and restart.")

    def _add(self, batch: SampleBatch, device: Device, path: Path) -> None:
        from profiler_daemon.collectors import aiu_file  # Most hosts never need it.

        sections = aiu_file.parse(aiu_file.read(path))
        now = time.time_ns()
        # The file outlives its job, and its mtime need not move while it is mapped.
        fresh = {
            section_id: section
            for section_id, section in sections.items()
            if section_id in (_RUNTIME, _COUNTERS)
            and -_GRACE < now - section.time < _GRACE + min(2 * section.interval, MINUTE)
        }
        if not fresh:
            raise ProfilerError("no job is updating it")
        for metric in _METRICS:
            section = fresh.get(metric.section)
            if section and metric.id in section.words:
                window = _window(section.interval) if metric.is_averaged else 0
                series = device.series(metric.name, metric.title, metric.unit, window=window)
                batch.add(series, metric.combine(section.words[metric.id]) * metric.scale, device.index)
            else:
                batch.lacks(f"{device.index}.{metric.name}", "the runtime is not reporting it")
