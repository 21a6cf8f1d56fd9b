"""Runs in another machine. As an ordinary user, it reads its own stacks and a forked child's, and prints them."""

import json
import os
import sys
import threading
import time

from profiler_daemon.client.stack_reader import StackReader


def in_a_child():
    time.sleep(600)


def hog():
    while True:
        sum(range(1000))


def wants_the_gil():
    end = time.monotonic() + float(sys.argv[1] if sys.argv[1:] else 8)
    while time.monotonic() < end:
        time.sleep(0)


def main():
    import ctypes

    import msgpack

    os.setgid(61501)
    os.setuid(61501)
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # Dumpable, as a process that began as that user is.
    if not (child := os.fork()):
        in_a_child()
    try:
        reader = StackReader()
        reader.start(50, 0)
        reader._started.wait(120)
        threading.Thread(target=hog, daemon=True).start()
        wants_the_gil()
        reader._process.say("stop")
        reader._thread.join(60)
        reader.stop()
    finally:
        os.kill(child, 9)
    unpacker, seen = msgpack.Unpacker(), set()
    unpacker.feed(b"".join(reader.blocks()))
    for record in (each for each in unpacker if each["type"] == "stacks"):
        nodes, stacks = (memoryview(record[name]).cast("i") for name in ("nodes", "stack"))
        seen |= {
            (record["frames"][nodes[node]][0], state & 127) for node, state in zip(stacks, record["state"], strict=True)
        }
    print(
        "RESULT",
        json.dumps({"machine": os.uname().machine, "trouble": reader.trouble, "seen": sorted(seen)}),
        flush=True,
    )


main()
