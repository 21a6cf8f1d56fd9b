"""A small training job for the guides in docs/guides. --fault plants one problem. Under torchrun it uses DDP."""

import argparse
import ctypes
import os
import queue
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset

FAULTS = {
    "slow-logger": "each step waits for a logger",
    "evaluation": "every tenth step also evaluates",
    "slow-storage": "rank 1 reads its samples slowly",
    "hang": "in step 20, rank 1 waits for a message that never comes",
    "crash": "in step 100, native code reads a null pointer",
    "leak": "each step keeps its batch",
}
RANK = int(os.environ.get("RANK", 0))
BATCH, WIDTH = 256, 1024


class Samples(Dataset):
    def __init__(self, steps, latency):
        self.rows, self.steps, self.latency = torch.randn(BATCH, WIDTH), steps, latency

    def __len__(self):
        return self.steps

    def __getitem__(self, _):
        if self.latency:
            time.sleep(self.latency)  # Stands for a read from a network file system.
        return self.rows.clone()


def log_metrics(loss):
    time.sleep(0.05)  # Stands for a request to a tracking server.


@torch.no_grad()
def evaluate(model, batch):
    return sum(model(batch).square().mean() for _ in range(40))


def train(fault, steps):
    model = nn.Sequential(nn.Linear(WIDTH, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
    if distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = Samples(steps, latency=0.15 if fault == "slow-storage" and RANK == 1 else 0)
    history = []

    for step, batch in enumerate(DataLoader(samples, batch_size=None)):
        loss = (model(batch) - batch[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if fault == "slow-logger":
            log_metrics(loss)
        if fault == "evaluation" and step % 10 == 9:
            evaluate(model, batch)
        if fault == "hang" and step == 19 and RANK == 1:
            queue.Queue().get()
        if fault == "crash" and step == 99:
            ctypes.string_at(0)
        if fault == "leak":
            history.append(batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=FAULTS, help="; ".join(f"{name}: {what}" for name, what in FAULTS.items()))
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()

    torch.manual_seed(RANK)
    torch.set_num_threads(1)
    if "WORLD_SIZE" in os.environ:
        distributed.init_process_group("gloo")
    train(options.fault, options.steps)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
