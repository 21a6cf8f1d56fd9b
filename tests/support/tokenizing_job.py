"""A job whose steps each spend 50 ms of CPU in `tokenize`, on any machine."""

import argparse
import gc
import time
from pathlib import Path

gc.disable()  # Collections are a third of the time that torch takes to start and to end.

import torch
import torch._inductor.config  # A first capture would import it, which takes long under a quota.

import profiler_daemon

gc.freeze()
gc.enable()


def tokenize():
    until = time.thread_time() + 0.05
    while time.thread_time() < until:
        sum(range(100_000))


parser = argparse.ArgumentParser()
parser.add_argument("--cgroup", type=Path, help="to be in while it steps")
parser.add_argument("--no-steps", action="store_true", help="tell profiler-daemon of none")
arguments = parser.parse_args()
torch.set_num_threads(1)
model = torch.nn.Linear(8, 8)
if arguments.cgroup:
    (arguments.cgroup / "cgroup.procs").write_text("0")
for _ in range(12):
    model(torch.ones(8))
    tokenize()
    if not arguments.no_steps:
        profiler_daemon.step()
if arguments.cgroup:
    (arguments.cgroup.parent / "cgroup.procs").write_text("0")
