"""The reader of stacks: its CPU time beside py-spy's, what it adds to a step, and its cost on hard processes."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.harness import Row, interleave
from profiler_daemon.client.stack_reader import StackReader
from profiler_daemon.formats import stacks
from profiler_daemon.formats.recording import wire

SECONDS, WINDOW, WINDOWS = 6, 0.4, 61
TRAINER = """\
import select, statistics, sys, time, torch
torch.set_num_threads(1)
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader([torch.ones(32, 128)] * 10**6, 8, num_workers=2)
times = []
for number, batch in enumerate(loader):
    start = time.perf_counter()
    model(batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.perf_counter() - start)
    if number == 5 or select.select([0], [], [], 0)[0] and sys.stdin.readline():
        print(statistics.median(times), flush=True)
        times = []
"""
THREADS = """\
import threading, time
def idle():
    while True: time.sleep(2)
for _ in range(2000): threading.Thread(target=idle, daemon=True).start()
print(flush=True)
while True: pass
"""
DEEP = """\
import sys
sys.setrecursionlimit(2000)
def down(depth):
    while depth == 0: pass
    down(depth - 1)
print(flush=True)
down(1000)
"""


@contextlib.contextmanager
def running(code):
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as job:
        try:
            job.stdout.readline()
            yield job
        finally:
            for process in [*psutil.Process(job.pid).children(), job]:
                process.kill()


@contextlib.contextmanager
def reading(pid):
    reader = StackReader(pid)
    try:
        reader.start(100, 0)
        yield reader
    finally:
        reader.stop()
    assert not reader.trouble, reader.trouble


def _messages(reader):
    return list(wire.messages(reader.blocks(), "the reader's records"))


def _share_of_a_core(pid):
    def used():
        return sum(int(each.read_text().split()[0]) for each in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9

    time.sleep(1)
    before, start = used(), time.monotonic()
    time.sleep(SECONDS)
    return (used() - before) / (time.monotonic() - start)


def ours(pid):
    with reading(pid) as reader:
        share = _share_of_a_core(next(each.pid for each in _messages(reader) if getattr(each, "reader_tid", None)))
    return share, stacks.join([each for each in _messages(reader) if isinstance(each, wire.Stacks)], 0)


def theirs(pid):
    words = [
        "record",
        "--nonblocking",
        "--subprocesses",
        "--rate",
        "100",
        "--format",
        "raw",
        "-o",
        os.devnull,
        "--pid",
        str(pid),
    ]
    with subprocess.Popen(
        [Path(sys.executable).with_name("py-spy"), *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as spy:
        try:
            return _share_of_a_core(spy.pid)
        finally:
            spy.kill()


def step_time(job):
    """The median of a window's steps."""
    for pause in (WINDOW, 0):
        print(file=job.stdin, flush=True)
        found = float(job.stdout.readline())
        time.sleep(pause)
    return found


def run():
    with running(TRAINER) as job:
        shares = interleave(3, ours=lambda: ours(job.pid)[0], theirs=lambda: theirs(job.pid))
        ratios = [own / other for own, other in zip(shares["ours"], shares["theirs"], strict=True)]
        own, other = (statistics.median(shares[name]) for name in ("ours", "theirs"))
        yield Row(
            "Stacks at 100 Hz: CPU time, over py-spy's", ratios, 0.2, detail=f"{own:.1%} of a core, and {other:.1%}"
        )

        def read():
            with reading(job.pid):
                return step_time(job)

        times = interleave(WINDOWS, read=read, alone=lambda: step_time(job))
        slowdowns = sorted(100 * (read / alone - 1) for read, alone in zip(times["read"], times["alone"], strict=True))
        low, high = (slowdowns[round(WINDOWS / 2 + side * 0.98 * WINDOWS**0.5)] for side in (-1, 1))
        yield Row(
            "  Slowdown of a step, with a core spare",
            slowdowns,
            2,
            "%",
            f"95% interval of the median: {low:.1f} to {high:.1f}",
        )
    for name, code, count in (("2,000 threads", THREADS, "skipped"), ("a stack 1,000 deep", DEEP, "cut")):
        with running(code) as job:
            share, sampled = ours(job.pid)
        assert getattr(sampled, count)
        detail = f"{sampled.counts.sum():,} samples, {getattr(sampled, count):,} counted as {count}"
        yield Row(f"  Share of a core with {name}", [100 * share], 15, "%", detail)
