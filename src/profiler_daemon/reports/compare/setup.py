"""What differs in how two sides were set up."""

import re
from collections.abc import Callable, Iterable

from profiler_daemon.analysis.op_times import ELEMENTS
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.readers import trace_setup
from profiler_daemon.reports.compare.model import Setting
from profiler_daemon.reports.compare.side import Side

HOSTS = "hosts"
_MOST_VALUES, _MOST_OPS = 4, 3
_SAME_SIZE = 0.02
_UNSET = "not set"
# A job that lists its Python lists its other settings only when they are set, but for these.
_ALWAYS = ("torch", "threads", "cpus", "float32_matmul_precision", "device", "backend")


def find_settings(before: Side, after: Side) -> list[Setting]:
    """A setting that one side does not record is no difference."""
    keys = sorted({key for side in (before, after) for run in side.runs for key in run.settings})
    readers: dict[str, Callable[[Side], str]] = {
        "ranks": lambda side: _listed(
            str(run.identity.world_size or len(each)) for each in side.captures for run in each
        ),
        HOSTS: lambda side: _listed(run.identity.host for run in side.runs),
    }
    found = [Setting(name, read(before), read(after)) for name, read in readers.items()]
    found += [
        Setting(key, *(_listed(_value(run, key) for run in side.runs) for side in (before, after))) for key in keys
    ]
    return [each for each in found if each.before and each.after and each.before != each.after]


def _listed(values: Iterable[str]) -> str:
    found = sorted(set(values) - {""})
    return ", ".join(found[:_MOST_VALUES]) + f" and {len(found) - _MOST_VALUES:,} more" * (len(found) > _MOST_VALUES)


def _value(run: Run, key: str) -> str:
    """Empty if the run does not record it."""
    if key in trace_setup.OPTIONS:  # A trace lists them only when they are on.
        is_on = key in run.settings or (key == "record_shapes" and any(run.shapes.values()))
        return "on" if is_on else "off" if run.ops.names else ""
    if key in run.settings:
        return run.settings[key]
    return _UNSET if "python" in run.settings and key not in _ALWAYS and not key.endswith("_version") else ""


def find_shapes(before: Side, after: Side) -> list[Setting]:
    """Of the costliest ops that are called as often, with inputs of another type or another mean size."""
    sizes, calls, times = ([_per_step(side, key) for side in (before, after)] for key in (ELEMENTS, "calls", "dur"))
    found = []
    for name in sorted(sizes[0].keys() & sizes[1].keys(), key=lambda name: (-times[0][name] - times[1][name], name)):
        old, new = (side.runs[0].shapes.get(name, "") for side in (before, after))
        means = [size[name] / max(count[name], 1e-9) for size, count in zip(sizes, calls, strict=True)]
        is_resized = abs(means[0] - means[1]) > _SAME_SIZE * max(means)
        is_as_often = abs(calls[0][name] - calls[1][name]) <= _SAME_SIZE * calls[0][name]
        if is_as_often and old and new and old != new and (is_resized or _types(old) != _types(new)):
            found.append(Setting(f"inputs of {name}", old, new))
    return found[:_MOST_OPS]


def _types(shapes: str) -> set[str]:
    return set(re.findall(r"([A-Za-z][\w ]*)\[", shapes))


def _per_step(side: Side, key: str) -> dict[str, float]:
    tallies: list[tuple[Run, Tally[str]]] = [
        (run, ops.tally(key)) for run in side.runs if (ops := run.ops_by_step) and key in ops.columns
    ]
    return {name: mean.value for name, mean in side.means(tallies).items()}
