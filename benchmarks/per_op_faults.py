"""What counting page faults on each op adds to a real step that takes thousands: ours, against torch's own."""

import json
import os
import statistics
import subprocess
import sys
import time

from benchmarks.harness import Row, interleave, median_interval

ROUNDS, STEPS = 60, 4


def _measure():
    import torch
    from torch._C._profiler import _ExperimentalConfig

    import profiler_daemon
    from benchmarks.transformer_job import page_faults, training

    def cost(profile, **options):
        with profile(**options):
            train()
            start = time.thread_time()
            for _ in range(STEPS):
                train()
            return (time.thread_time() - start) / STEPS * 1e3

    peer = _ExperimentalConfig(performance_events=["pagefaults"])
    with training(threads=1) as train:
        with profiler_daemon.profile(perf_events=["page-faults"]) as prof:
            before = page_faults()
            train()
            faults = page_faults() - before
        assert "page-faults" in prof.counter_table()
        costs = interleave(
            ROUNDS,
            plain=lambda: cost(torch.profiler.profile),
            ours=lambda: cost(profiler_daemon.profile, perf_events=["page-faults"]),
            peer=lambda: cost(torch.profiler.profile, experimental_config=peer),
        )
    return faults, len(prof.events()), costs


def run():
    # glibc then maps each tensor of this size afresh, as it does every one above 32 MB. So the faults are steady.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}
    faults, ops, costs = json.loads(subprocess.check_output([sys.executable, "-m", __name__], env=environment))
    assert faults >= 2000, f"a step takes only {faults} faults"
    plain, ours, peer = costs.values()
    added = [statistics.median(map(float.__sub__, each, plain)) for each in (ours, peer)]
    low, high = median_interval(list(map(float.__sub__, ours, peer)))
    detail = f"A step of {statistics.median(plain):.1f} ms has {ops:,} ops and {faults:,} faults. "
    detail += "We add {:.2f} ms, and torch {:.2f}. ".format(*added)
    detail += f"The difference's 95% interval is {low:.2f} to {high:.2f} ms"
    yield Row("Cost added to a faulting step / torch performance_events'", [added[0] / added[1]], 1, detail=detail)


if __name__ == "__main__":
    print(json.dumps(_measure()))
