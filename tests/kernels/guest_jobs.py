"""The jobs of debian_guest.py. `python guest_jobs.py NAME` runs one."""

import gc
import itertools
import os
import sys
import time

import profiler_daemon


def wait_for_batch():
    time.sleep(0.05)


def steps(work=wait_for_batch, count=None):
    profiler_daemon.attach()
    for _ in itertools.islice(itertools.count(), count):
        work()
        profiler_daemon.step()


def until_told_then_leak():
    def work():
        wait_for_batch()
        while os.path.exists("/run/leak"):
            kept.append(b"x" * (8 << 20))

    kept = []
    steps(work)


def train_twice():
    """Importing torch is the slow part, so one import serves two captures. A line of input starts each."""
    gc.disable()  # Seconds, under emulation.
    import torch

    gc.freeze()
    torch._lazy_modules.discard("_inductor")  # Or the profiler imports it, which takes longer than torch itself.

    def work():
        torch.ones(64, 64).add(1)
        wait_for_batch()

    for _ in range(2):
        print("ready", flush=True)
        sys.stdin.readline()
        if not (child := os.fork()):
            steps(work, 15)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        print("trained", child, flush=True)


globals()[sys.argv[1]]()
