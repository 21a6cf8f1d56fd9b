"""Which ranks run the same kernels. The others, such as a pipeline's stages, have unequal work by design."""

import numpy as np

from profiler_daemon.analysis.run import Run

_SAME_NAMES = 0.7  # Of the time in kernels. Inputs of other sizes change some names.
_SAME_COUNT = 0.1  # Of the kernels in a step.


def kernel_times(run: Run) -> dict[str, tuple[float, float]]:
    """For each of its costliest kernels that compute: the calls and the time in a step."""
    kernels = run.device.kernels if run.device else []
    return {
        each.name: (each.calls / len(run.steps), each.total_us / len(run.steps))
        for each in kernels
        if not each.collective
    }


def split_stages(runs: list[Run]) -> list[list[Run]]:
    stages: list[list[Run]] = []
    firsts: list[tuple[float, dict[str, tuple[float, float]]]] = []
    for run in sorted(runs, key=lambda run: run.identity.rank or 0):
        count, times = float(np.median(run.steps.measure("kernels"))), kernel_times(run)
        for stage, (their_count, theirs) in zip(stages, firsts, strict=True):
            is_as_many = not abs(count - their_count) > _SAME_COUNT * max(count, their_count)
            if is_as_many and min(_shared(times, theirs), _shared(theirs, times)) >= _SAME_NAMES:
                stage.append(run)
                break
        else:
            stages.append([run])
            firsts.append((count, times))
    return stages


def _shared(own: dict[str, tuple[float, float]], others: dict[str, tuple[float, float]]) -> float:
    whole = sum(time for _, time in own.values())
    return sum(time for name, (_, time) in own.items() if name in others) / whole if whole else 1
