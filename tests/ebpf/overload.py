"""Starts many threads, then sleeps more often than the ring holds without reading it."""

import contextlib
import json
import os
import resource
import select
import sys
import threading
import time

from profiler_daemon.collectors.ebpf import cache
from profiler_daemon.collectors.ebpf.batch import Order
from profiler_daemon.collectors.ebpf.reader import Reader


def switches():
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw


key = cache.current_key()
reader = Reader(cache.unpack(key, cache.read(sys.argv[1], key)))
reader.obey(Order(1, [os.getpid()], []))
time.sleep(0.01)
tids, entries = [os.getpid()], 0
for _ in range(300):
    thread = threading.Thread(target=int)
    thread.start()
    tids.append(thread.native_id)
    thread.join()
while len(os.listdir("/proc/self/task")) > 1:
    time.sleep(0.01)
for tid in tids:
    with contextlib.suppress(FileNotFoundError):
        entries += bool(reader._threads.get(tid))
found = {"threads_seen": len(reader.read().threads), "entries": entries, "sleeps": 25_000}
poller = select.epoll()
poller.register(reader.alarm, select.EPOLLIN | select.EPOLLET)
poller.poll(0)
before = switches()
time.sleep(0.01)  # Whatever is still owed for an earlier sleep comes now.
reader.read()
target = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw + found["sleeps"]
while resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw < target:
    time.sleep(1e-6)
time.sleep(0.01)
found["was_alarmed"] = bool(poller.poll(0))
batch = reader.read()
seen = batch.threads[os.getpid()]
found |= {"drops": batch.drops, "wake_ups": len(seen.reasons), "missed": len(seen.missed)}
print(json.dumps(found | {"switches": switches() - before}))
