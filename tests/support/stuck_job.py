"""usage: stuck_job.py CASE. An attached job that makes 20 steps, prints its pid, and then does as the case says."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time

import profiler_daemon

first, second = threading.Lock(), threading.Lock()


def flush_metrics():
    with second:
        first.acquire()


def lock():
    with first:
        threading.Thread(target=flush_metrics, name="flusher", daemon=True).start()
        while not second.locked():
            time.sleep(0.01)
        second.acquire()


def native_gil():
    re.match(r"(a+)+$", "a" * 80 + "b")


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def polling():
    while not os.path.exists("/nonexistent/ready"):
        time.sleep(0.05)


def crash(*_):
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGKILL)


def dead_worker():
    results = multiprocessing.Queue()
    multiprocessing.Process(target=crash).start()
    results.get()


def dead_pool_worker():
    multiprocessing.Pool(1).map(crash, [0])


def full_pipe():
    ends = os.pipe()
    os.write(ends[1], bytes(1 << 20))


def rest(seconds):
    time.sleep(seconds)


def tokenize():
    rest(0.05)


def score():
    rest(0.05)


def evaluating():
    while True:
        tokenize()
        score()


def busy_child():
    child = multiprocessing.Process(target=evaluating)
    child.start()
    child.join()


def stepping():
    while True:
        time.sleep(0.02)
        profiler_daemon.step()


def saving():
    class SlowDisk:
        def write(self, _):
            time.sleep(1000)

    import numpy

    numpy.save(SlowDisk(), [1])


def compiling():
    import torch

    torch.compile(lambda x: x + 1, backend=lambda *_: time.sleep(1000))(torch.ones(1))


def mismatched():
    tensor = torch.ones(4)
    if torch.distributed.get_rank() == 2:
        torch.distributed.barrier(group=everyone)
    torch.distributed.all_reduce(tensor)


def stopped_rank():
    if torch.distributed.get_rank() == 1:
        stopped()
    torch.distributed.all_reduce(torch.ones(4))


def evaluating_rank():
    if torch.distributed.get_rank() == 0:
        evaluating()
    torch.distributed.barrier()


multiprocessing.set_start_method("fork")
profiler_daemon.attach()
if "RANK" in os.environ:
    import torch

    torch.distributed.init_process_group("gloo")
    everyone = torch.distributed.new_group()
for _ in range(20):
    time.sleep(0.05)
    profiler_daemon.step()
time.sleep(0.6)  # The hook reports twice a second, and some cases leave it no chance.
print(os.getpid(), flush=True)
globals()[sys.argv[1]]()
