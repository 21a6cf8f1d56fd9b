"""InfiniBand and RoCE port counters. RDMA traffic bypasses the kernel, so /proc/net/dev does not count it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from profiler_daemon.collectors.base import Collector, Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.processes import Process, read
from profiler_daemon.config.schema import CollectorSettings
from profiler_daemon.errors import describe
from profiler_daemon.records import Series, declare

_WORD = 4  # The standard data counters count words of this many bytes.
_NARROW = 1 << 32


class _Metric(NamedTuple):
    name: str
    title: str
    files: dict[str, int]  # With their scales. The first that exists is read.
    unit: str = "events"
    is_expected: bool = False  # The others depend on the driver and the link, so their absence is no news.


# A read can cost a command to the adapter's firmware, so these are only the counters that explain a slow collective.
_METRICS = (
    _Metric("received_bytes", "RDMA in", {"counters/port_rcv_data": _WORD, "hw_counters/rx_bytes": 1}, "bytes", True),
    _Metric("sent_bytes", "RDMA out", {"counters/port_xmit_data": _WORD, "hw_counters/tx_bytes": 1}, "bytes", True),
    _Metric("received_packets", "RDMA packets in", {"counters/port_rcv_packets": 1, "hw_counters/rx_pkts": 1}),
    _Metric("sent_packets", "RDMA packets out", {"counters/port_xmit_packets": 1, "hw_counters/tx_pkts": 1}),
    _Metric("send_wait_ticks", "RDMA send waits", {"counters/port_xmit_wait": 1}),
    _Metric("send_discards", "RDMA send discards", {"counters/port_xmit_discards": 1}),
    _Metric("receive_errors", "RDMA receive errors", {"counters/port_rcv_errors": 1}),
    _Metric("symbol_errors", "RDMA symbol errors", {"counters/symbol_error": 1}),
    _Metric("link_downs", "RDMA link downs", {"counters/link_downed": 1}),
    _Metric("ecn_marked_packets", "RoCE packets marked by ECN", {"hw_counters/np_ecn_marked_roce_packets": 1}),
    _Metric("congestion_notices_sent", "RoCE congestion notices sent", {"hw_counters/np_cnp_sent": 1}),
    _Metric("congestion_notices_handled", "RoCE congestion notices handled", {"hw_counters/rp_cnp_handled": 1}),
    _Metric("out_of_buffer_drops", "RDMA drops for want of a buffer", {"hw_counters/out_of_buffer": 1}),
    _Metric("out_of_sequence_packets", "RDMA packets out of sequence", {"hw_counters/out_of_sequence": 1}),
    _Metric("ack_timeouts", "RDMA ack timeouts", {"hw_counters/local_ack_timeout_err": 1}),
)


class _Counter:
    def __init__(self, series: Series, path: Path, scale: int) -> None:
        self.series, self._path, self._scale = series, str(path), scale
        self._is_drivers = path.parent.name == "hw_counters"
        self._last = self._carried = 0

    def total(self) -> int | None:
        """None if it is full: InfiniBand's own 32-bit counters stop there, and would read as an idle link."""
        count = int(read(self._path))
        if count < self._last:  # A driver's 32-bit counter wrapped, or someone reset it.
            has_wrapped = _NARROW // 2 <= self._last < _NARROW and self._is_drivers
            self._carried += _NARROW if has_wrapped else self._last
        self._last = count
        if count == _NARROW - 1 and not self._is_drivers:
            return None
        return (self._carried + count) * self._scale


class _Port:
    def __init__(self, folder: Path) -> None:
        labels = (("device", folder.parents[1].name), ("port", folder.name))
        self._name = "/".join(value for _, value in labels)
        self._state = folder / "state"
        self._counters: dict[str, _Counter] = {}
        for metric in _METRICS:
            present = [file for file in metric.files if (folder / file).exists()]
            if present or metric.is_expected:
                file = (present or list(metric.files))[0]
                series = declare(f"rdma_{metric.name}", metric.title, metric.unit, "counter", "host", labels=labels)
                self._counters[f"{self._name}.{metric.name}"] = _Counter(series, folder / file, metric.files[file])

    def sample(self, batch: SampleBatch) -> None:
        if self._is_down():
            batch.lacks(self._name, "its link is down")
            return
        for name, counter in self._counters.items():
            try:
                total = counter.total()
            except (OSError, ValueError) as error:
                batch.lacks(name, f"the driver does not offer it ({describe(error)})")
                continue
            if total is None:
                batch.lacks(name, "its 32-bit counter is full. Reset it with `perfquery -R`.")
            else:
                batch.add(counter.series, total)

    def _is_down(self) -> bool:
        try:
            return b"DOWN" in self._state.read_bytes()
        except OSError:
            return False


class RdmaCollector(Collector):
    def __init__(self, settings: CollectorSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        self._ports: dict[Path, _Port] = {}

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        # Listed each time, because virtual functions come and go with containers.
        folders = sorted(self.roots.sys.glob("class/infiniband/*/ports/*"))
        self._ports = {folder: self._ports.get(folder) or _Port(folder) for folder in folders}
        if not self._ports:
            raise UnavailableError(
                "no InfiniBand or RoCE port was found. If there is an adapter, load its RDMA driver, such as mlx5_ib."
            )
        for port in self._ports.values():
            port.sample(batch)
