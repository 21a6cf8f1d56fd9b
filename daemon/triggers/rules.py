"""Watching steps and series for what the config's `triggers` describe. A rule is data: nothing in it is run."""

import statistics
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler_daemon import clock
from profiler_daemon.collectors.base import EVERYONE, OPERATORS
from profiler_daemon.collectors.processes import Process, Tenant
from profiler_daemon.config.schema import MAX_INTERVAL, Rule
from profiler_daemon.daemon.collector_scheduler import Delivery
from profiler_daemon.daemon.triggers.attached import Step
from profiler_daemon.errors import closest
from profiler_daemon.records import Record, Series
from profiler_daemon.units import MILLISECOND, SECOND, rough_duration

MEDIAN_OF = 51
LEAST_STEPS = 5  # Before there is a median to go by.

Subject = Process | int  # EVERYONE or OPERATORS, for the host.


class Firing(NamedTuple):
    rule: Rule
    subject: Subject
    why: str
    step: int | None = None
    job: str | None = None  # Whose stacks to save.


@dataclass
class _Watch:
    """One rule's memory."""

    fired: dict[Subject, int] = field(default_factory=dict)
    count: int = 0
    has_data: bool = False
    stalls: dict[tuple[Tenant, str], int] = field(default_factory=dict)  # By user and job: the last step when it fired.
    # By collector, then by subject, labels and key: the last reading, and since when it has been past the threshold.
    readings: dict[str, dict[object, tuple[int, float, int | None]]] = field(default_factory=dict)


class Rules:
    is_waiting = False

    def __init__(self, act: Callable[[Firing], bool]) -> None:
        """`act` returns whether it took the firing. If not, no cool-down begins."""
        self._act = act
        self._watches: dict[Rule, _Watch] = {}
        self._names: set[str] = set()  # Of the series seen, while a rule has found none of its own.
        self._durations: dict[Process, deque[int]] = {}

    def configure(self, rules: Sequence[Rule]) -> None:
        """A rule that is unchanged stays in its cool-down."""
        self._watches = {rule: self._watches.get(rule) or _Watch() for rule in rules}

    def describe(self) -> list[Record]:
        return [
            {"name": rule.name, "fired": each.count, "has_data": each.has_data, **self._guess(rule, each)}
            for rule, each in self._watches.items()
        ]

    def _guess(self, rule: Rule, watch: _Watch) -> Record:
        name = None if watch.has_data else rule.when.series
        guess = name and name not in self._names and closest(name, self._names, cutoff=0.75)
        return {"did_you_mean": guess} if guess else {}

    def forget_all_but(self, attached: Iterable[Process]) -> None:
        self._durations = {process: self._durations[process] for process in attached if process in self._durations}
        now = clock.now()
        for rule, watch in self._watches.items():
            watch.fired = {subject: time for subject, time in watch.fired.items() if now - time < rule.cooldown}

    def receive_steps(self, process: Process, steps: list[Step]) -> None:
        rules = [(rule, rule.when.step_slower_than) for rule in self._watches if rule.when.step_slower_than]
        recent = self._durations.setdefault(process, deque(maxlen=MEDIAN_OF))
        for step in steps if rules else ():
            if step.was_profiled:  # A capture would otherwise fire the next.
                continue
            duration = step.end - step.start
            usual = statistics.median(recent) if len(recent) >= LEAST_STEPS else None
            recent.append(duration)
            for rule, multiple in rules:
                self._watches[rule].has_data = True
                if usual is not None and duration > multiple * usual:
                    times = f"{duration / MILLISECOND:.1f} ms, against {usual / MILLISECOND:.1f} ms usually"
                    self._fire(Firing(rule, process, f"step {step.number} took {times}", step.number))

    def find_stalls(self, last_steps: Callable[[], dict[Process, tuple[str, int]]]) -> None:
        """A rule fires once for each stall of a job, when all of its ranks on this host have stopped."""
        rules = [(rule, rule.when.no_step_for) for rule in self._watches if rule.when.no_step_for]
        latest: dict[tuple[Tenant, str], tuple[int, Process]] = {}
        for process, (job, when) in sorted(last_steps().items()) if rules else ():
            before, first = latest.get((process.tenant, job), (when, process))
            latest[process.tenant, job] = max(before, when), first
        for rule, limit in rules:
            watch = self._watches[rule]
            watch.has_data |= bool(latest)
            watch.stalls = {key: when for key, when in watch.stalls.items() if key in latest}
            for key, (when, process) in latest.items():
                if (idle := clock.now() - when) >= limit and when - watch.stalls.get(key, -limit) >= limit:
                    count = watch.count
                    self._fire(
                        Firing(rule, process, f"job {key[1]} made no step for {rough_duration(idle)}", job=key[1])
                    )
                    watch.stalls |= {key: when} if watch.count > count else {}

    def interval_for(self, source: str) -> int | None:
        return MAX_INTERVAL if any(rule.when.series for rule in self._watches) else None

    def followed(self) -> Iterable[Process]:
        return ()

    def receive(self, delivery: Delivery) -> None:
        reading = delivery.reading
        by_pid: dict[int, Subject] = {EVERYONE: EVERYONE, OPERATORS: OPERATORS}
        by_pid |= {process.pid: process for process in reading.processes}
        for rule, watch in self._watches.items():
            if rule.when.series is None:
                continue
            if not watch.has_data:
                self._names.update(series.name for rows in reading.batch.rows.values() for series in rows.series)
            # What this reading lacks, as after a failure, is forgotten, and so cannot seem to last.
            before, after = watch.readings.get(delivery.source, {}), {}
            for about, rows in reading.batch.rows.items():
                for series, key, value in zip(rows.series, rows.keys, rows.values, strict=True):
                    if series.name == rule.when.series and _has_label(series, rule.when.label):
                        watch.has_data = True
                        place: object = (by_pid[about], series.labels, key)
                        after[place] = self._judge(rule, by_pid[about], series, reading.time, value, before.get(place))
            watch.readings[delivery.source] = after

    def _judge(
        self,
        rule: Rule,
        subject: Subject,
        series: Series,
        time: int,
        value: float,
        last: tuple[int, float, int | None] | None,
    ) -> tuple[int, float, int | None]:
        when, level, start = rule.when, value, time
        if series.kind == "counter":
            if last is None or value < last[1]:
                return time, value, None
            if time - last[0] < 20 * MILLISECOND:  # Too short for a rate.
                return last
            level, start = (value - last[1]) * SECOND / (time - last[0]), last[0]
        limit, word = (when.above, "above") if when.below is None else (when.below, "below")
        assert limit is not None
        if not (level > limit if word == "above" else level < limit):
            return time, value, None
        since = start if last is None or last[2] is None else last[2]
        if time - since >= (when.lasting or 0):
            name = " ".join([series.name, *(value for label, value in series.labels if label not in ("uuid", "pci"))])
            rate = " a second" if series.kind == "counter" else ""
            lasted = f"{(time - since) / SECOND:.1f} s"
            why = f"{name} was {word} {limit:,.12g} for {lasted}, and is {round(level, 3):,.12g}{rate}"
            self._fire(Firing(rule, subject, why))
        return time, value, since

    def _fire(self, firing: Firing) -> None:
        watch, now = self._watches[firing.rule], clock.now()
        last = watch.fired.get(firing.subject)
        if (last is None or now - last >= firing.rule.cooldown) and self._act(firing):
            watch.fired[firing.subject] = now
            watch.count += 1


def _has_label(series: Series, wanted: str | None) -> bool:
    return wanted is None or any(value == wanted for _, value in series.labels)
