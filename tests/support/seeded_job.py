"""usage: seeded_job.py CASE alone|run|attach|profile FOLDER

Trains for twelve steps, and prints a digest of its weights and its count of compiled graphs. With `attach` it waits
after its second step until FOLDER/go exists, and with `profile` it writes a trace to FOLDER.
"""

import contextlib
import gc
import hashlib
import os
import sys
import time
from pathlib import Path

gc.disable()  # Collections are a third of the time that torch takes to start and to end.

import torch

CASE, WAY, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
STEPS = 12
graphs = []


def counting(graph, _):
    graphs.append(graph)
    return graph


def compiled(function, **options):
    return torch.compile(function, backend=counting, **options)


def new_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.ReLU(), torch.nn.Linear(8, 1))


def batches():
    return (torch.randn(4, 8) for _ in range(STEPS))


def train(model, optimizer=None, data=None, update=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for batch in data or batches():
        with torch.profiler.record_function("iteration"):
            model(batch).square().mean().backward()
            (update or optimizer.step)()
            optimizer.zero_grad()
        yield model


def eager():
    return train(new_model())


def compiled_model():
    return train(compiled(new_model(), fullgraph=True))


def compiled_optimizer():
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters())
    return train(model, optimizer, update=compiled(lambda: optimizer.step()))


class Descent(torch.optim.Optimizer):
    """Unlike torch's older optimizers, it has no graph break of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.weights = list(self.param_groups[0]["params"])

    @torch.no_grad()
    def step(self):
        for weight in self.weights:
            weight.sub_(weight.grad * 0.01)


def fullgraph_optimizer():
    model = new_model()
    optimizer = Descent(model.parameters())
    return train(model, optimizer, update=compiled(lambda: optimizer.step(), fullgraph=True))


def compiled_loop():
    """The loader, the backward pass and the optimizer are all below a compiled function."""
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = iter(torch.utils.data.DataLoader(torch.randn(4 * STEPS, 8), 4))

    @compiled
    def iterate():
        model(next(loader)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(STEPS):
        iterate()
        yield model


def annotated(x):
    with torch.autograd.profiler.record_function("range"):
        return x + 1


def scripted():
    for step, model in enumerate(train(torch.jit.script(new_model()))):
        if step == 6:
            print(torch.jit.script(annotated)(torch.ones(1)))
        yield model


def ddp():
    return train(torch.nn.parallel.DistributedDataParallel(new_model()))


def add_noise(rows):
    return torch.stack(rows) + torch.randn(1)


def workers(method, epochs):
    options = {"num_workers": 2, "multiprocessing_context": method, "collate_fn": add_noise, "shuffle": True}
    loader = torch.utils.data.DataLoader(torch.randn(4 * STEPS // epochs, 8), 4, **options)
    return train(new_model(), data=(batch for _ in range(epochs) for batch in loader))


def forked_workers():
    return workers("fork", epochs=2)


def spawned_workers():
    return workers("spawn", epochs=1)


def grad_scaler():
    model = new_model()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
    for step, batch in enumerate(batches()):
        scaler.scale(model(batch).square().mean() * (float("inf") if step == 6 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield model


def lbfgs():
    model = new_model().eval()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    for batch in batches():

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            return loss

        optimizer.step(closure)
        yield model


def two_optimizers():
    model = new_model()
    first, second = torch.optim.Adam(model[0].parameters()), torch.optim.Adam(model[3].parameters())
    return train(model, first, update=lambda: (first.step(), second.step(), second.zero_grad()))


def failing():
    yield from train(new_model())
    print("failing")
    sys.exit(7)


@contextlib.contextmanager
def watched():
    if WAY in ("attach", "profile"):
        import profiler_daemon
    if WAY != "profile":
        yield WAY == "attach" and profiler_daemon.attach()
        return
    with profiler_daemon.profile(on_trace_ready=lambda prof: prof.export_chrome_trace(FOLDER / f"{os.getpid()}.json")):
        yield


def main(rank=None):
    if rank is not None:
        torch.distributed.init_process_group("gloo", f"file://{FOLDER}/store", rank=rank, world_size=2)
    torch.set_num_threads(1)
    torch.manual_seed(rank or 0)
    with watched():
        for step, model in enumerate(globals()[CASE]()):  # noqa: B007
            if step == 0:
                gc.freeze()
                gc.enable()
            while step == 1 and WAY == "attach" and not (FOLDER / "go").exists():
                time.sleep(0.01)
    weights = repr([each.tolist() for each in model.parameters()])
    if not rank:
        print(hashlib.sha256(weights.encode()).hexdigest(), f"{len(graphs)} graphs", torch.rand(1).item())
    if rank is not None:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork") if CASE == "ddp" else main()
