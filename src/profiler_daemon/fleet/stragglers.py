"""Which ranks of one job the others wait for.

In synchronous training all ranks have one step time. The straggler is the one whose own time stands above its peers'.
"""

from collections.abc import Hashable, Mapping
from statistics import median_low
from typing import TypeVar

from profiler_daemon.fleet.outliers import Standing, compare

K = TypeVar("K", bound=Hashable)
Times = Mapping[str, float]  # Seconds for each step: `step`, and those of RANK_PARTS that were measured.

_FLOOR_SHARE, _FLOOR_SECONDS = 0.1, 0.001
_SPINNING = 0.33  # Of a step. The stepping thread sleeps through backward, which can take over half of one.
_VAGUE = ("on_cpu", "blocked")  # They hold the other figures' time too.


def compare_ranks(ranks: Mapping[K, Times], uses_gpus: bool) -> dict[str, dict[K, Standing]]:
    """The standing of each rank, by figure."""
    step = median_low(times["step"] for times in ranks.values())
    floor = max(_FLOOR_SECONDS, _FLOOR_SHARE * step)

    def measured(part: str) -> dict[K, float]:
        return {key: times[part] for key, times in ranks.items() if part in times}

    runnable, on_cpu = measured("runnable"), measured("on_cpu")
    # Throttled time is the whole cgroup's, summed over CPUs. The rank lost only what it spent runnable.
    throttled = {key: min(value, runnable.get(key, value)) for key, value in measured("throttled").items()}
    figures = {
        "runnable": compare({key: value - throttled.get(key, 0) for key, value in runnable.items()}, floor),
        "throttled": compare(throttled, floor),
        "data": compare(measured("data"), floor),
        "gc": compare(measured("gc"), floor),
    }
    own = {key: value + runnable.get(key, 0) + ranks[key].get("data", 0) for key, value in on_cpu.items()}
    if not uses_gpus:
        # A peer may spin while it waits. It then has more CPU time than the straggler, but no more own time.
        totals = compare(own, floor)
        figures["on_cpu"] = {
            key: standing._replace(distance=min(standing.distance, totals[key].distance))
            for key, standing in compare(on_cpu, floor).items()
        }
    elif 2 * sum(value >= _SPINNING * step for value in own.values()) >= len(own):
        # Ranks that wait for a GPU spin, so the one that sleeps is the one that is late.
        figures["blocked"] = compare({key: max(0.0, ranks[key]["step"] - value) for key, value in own.items()}, floor)
    return figures


def leading(figures: Mapping[str, Standing]) -> str:
    """The farthest figure, and among those that stand out, one that names a cause."""
    return max(figures, key=lambda name: (figures[name].stands_out and name not in _VAGUE, figures[name].distance))
