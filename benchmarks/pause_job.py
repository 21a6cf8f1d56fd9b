"""A training job that times its pauses. Each line on its stdin is `ours` or `torch` and a number of steps.

With `ours` it trains until a capture has come and gone, which another line says.
"""

import json
import select
import statistics
import sys
import tempfile
import time

import torch

import profiler_daemon
from benchmarks.scorecard.models import transformer

profiler_daemon.attach()
torch.set_num_threads(1)
model, shape = transformer()
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(2, *shape)


def train():
    """The time of the optimizer's step, where a capture starts and stops."""
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    start = time.perf_counter()
    optimizer.step()
    return time.perf_counter() - start


def ours():
    times, was_on, edges = [], False, []
    while not select.select([sys.stdin], [], [], 0)[0]:
        times.append(train())
        if torch.autograd._profiler_enabled() != was_on:
            was_on = not was_on
            edges.append(times.pop())
    sys.stdin.readline()
    return [each - statistics.median(times) for each in edges]


def theirs(steps):
    profile = torch.profiler.profile()
    profile.start()
    for _ in range(steps):
        train()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        profile.stop()
        profile.export_chrome_trace(f"{folder}/trace.json")
        return time.perf_counter() - start


for _ in range(10):
    train()
print(flush=True)
while words := sys.stdin.readline().split():
    if words[0] == "ours":
        print(flush=True)
    print(json.dumps(ours() if words[0] == "ours" else theirs(int(words[1]))), flush=True)
