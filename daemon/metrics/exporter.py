"""Answers scrapes. The loop only gathers numbers, and one thread at a time turns them into text."""

import logging
import threading
from collections.abc import Callable, Container, Iterable

from profiler_daemon import clock, records
from profiler_daemon.collectors.processes import Process
from profiler_daemon.collectors.registry import COLLECTORS
from profiler_daemon.config.schema import MAX_INTERVAL, PrometheusSettings
from profiler_daemon.daemon.collector_scheduler import CollectorScheduler, Delivery
from profiler_daemon.daemon.ebpf_service import EbpfService
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.metrics import health
from profiler_daemon.daemon.metrics.jobs import Jobs
from profiler_daemon.daemon.metrics.page import Page, Text
from profiler_daemon.daemon.metrics.readings import Readings
from profiler_daemon.units import SECOND

log = logging.getLogger(__name__)

_REUSE = 20  # A text serves for this many times what it took to make, so a flood of scrapes makes few.


class Exporter:
    is_waiting = False

    def __init__(
        self, loop: Loop, scheduler: CollectorScheduler, ebpf: EbpfService, attached: Container[Process]
    ) -> None:
        self.jobs = Jobs(attached)
        self._loop, self._scheduler, self._ebpf = loop, scheduler, ebpf
        self._settings = PrometheusSettings()
        self._readings = {name: Readings(name) for name, entry in COLLECTORS.items() if not entry.needs_processes}
        self._waiting: list[Callable[[Text | None], None]] = []
        self._text: Text | None = None
        self._good_until = 0
        self._has_failed = False

    def configure(self, settings: PrometheusSettings) -> None:
        self._settings = self.jobs.settings = settings
        self._good_until = 0
        self._scheduler.remove(self)
        if settings.listen:
            self._scheduler.add(self)

    def unavailable(self) -> dict[str, str]:
        return health.unavailable()

    def interval_for(self, source: str) -> int | None:
        return MAX_INTERVAL if source in self._readings else None

    def followed(self) -> Iterable[Process]:
        return ()

    def receive(self, delivery: Delivery) -> None:
        if readings := self._readings.get(delivery.source):
            before = self._scheduler.runners[delivery.source].latest
            readings.receive(delivery.reading, is_first=before is None or before.state != "ok")

    def scrape(self, answer: Callable[[Text | None], None]) -> None:
        """`answer` is called in the loop, with None if the text could not be made."""
        if clock.now() < self._good_until:
            answer(self._text)
            return
        self._waiting.append(answer)
        if len(self._waiting) == 1:
            self._scheduler.refresh(self._begin, age=records.FOREVER)  # For a collector that a reload has just started.

    def _begin(self) -> None:
        began = clock.now()
        try:
            threading.Thread(target=self._render, args=(self._gather(), began), name="metrics", daemon=True).start()
        except Exception:
            self._complain()
            self._finish(None, began)

    def _gather(self) -> Page:
        page = Page()
        health.add_to(page, self._scheduler, self._ebpf)
        page.room = self._settings.max_series
        for name, readings in self._readings.items():
            runner = self._scheduler.runners.get(name)
            if runner and runner.latest:  # A failed reading is empty.
                readings.add_to(page, runner.latest, self._settings.perf_cgroups)
        health.add_omissions(page, self.jobs.add_to(page))
        return page

    def _render(self, page: Page, began: int) -> None:
        text = None
        try:
            text = page.render()
        except Exception:
            self._complain()
        self._loop.post(lambda: self._finish(text, began))

    def _complain(self) -> None:
        if not self._has_failed:
            log.exception("cannot make the text of /metrics")

    def _finish(self, text: Text | None, began: int) -> None:
        now = clock.now()
        self._text, self._good_until = text, now + min(SECOND, _REUSE * (now - began))
        self._has_failed = text is None
        waiting, self._waiting = self._waiting, []
        for answer in waiting:
            answer(text)
