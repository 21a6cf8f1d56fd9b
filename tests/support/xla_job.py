"""usage: xla_job.py FOLDER

Real torch_xla on the CPU, in a network namespace of its own. It profiles six steps of which the
fourth has a new shape and the fifth an op that XLA lacks, floods the ring in a second profile, and then runs attached.
"""

import gc
import json
import os
import sys
import time

folder = sys.argv[1]
os.environ["PROFILER_DAEMON_SOCKET"] = f"{folder}/daemon0.sock"

import torch
import torch_xla
import torch_xla.debug.metrics as metrics

import profiler_daemon

device = torch_xla.device()
model = torch.nn.Linear(8, 8).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def train(rows=4, falls_back=False):
    model(torch.ones(rows, 8).to(device)).square().mean().backward()
    if falls_back:
        torch.ones(3, device=device).nonzero()
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync(wait=True)


def profiled(name, work):
    with profiler_daemon.profile() as prof:
        before = metrics.metric_data("LazyTracing")[0]
        work()
        changes[name] = metrics.metric_data("LazyTracing")[0] - before
    prof.export_chrome_trace(f"{folder}/{name}.json")


def steps():
    for step in range(6):
        with torch.profiler.record_function(f"step {step}"):
            train(5 if step == 3 else 4, falls_back=step == 4)
            time.sleep(0.1)
    train(7)


def flood():
    from profiler_daemon.client import xla

    (watch,) = [each for each in gc.get_objects() if type(each) is xla.XlaWatch and each.thread.is_alive()]
    with watch.lock:  # As if its thread were starved.
        for _ in range(1500):
            torch.ones(1, device=device)


changes = {}
for _ in range(3):
    train()
profiled("steps", steps)
profiled("flood", flood)
torch_xla.sync(wait=True)
profiler_daemon.attach()
time.sleep(0.3)
for step in range(6):
    train(6 if step == 3 else 4)
print(json.dumps(changes))
