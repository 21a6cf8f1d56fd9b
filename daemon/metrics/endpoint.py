"""Turns /metrics on and off, and keeps trying a port that cannot be had."""

import logging
from typing import TYPE_CHECKING

from profiler_daemon.config.schema import PrometheusSettings
from profiler_daemon.daemon.collector_scheduler import CollectorScheduler
from profiler_daemon.daemon.ebpf_service import EbpfService
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.triggers.attached import AttachedJob, Step
from profiler_daemon.daemon.triggers.job_registry import JobRegistry
from profiler_daemon.errors import describe
from profiler_daemon.records import Packet, Record

if TYPE_CHECKING:
    from profiler_daemon.daemon.metrics.exporter import Exporter
    from profiler_daemon.daemon.metrics.port import Port

log = logging.getLogger(__name__)


class MetricsEndpoint:
    def __init__(self, loop: Loop, scheduler: CollectorScheduler, ebpf: EbpfService, registry: JobRegistry) -> None:
        self._loop, self._scheduler, self._ebpf, self._registry = loop, scheduler, ebpf, registry
        self._settings = PrometheusSettings()
        self._exporter: Exporter | None = None  # It outlasts being turned off, and so do its counters.
        self._port: Port | None = None
        self._failure = ""

    def configure(self, settings: PrometheusSettings) -> None:
        if settings.listen != self._settings.listen:
            self.close()
        self._settings = settings
        if self._exporter:
            self._exporter.configure(settings)
        self.tick()

    def tick(self) -> None:
        address = self._settings.listen
        if address is None or self._port:
            return
        try:
            from profiler_daemon.daemon.metrics.exporter import Exporter
            from profiler_daemon.daemon.metrics.port import Port

            if self._exporter is None:
                self._exporter = Exporter(self._loop, self._scheduler, self._ebpf, self._registry.attached)
                self._exporter.configure(self._settings)
            self._port = Port(self._loop, address, self._exporter.scrape)
        except OSError as error:
            cause = error.strerror or describe(error)
            failure = f"cannot listen on {address}: {cause.partition(' (')[0]}. Free it, or change prometheus.listen."
            if failure != self._failure:
                log.warning("%s It is tried again every 2 s.", failure)
            self._failure = failure
        else:
            self._failure = ""
            log.info("serving /metrics on %s", address)

    def receive_steps(self, job: AttachedJob, packet: Packet, steps: list[Step]) -> None:
        if steps and self._exporter and self._settings.listen:
            self._exporter.jobs.receive(job, packet, steps, self._registry.pods.find(job.process.container))

    def describe(self) -> Record:
        address = self._settings.listen
        return {
            "state": "off" if address is None else "ok" if self._port else "failed",
            "listen": address and str(address),
            "reason": self._failure or None,
            "unavailable": self._exporter.unavailable() if self._exporter and self._port else {},
        }

    def close(self) -> None:
        if self._port:
            self._port.close()
        self._port, self._failure = None, ""
