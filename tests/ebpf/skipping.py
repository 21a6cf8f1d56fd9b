"""Sleeps under a program that misses some events. `python skipping.py CACHE WHAT`: a tracepoint, or `switch_in`."""

import json
import struct
import sys
import threading
import time

from profiler_daemon.collectors.ebpf import cache
from profiler_daemon.collectors.ebpf.batch import Order
from profiler_daemon.collectors.ebpf.reader import Reader
from profiler_daemon.records import WAIT_REASONS
from support.waiting import ROUNDS, moment

key, skipped = cache.current_key(), sys.argv[2]
program = cache.unpack(key, cache.read(sys.argv[1], key))
program["functions"].pop(skipped, None)
reader, tid = Reader(program), threading.get_native_id()
reader.obey(Order(1, [tid], []))
time.sleep(0.01)

start, before = moment()
if skipped == "switch_in":  # What that leaves in the map: a running thread that was woken and is still marked asleep.
    reader._threads.put(tid, struct.pack("=QQII", start, start + 1, WAIT_REASONS.index("futex"), True))
for _ in range(ROUNDS):
    time.sleep(0.001)
end, after = moment()
time.sleep(0.01)

seen = reader.read().threads[tid]
wake_ups = zip(memoryview(seen.wake_times).cast("q"), seen.reasons, strict=True)
reasons = [WAIT_REASONS[reason] for at, reason in wake_ups if start <= at <= end]
missed = sum(start <= at <= end for at, _ in seen.missed)
print(json.dumps({"sleeps": after - before, "reasons": reasons, "missed": missed}))
