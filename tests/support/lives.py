"""Attached jobs that are ended with all that they started, and made-up journals."""

import contextlib
import json
import os
import random
import subprocess
import sys
from array import array

import msgspec
import psutil

from profiler_daemon import packing
from profiler_daemon.daemon.journal.store import Store
from profiler_daemon.jobs import STEP_DETAILS, STEPPING_THREAD
from profiler_daemon.journal.chunks import Batch, Rank, Recent, Samples
from profiler_daemon.records import STACK_STATES
from profiler_daemon.reports.reading import report_journal
from support import cli

MS = 1_000_000
BEGIN = 1_790_000_000 * 10**9
FRAMES = [
    ("train", "/home/me/train.py", 40),
    ("_call_impl", "/env/site-packages/torch/nn/modules/module.py", 1700),
    ("poll_scheduler", "/home/me/train.py", 52),
]


@contextlib.contextmanager
def job(daemon, *words, wrap=list, **environment):
    environment = os.environ | {"PROFILER_DAEMON_SOCKET": daemon.socket} | environment
    command = wrap([sys.executable, *map(str, words)])
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    each.kill()


def ask(daemon, *words):
    return json.loads(cli(*words, "--json", "--socket", daemon.socket).stdout)


def made_up(count, extra_ms=lambda number: 0, step_ms=200, every=10, rank=0, memory=None):
    """Entries for a store. Steps compute, and then sleep in `poll_scheduler` for their extra time."""
    chance, now, sampled = random.Random(rank), 0, 0
    for first in range(0, count, every):
        rows, samples = [], Samples(FRAMES, [(-1, 0), (0, 1), (0, 2)])
        for number in range(first, min(first + every, count)):
            work = round(step_ms * MS * chance.uniform(0.95, 1.05))
            rows.append((now, end := now + work + round(extra_ms(number) * MS), number, work / 1000))
            while sampled < end:
                node, state = (1, "running") if sampled < now + work else (2, "sleep")
                samples.rows.append((sampled, node, STACK_STATES.index(state), STEPPING_THREAD, 1))
                sampled += round(chance.uniform(50, 150) * MS)
            samples.memory += [(100 + rank, end, round(memory(number)))] if memory else []
            now = end
        starts, ends, numbers, on_cpu = zip(*rows, strict=True)
        details = dict.fromkeys(STEP_DETAILS, bytes(8 * len(rows)))
        details |= dict.fromkeys(("on_cpu_us", "process_cpu_us"), array("d", on_cpu).tobytes())
        batch = Batch(array("q", starts).tobytes(), array("q", ends).tobytes(), array("d", numbers).tobytes(), details)
        about = Rank(f"boot-{100 + rank}-1", "8812", "node", 100 + rank, "python", BEGIN, ["8812"], rank)
        about.steps, about.last = numbers[-1] + 1, BEGIN + now
        yield about, packing.pack(Recent(BEGIN, [batch], [packing.pack(samples)])), len(rows)


def report_of(store, last=None):
    ranks, answer = store.ranks(), []
    for rank, chunks in zip(ranks, store.chunks([each.key for each in ranks], 0), strict=True):
        answer += [{"type": "rank", **msgspec.to_builtins(rank)}, *({"type": "chunk", "data": each} for each in chunks)]
    return report_journal(answer, last)


def stored(folder, entries, most=1 << 30):
    store = Store(folder / "0.sqlite")
    store.write(list(entries), 0, most)
    return store
