"""usage: inference_job.py MODE

Runs a small seeded model 12 times, with no optimizer, and prints what it computed. Call N of `predict` has a range
"number N".
"""

import gc
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

gc.disable()  # Collections are a third of the time that torch takes to start and to end.

import torch
from torch.profiler import record_function

gc.freeze()
gc.enable()

CALLS = 12
mode = sys.argv[1]
torch.manual_seed(0)
torch.set_num_threads(1)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
        self.body(torch.zeros(8))  # As a model does that works out its own shapes.

    def forward(self, batch):
        return self.body(batch)


def count_graph(graph, _):
    print("compiled a graph")
    return graph


model = Net().eval()
torch.eye(8)  # Stands for loading weights.
if mode == "compiled":
    model = torch.compile(model, backend=count_graph, fullgraph=True)
if mode == "scripted":
    model = torch.jit.script(model)
numbers = iter(range(10**9))


@torch.inference_mode()
def predict(batch):
    with record_function("request"), record_function(f"number {next(numbers)}"):
        return model(batch).sum().item()


def serve(requests, answers):
    while True:
        answers.put(predict(requests.get()))


batches = torch.randn(CALLS, 4, 8)
if mode == "loader":
    print([predict(batch) for batch in torch.utils.data.DataLoader(batches, None)])
elif mode == "server":
    requests, answers = queue.Queue(), queue.Queue()
    threading.Thread(target=serve, args=(requests, answers), daemon=True).start()
    print([requests.put(batch) or answers.get() for batch in batches])
elif mode == "thread for each":
    for batch in batches:
        with ThreadPoolExecutor(1) as pool:
            print(pool.submit(predict, batch).result())
elif mode == "endless":
    while True:
        predict(batches[0])
        time.sleep(0.001)
else:
    print([predict(batch) for batch in batches])
