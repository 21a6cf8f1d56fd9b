"""Threads take turns only when a round of samples would pass its budget."""

import os
import subprocess
import sys

import pytest

from profiler_daemon.stacks.sampler import OFTEN, Sampler
from profiler_daemon.stacks.tree import Tree
from profiler_daemon.units import HOUR

THREADS = 40
JOB = f"""
import sys, threading
ready = threading.Barrier({THREADS})
def wait():
    ready.wait()
    threading.Event().wait()
for _ in range({THREADS} - 1):
    threading.Thread(target=wait, daemon=True).start()
ready.wait()
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(("budget", "read"), [(1, {THREADS}), (0, {15, 16})])
def test_threads_are_skipped_and_counted_only_past_the_budget(budget, read):
    """The clock is first read before the sixteenth thread. The GIL's last holder is read wherever its turn is."""
    with subprocess.Popen([sys.executable, "-IS", "-c", JOB], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        tree = Tree(job.pid, os.open(f"/proc/{job.pid}/mem", os.O_RDONLY), lambda _: None)
        sampler = Sampler(tree, HOUR, lambda: None, has_leaves=False, pace=OFTEN._replace(budget=budget))
        sampler.tick()
        batch = sampler.take_batch()
        tree.processes[job.pid].close()
    assert len(batch) + batch.torn in read
    assert len(batch) + batch.torn + batch.skipped == THREADS
