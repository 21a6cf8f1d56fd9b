"""One rank of a small DDP job on gloo, on a core of its own. It trains until it is killed."""

import os

os.environ.setdefault("RANK", os.environ.get("SLURM_PROCID", "0"))
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {cores[int(os.environ["RANK"]) % len(cores)]})

import torch

import profiler_daemon

profiler_daemon.attach()
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo")
layers = [torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.Linear(256, 1)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
batch = torch.randn(4096, 256)
while True:
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
