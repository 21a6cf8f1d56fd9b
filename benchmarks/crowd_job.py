"""Times entering a profiler, and an op inside it, beside threads that each map and touch a page twice a second.

usage: python -m benchmarks.crowd_job (torch | ours) THREADS
"""

import json
import mmap
import os
import sys
import threading
import time

import torch

import profiler_daemon

SECONDS = 2.5


def wake(delay):
    time.sleep(delay)
    while True:
        with mmap.mmap(-1, mmap.PAGESIZE) as page:
            page[0] = 1
        time.sleep(0.5)


def op_seconds(duration):
    start, calls = time.monotonic(), 0
    while time.monotonic() - start < duration:
        torch.ones(4096, 4096).sum()
        calls += 1
    return (time.monotonic() - start) / calls


def main(profiler, threads):
    # Torch's first profile imports for seconds, and that time varies by more than all of ours. Ours stays cold.
    with torch.profiler.profile():
        pass
    for index in range(threads):
        threading.Thread(target=wake, args=[1 + 0.5 * index / threads], daemon=True).start()
    time.sleep(1.5)
    op_seconds(0.3)
    print(flush=True)  # It is still at its pace.
    start = time.monotonic()
    with (profiler_daemon if profiler == "ours" else torch.profiler).profile() as profile:
        found = {"entering": time.monotonic() - start, "op": op_seconds(SECONDS)}
    if profiler == "ours":
        found["was_counted"] = "page-faults" in profile.counter_table()
    print(json.dumps(found), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
