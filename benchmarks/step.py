"""A transformer's step under `profile`, against the same under `torch.profiler`, by the wall clock."""

import itertools
import os
import random
import statistics
import time

import torch

import profiler_daemon
from benchmarks.harness import Row, median_interval
from benchmarks.transformer_job import training

ROUNDS, CROWDED_ROUNDS = 120, 60
STEPS = 10
PERIOD = 1.0  # A recording's first second costs most, since the daemon then polls every 100 ms.


def _time(profile, train, lead):
    """A step's mean time, after `lead` seconds of others."""
    with profile() as prof:
        until = time.perf_counter() + lead
        train()
        while (start := time.perf_counter()) < until:
            train()
        for _ in range(STEPS):
            train()
        return (time.perf_counter() - start) / STEPS, prof


def _slowdowns(threads, rounds):
    """In percent. Each of our rounds falls anywhere in the period, and is compared with torch's on both sides of it."""
    chance, ours, theirs = random.Random(0), [], []
    with training(threads) as train:
        # This also compiles the eBPF program, if that is not cached.
        assert "page-faults" in _time(profiler_daemon.profile, train, 0)[1].counter_table()
        theirs.append(_time(torch.profiler.profile, train, 0.05)[0])
        for _ in range(rounds):
            ours.append(_time(profiler_daemon.profile, train, PERIOD * chance.random())[0])
            theirs.append(_time(torch.profiler.profile, train, 0.05)[0])
    around = map(statistics.mean, itertools.pairwise(theirs))
    values = [100 * (one / other - 1) for one, other in zip(ours, around, strict=True)]
    low, high = median_interval(values)
    return values, f"95% interval {low:.2f}% to {high:.2f}%. A step takes {statistics.median(theirs) * 1e3:.1f} ms"


def run():
    values, detail = _slowdowns(1, ROUNDS)
    yield Row("Transformer step, with a core spare: slowdown", values, 2, "%", detail)
    yield Row("  The top of its interval", [median_interval(values)[1]], 3, "%")
    values, detail = _slowdowns(len(os.sched_getaffinity(0)), CROWDED_ROUNDS)
    yield Row("The same with no core spare", values, unit="%", detail=detail)
