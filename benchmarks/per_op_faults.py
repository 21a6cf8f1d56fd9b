"""What counting page faults on each op adds to a real step that takes thousands: ours, against torch's own."""

import json
import statistics
import subprocess
import sys
import time

import torch
from torch._C._profiler import _ExperimentalConfig

import profiler_daemon
from benchmarks.harness import Row, interleave, median_interval
from benchmarks.transformer_job import page_faults, training

ROUNDS, STEPS = 40, 3


def _measure():
    faults = []

    def cost(profile, **options):
        """Milliseconds of the thread's CPU time for each step."""
        with profile(**options):
            train()
            start, before = time.thread_time(), page_faults()
            for _ in range(STEPS):
                train()
            faults.append((page_faults() - before) / STEPS)
            return (time.thread_time() - start) / STEPS * 1e3

    config = _ExperimentalConfig(performance_events=["pagefaults"])
    with training(threads=1, has_embedding=True) as train:
        with profiler_daemon.profile(perf_events=["page-faults"]) as prof:
            train()
        assert "page-faults" in prof.counter_table()
        plain, ours, peer = interleave(
            ROUNDS,
            plain=lambda: cost(torch.profiler.profile),
            ours=lambda: cost(profiler_daemon.profile, perf_events=["page-faults"]),
            peer=lambda: cost(torch.profiler.profile, experimental_config=config),
        ).values()
    return plain, ours, peer, faults, len(prof.events())


def run():
    # In a new process, whose heap has no room left over from other benchmarks to spare it the faults.
    plain, ours, peer, faults, ops = json.loads(subprocess.check_output([sys.executable, "-m", __name__]))
    assert min(faults) >= 2000, f"a step took only {min(faults):.0f} faults"
    added = [statistics.median(map(float.__sub__, each, plain)) for each in (ours, peer)]
    low, high = median_interval(list(map(float.__sub__, ours, peer)))
    detail = f"A step of {statistics.median(plain):.1f} ms has {ops:,} ops"
    detail += f" and {statistics.median(faults):,.0f} faults. We add {added[0]:.2f} ms, and torch {added[1]:.2f}."
    detail += f" The difference's 95% interval is {low:.2f} to {high:.2f} ms"
    yield Row("Cost added to a faulting step / torch performance_events'", [added[0] / added[1]], 1, detail=detail)


if __name__ == "__main__":
    print(json.dumps(_measure()))
