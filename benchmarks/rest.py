"""The daemon at rest with the default config, beside node_exporter scraped once a second."""

import contextlib
import functools
import http.client
import os
import shutil
import socket
import statistics
import subprocess
import time
from unittest import mock

from benchmarks.daemons import cpu_seconds, daemon, listens, resident_megabytes, started, wake_ups
from benchmarks.harness import Row, interleave
from profiler_daemon.collectors.base import EVERYONE, Roots, SampleBatch
from profiler_daemon.collectors.perf import abi, host
from profiler_daemon.config.schema import PerfSettings

ROUNDS, SECONDS = 6, 10
COLLECTORS = ("cpu", "meminfo", "netdev", "diskstats", "vmstat")
MANY_CPUS = 128


def reading_cost(cpus):
    """CPU seconds and bytes for one reading of the perf collector, the part of the daemon that reads each CPU.

    The counters are real. Those of CPUs that this machine lacks are opened on the ones that it has.
    """
    real, open_event = sorted(os.sched_getaffinity(0)), abi.open_event

    def open_on_real(attr, pid, cpu, *rest, **options):
        return open_event(attr, pid, cpu if cpu < 0 else real[cpu % len(real)], *rest, **options)

    with (
        mock.patch.object(abi, "open_event", open_on_real),
        mock.patch.object(host, "online_cpus", lambda _: frozenset(range(cpus))),
        contextlib.closing(host.PerfCollector(PerfSettings(), Roots())) as collector,
    ):
        costs = []
        for _ in range(6):
            time.sleep(0.1)  # The caches go cold, as between a resting daemon's readings.
            start = time.thread_time()
            collector.sample(batch := SampleBatch(), ())
            assert EVERYONE in batch.rows, batch.unavailable
            size = len(batch.rows[EVERYONE].packet(0).data)
            costs.append(time.thread_time() - start)
    return statistics.median(costs[1:]), size  # The first opens the counters.


def cost_per_cpu():
    runs = interleave(ROUNDS, few=functools.partial(reading_cost, 2), many=functools.partial(reading_cost, MANY_CPUS))
    pairs = list(zip(runs["few"], runs["many"], strict=True))
    times, sizes = ([(many[part] - few[part]) / (MANY_CPUS - 2) for few, many in pairs] for part in (0, 1))
    detail = f"Estimated from {MANY_CPUS} CPUs' counters on this machine's. History grows {sizes[0]:.0f} bytes a second"
    return Row("At rest: CPU time a second for each further CPU", [each * 1e6 for each in times], None, " µs", detail)


def run():
    program = shutil.which("prometheus-node-exporter")
    if not program:
        raise SystemExit("the benchmark `rest` needs Debian's package prometheus-node-exporter.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = [program, "--web.listen-address={}:{}".format(*address), "--collector.disable-defaults"]
    command += ["--web.disable-exporter-metrics", *(f"--collector.{name}" for name in COLLECTORS)]
    with (
        daemon() as ours,
        started(command, lambda: listens(socket.AF_INET, address), stderr=subprocess.DEVNULL) as peer,
    ):
        scraper = http.client.HTTPConnection(*address)

        def scrape_for(seconds):
            before = [cpu_seconds(ours.pid), cpu_seconds(peer.pid), wake_ups(ours.pid)]
            start = time.monotonic()
            for second in range(1, seconds + 1):
                scraper.request("GET", "/metrics")
                assert b"node_vmstat" in scraper.getresponse().read()
                time.sleep(max(0, start + second - time.monotonic()))
            after = [cpu_seconds(ours.pid), cpu_seconds(peer.pid), wake_ups(ours.pid)]
            return [(end - begin) / seconds for begin, end in zip(before, after, strict=True)]

        scrape_for(8)
        our_times, peer_times, wakes = zip(*(scrape_for(SECONDS) for _ in range(ROUNDS)), strict=True)
        resident = resident_megabytes(ours.pid)
    ratios = [mine / theirs for mine, theirs in zip(our_times, peer_times, strict=True)]
    times = f"{Row('', our_times).median * 1e3:.2f} ms a second, against {Row('', peer_times).median * 1e3:.2f} ms"
    yield Row("At rest: CPU time over node_exporter's with five collectors", ratios, 0.6, "×", times)
    yield Row("At rest: wake-ups", wakes, 5, "/s")
    yield Row("At rest: resident memory", [resident], 30, " MB")
    yield cost_per_cpu()
