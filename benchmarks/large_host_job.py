"""One attached rank of a GPU job, as its host sees it: a batch, a few ops, and a long wait for the device.

usage: python -m benchmarks.large_host_job WORKERS
"""

import mmap
import sys
import threading
import time
import warnings

import torch

import profiler_daemon

WAIT, PAGES, HELPERS = 0.25, 64, 12


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            end = time.thread_time() + 0.005
            while time.thread_time() < end:
                pass
            yield torch.randn(32, 64)


def poll():
    """As the threads of NCCL and the CUDA driver do."""
    while True:
        time.sleep(0.1)


def main(workers):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    profiler_daemon.attach()
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    memory = mmap.mmap(-1, PAGES * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    batches = iter(torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=workers))
    for _ in range(HELPERS):
        threading.Thread(target=poll, daemon=True).start()
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        memory.madvise(mmap.MADV_DONTNEED)
        with torch.profiler.record_function("touch"):
            memory[:: mmap.PAGESIZE] = bytes(PAGES)
        time.sleep(WAIT)
        optimizer.step()


if __name__ == "__main__":
    main(int(sys.argv[1]))
