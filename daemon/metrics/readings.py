"""One collector's series, with counters that never go backwards."""

import functools
import math
from dataclasses import dataclass, field

from profiler_daemon.collectors.base import EVERYONE, OPERATORS
from profiler_daemon.daemon.metrics.page import Family, Labels, Page, labels_of
from profiler_daemon.daemon.runner import Reading
from profiler_daemon.records import Series

_PERF = Family("perf_events", "counter", "Perf events, summed over CPUs.")
_PERF_CGROUP = Family("perf_cgroup_events", "counter", "Perf events of a cgroup in collectors.perf.cgroups.")
_MOST_ABSENT = 4096  # Counters kept for a return, while interfaces and ports come and go under new names.

Identity = tuple[Family, Labels]


@dataclass(slots=True)
class Total:
    """A sum over keys, such as CPUs. Where one goes back or goes away, the sum carries on from where it was."""

    last: dict[int, float] = field(default_factory=dict)
    carried: float = 0.0
    served: float = 0.0

    def set(self, key: int, value: float) -> None:
        if value < (last := self.last.get(key, 0.0)):
            self.carried += last - value
        self.last[key] = value

    def value(self) -> float:
        self.served = max(self.served, self.carried + sum(self.last.values()))  # Rounding could lose a last digit.
        return self.served


@functools.lru_cache(maxsize=8192)
def _identify(source: str, series: Series) -> Identity | None:
    if series.scope not in ("host", "cpu", "device") or series.kind not in ("counter", "gauge"):
        return None
    labels = dict(series.labels)
    if source == "perf":
        return _PERF_CGROUP if "cgroup" in labels else _PERF, labels_of(event=series.name, **labels)
    kind, unit = series.kind, "0 or 1" if series.unit == "flag" else series.unit
    family = Family(series.name, "counter" if kind == "counter" else "gauge", f"{series.title} ({unit}).")
    return family, labels_of(**labels)


class Readings:
    def __init__(self, source: str) -> None:
        self._source = source
        self._totals: dict[Identity, Total] = {}
        self._last: Reading | None = None

    def receive(self, reading: Reading, is_first: bool) -> None:
        """Only the readings on each side of a collector's restart need a look before the next scrape."""
        if reading.state != "ok":
            return
        if is_first:
            for each in filter(None, (self._last, reading)):
                self._take(each)
        self._last = reading

    def add_to(self, page: Page, reading: Reading, with_cgroups: bool) -> None:
        for (family, labels), found in self._take(reading).items():
            if with_cgroups or family is not _PERF_CGROUP:
                page.add(family, found.value() if isinstance(found, Total) else found, labels)

    def _take(self, reading: Reading) -> dict[Identity, Total | float]:
        found: dict[Identity, Total | float] = {}
        for rows in filter(None, map(reading.batch.rows.get, (EVERYONE, OPERATORS))):
            for series, key, value in zip(rows.series, rows.keys, rows.values, strict=True):
                if not (identity := _identify(self._source, series)) or not math.isfinite(value):
                    continue
                if series.kind == "gauge":
                    found[identity] = value
                    continue
                if (total := self._totals.get(identity)) is None:
                    total = self._totals[identity] = Total()
                total.set(key, value)
                found[identity] = total
        if found and len(self._totals) > len(found) + _MOST_ABSENT:
            self._totals = {identity: total for identity, total in self._totals.items() if identity in found}
        return found
