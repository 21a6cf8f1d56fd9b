"""usage: trainer.py [attach] [hurry] [steps=N]

Trains a small seeded model. Each step has a range "planted" that touches 100 fresh pages. Between steps it
runs any line on its stdin as Python, and then prints the step's number. It ends when stdin does, or after N
steps, and prints its loss.
"""

import gc
import os
import select
import sys
import time

gc.disable()  # Collections are a third of the time that torch takes to start and to end.

import torch
from jobs import fresh_pages, spin, touch  # noqa: F401
from torch.profiler import record_function

if "attach" in sys.argv:
    vars(os).pop("memfd_create", None)  # As in conda's builds of Python.
    import profiler_daemon

    profiler_daemon.attach()

torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
last = next((int(word[6:]) for word in sys.argv if word.startswith("steps=")), None)
step = 0


def train():
    global loss, step
    with record_function("whole step"):
        memory = fresh_pages(100)
        with record_function("planted"):
            touch(memory)
        time.sleep(0 if "hurry" in sys.argv else 0.01)
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    step += 1


train()
gc.freeze()
gc.enable()
print(os.getpid(), flush=True)
while step != last:
    if last is None and select.select([0], [], [], 0)[0]:
        if not (line := os.read(0, 4096)):
            break
        exec(line)
        print(step, flush=True)
    train()
print(step, loss.item().hex(), flush=True)
