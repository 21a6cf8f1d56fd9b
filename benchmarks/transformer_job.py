"""A real transformer's training step, in the benchmark's own process."""

import contextlib
import itertools
import resource

import torch

from benchmarks.scorecard.models import transformer

BATCH = 8
VOCABULARY = 70_000  # Its gradient is then over 32 MB, which glibc maps afresh each time.


@contextlib.contextmanager
def training(threads, has_embedding=False):
    """A function that takes a batch from a DataLoader's worker, and trains on it."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    model, shape = transformer()
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.randn(100 * BATCH, *shape)
    if has_embedding:
        model.insert(0, torch.nn.Embedding(VOCABULARY, shape[-1]))
        optimizer, data = torch.optim.SGD(model.parameters(), 0.01), torch.randint(VOCABULARY, data.shape[:2])
    loader = torch.utils.data.DataLoader(data, BATCH, num_workers=1, persistent_workers=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def train():
        optimizer.zero_grad()
        model(next(batches)).square().mean().backward()
        optimizer.step()

    try:
        for _ in range(10):
            train()
        yield train
    finally:
        torch.set_num_threads(before)


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
