"""Splitting steps by the totals that an attached job reports for each."""

from collections.abc import Mapping

import numpy as np

from profiler_daemon.analysis.steps import LOADING, RUNNABLE, Steps
from profiler_daemon.formats.arrays import Floats


class Totals:
    """`steps` are split by the stepping thread's state, and a cause takes its time from those parts."""

    def __init__(self, steps: Steps, details: Mapping[str, Floats]) -> None:
        self.steps, self._details = steps, details
        is_known = ~np.isnan(self["on_cpu_us"])
        steps.parts = {"blocked": steps.durs * is_known, "unmeasured": steps.durs * ~is_known}
        steps.move("on_cpu", self["on_cpu_us"], "blocked")
        steps.move(RUNNABLE, self["runnable_us"], "blocked")
        on_cpu, self.runnable = steps.parts["on_cpu"], steps.parts[RUNNABLE]
        # What was timed by the wall clock holds its share of the waits for a CPU. This is the rest of it.
        self.running = np.where(is_known, on_cpu / np.maximum(on_cpu + self.runnable, 1), 1)
        self.threads = max(np.nansum(self["process_cpu_us"]) / max(on_cpu.sum(), 1), 1) if is_known.any() else 1.0
        steps.move("device", self["xla_execute_us"], "blocked")
        steps.move(LOADING, self["data_us"], "blocked")
        steps.measures |= {"threads": np.full(len(steps), self.threads), "wanted_us": self.runnable * self.threads}
        steps.measures |= {"system_cpu_us": self["system_cpu_us"] / self.threads, "profiled": self["profiled"]}
        steps.measures["children_cpu_us"] = self["workers_cpu_us"]
        # A job of the first release tells no DataLoader's workers from its other children.
        steps.measures["workers_cpu_us"] = np.fmin(self["loader_cpu_us"], self["workers_cpu_us"])

    def __getitem__(self, name: str) -> Floats:
        return self._details.get(name, np.full(len(self.steps), np.nan))


def has_pool(steps: Steps) -> bool:
    """Whether other threads share the stepping thread's work. A GPU job's busy ones are autograd's and NCCL's."""
    return not (steps.has_kernels or steps.has_unseen_device) and bool(np.median(steps.measure("threads")) > 1.2)
