"""usage: planted.py FOLDER [STEP_FILE]

A job whose 100 ranges named "planted" each touch 100 fresh pages, and whose range "long" touches 20,000.
It writes FOLDER/rank<RANK>.json, and prints its pid. Midway, it writes a number of seconds to STEP_FILE.
"""

import gc
import os
import sys
import time
from pathlib import Path

gc.disable()  # Collections are a third of the time that torch takes to start and to end.

import torch
from jobs import fresh_pages, touch
from torch.profiler import record_function

import profiler_daemon

gc.freeze()
gc.enable()

if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
with profiler_daemon.profile() as prof:
    for index in range(100):
        memory = fresh_pages(100)
        with record_function("planted"):
            touch(memory)
        if index == 50 and sys.argv[2:]:
            with open(sys.argv[2], "r+b") as file:
                file.write(b"\x02")
    with record_function("long"):
        time.sleep(0.25)
        touch(fresh_pages(20_000))
        time.sleep(0.25)
    if "RANK" in os.environ:
        torch.distributed.all_reduce(torch.ones(1))
prof.export_chrome_trace(Path(sys.argv[1], f"rank{os.environ.get('RANK', 0)}.json"))
print(os.getpid())
