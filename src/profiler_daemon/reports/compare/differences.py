"""What changed in a step: by part, phase, op, kernel and function."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.device.model import Copies, Kernel
from profiler_daemon.analysis.device.summary import MOST_KERNELS
from profiler_daemon.analysis.op_times import OWN, STEP_RANGES
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.causes import CAUSES, RUNNING_PARTS
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.places import Place
from profiler_daemon.reports.compare.drift import OF_NEIGHBOURS, Drift, bursts, running_time
from profiler_daemon.reports.compare.means import Mean, margin
from profiler_daemon.reports.compare.model import Difference, Kind
from profiler_daemon.reports.compare.side import Side

_LEAST = 0.01  # Of a step.
_MOST_OF_KIND = 20
_OF_MODEL = ("forward", "backward", "optimizer")
# Only a capture with steps around it has this estimate, so it stays in the part that it came from.
_OF_PROFILER = {name for name, cause in CAUSES.items() if cause.is_of_profiler}
_ABSENT = Mean(0, 0, 1)


class _Key(NamedTuple):
    name: str
    file: str = ""  # A function's, without its folder.


_Tallies = Callable[[Run], list[Tally[_Key]]]  # They are added. There are none if the run lacks that kind.


class Differences:
    def __init__(self, before: Side, after: Side, drift: Drift, step_us: float) -> None:
        self._sides, self._drift, self._least = (before, after), drift, _LEAST * step_us
        self._runs = [*before.runs, *after.runs]
        self._sites = list(map(_site_times, self._sides))
        self._shared_files = shared_files(*({site.place for site in sites} for sites in self._sites))
        self.kinds: dict[Kind, _Tallies] = {
            "part": self._parts,
            "phase": self._phases,
            "op": self._ops,
            "kernel": self._kernels,
            "function": self._functions,
        }

    def find(self) -> list[Difference]:
        """The largest first. One that is within its own noise is left out."""
        found = (sorted(self._of_kind(kind), key=_order)[:_MOST_OF_KIND] for kind in self.kinds)
        return sorted((each for of_kind in found for each in of_kind), key=_order)

    def has(self, kind: Kind, side: Side) -> bool:
        return all(self.kinds[kind](run) for run in side.runs) and (kind != "part" or self._is_measured_alike(side))

    def _is_measured_alike(self, side: Side) -> bool:
        """False if most of its time is in no known part, and the other side's is."""
        is_split = {
            each: 2 * each.runs[0].steps.part("unmeasured").sum() < each.runs[0].steps.durs.sum()
            for each in self._sides
        }
        return is_split[side] or not any(is_split.values())

    def _of_kind(self, kind: Kind) -> Iterator[Difference]:
        if not all(self.has(kind, side) for side in self._sides):
            return
        before, after = (
            side.means((run, tally) for run in side.runs for tally in self.kinds[kind](run)) for side in self._sides
        )
        if kind == "function" and not before.keys() & after.keys():
            return  # All that it would say is that they have other names.
        is_partial = kind == "kernel" and any(map(_has_only_top_kernels, self._runs))
        places = self._places() if kind == "function" else {}
        for key in before.keys() & after.keys() if is_partial else before.keys() | after.keys():
            old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
            if key.name != STEP_RANGES and abs(extra := new.value - old.value) >= max(self._least, margin([old, new])):
                place = places.get(key)
                yield Difference(
                    kind,
                    key.name,
                    round(extra, 3),
                    round(old.value, 3),
                    round(new.value, 3),
                    "new" if not old.value else "vanished" if not new.value else "changed",
                    *(place[1:] if place else ()),
                )

    def _kept(self, run: Run) -> Floats:
        """For each step, the share of its time on a CPU that is not the machine's drift."""
        found: Floats = 1 - self._drift.of_steps(run) / np.maximum(running_time(run), 1)
        return found

    def _parts(self, run: Run) -> list[Tally[_Key]]:
        kept = self._kept(run)
        return [Tally.of_columns({_Key(name): -bursts(run) for name in OF_NEIGHBOURS[:1]})] + [
            Tally.of_columns(
                {_Key("on_cpu" if name in _OF_PROFILER else name): part * (kept if name in RUNNING_PARTS else 1)}
            )
            for name, part in run.steps.parts.items()
        ]

    def _phases(self, run: Run) -> list[Tally[_Key]]:
        phases = {name: np.nan_to_num(each) for name, each in run.steps.phases().items()}
        in_model = sum((phases.get(name, 0) for name in _OF_MODEL), np.zeros(len(run.steps)))
        kept = 1 - self._drift.of_steps(run) / np.maximum(in_model, 1) * (in_model > 0)
        columns = {_Key(name): each * (kept if name in _OF_MODEL else 1) for name, each in phases.items()}
        return [Tally.of_columns(columns)] * bool(columns)

    def _ops(self, run: Run) -> list[Tally[_Key]]:
        if not (ops := run.ops_by_step):
            return []
        has_own = all(each.ops_by_step and OWN in each.ops_by_step.columns for each in self._runs)
        found = [ops.tally(OWN if has_own else "dur")]
        if correction := self._drift.corrections.get(run):
            found.append(dataclasses.replace(correction, amounts=-correction.amounts))
        return [each.renamed(_Key) for each in found]

    def _kernels(self, run: Run) -> list[Tally[_Key]]:
        if run.costs.kernels:
            return [run.costs.kernels.renamed(_Key)]
        if not run.device:
            return []
        listed: list[Kernel | Copies] = [*run.device.kernels, *run.device.copies]  # A table has only their totals.
        count = len(run.steps)
        return [Tally.of_columns({_Key(each.name): np.full(count, each.total_us / count) for each in listed})]

    def _functions(self, run: Run) -> list[Tally[_Key]]:
        found = [run.costs.sites] if run.costs.sites else []
        if running := run.costs.sites_running:
            found.append(dataclasses.replace(running, amounts=running.amounts * (self._kept(run) - 1)[running.rows]))
        return [each.renamed(self._function) for each in found]

    def _function(self, site: Site) -> _Key:
        return _Key(*function_key(site.place, self._shared_files))

    def _places(self) -> dict[_Key, Place]:
        """For each function, the line that changed most, or else its costliest."""
        before, after = self._sites
        lines: dict[tuple[_Key, int], tuple[float, Place]] = {}
        for sign, sites in ((-1, before), (1, after)):
            for site, amount in sites.items():
                line = self._function(site), site.place.line
                lines[line] = lines.get(line, (0, site.place))[0] + sign * amount, site.place
        totals: dict[_Key, float] = {}
        for (key, _), (amount, _) in lines.items():
            totals[key] = totals.get(key, 0) + amount
        by_change = sorted(lines.items(), key=lambda each: each[1][0] * np.sign(totals[each[0][0]]))
        return {key: place for (key, _), (_, place) in by_change}


def _order(each: Difference) -> tuple[float, str, str]:
    return -abs(each.extra_us), each.kind, each.name


def _site_times(side: Side) -> dict[Site, float]:
    means = side.means((run, run.costs.sites) for run in side.runs if run.costs.sites)
    return {site: mean.value for site, mean in means.items()}


def _has_only_top_kernels(run: Run) -> bool:
    return not run.costs.kernels and run.device is not None and len(run.device.kernels) >= MOST_KERNELS


def shared_files(before: set[Place], after: set[Place]) -> set[str]:
    return {os.path.basename(each.file) for each in before} & {os.path.basename(each.file) for each in after}


def function_key(place: Place, shared: set[str]) -> tuple[str, str]:
    """Two checkouts differ in their folders, and two versions of a script often in their names."""
    name = os.path.basename(place.file)
    return place.function, name if name in shared else ""
