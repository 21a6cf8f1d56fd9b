"""The profiler's own CPU time while `profile` records a transformer's training. `stacks` has the stacks' reader."""

import statistics
import time

import psutil

import profiler_daemon
from benchmarks.daemons import cpu_seconds
from benchmarks.harness import Row
from benchmarks.transformer_job import training
from profiler_daemon.client.connection import fetch_status

ROUNDS, SECONDS = 3, 12


def _train_for(seconds, train):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        train()


def _shares(train):
    """Percent of a core, for each part."""
    with profiler_daemon.profile() as prof:
        subscriber = prof._recording._subscriber
        assert "ebpf" not in subscriber.unavailable, subscriber.unavailable["ebpf"]
        daemon = psutil.Process(fetch_status(subscriber._connection.address)["pid"])
        children = [each.pid for each in daemon.children() if each.status() != psutil.STATUS_ZOMBIE]
        reader = time.pthread_getcpuclockid(subscriber.thread.ident)

        def used():
            return cpu_seconds(daemon.pid), sum(map(cpu_seconds, children)), time.clock_gettime(reader)

        before, start = used(), time.monotonic()
        _train_for(SECONDS, train)
        return [100 * (now - then) / (time.monotonic() - start) for now, then in zip(used(), before, strict=True)]


def run():
    with training(threads=1) as train:
        rounds = [_shares(train) for _ in range(ROUNDS)]
    parts = map(statistics.median, zip(*rounds, strict=True))
    detail = "The daemon {:.2f}%, its eBPF process {:.2f}%, and the thread in the job {:.2f}%".format(*parts)
    yield Row("The profiler's own CPU time, as a share of a core", [sum(each) for each in rounds], 1, "%", detail)
