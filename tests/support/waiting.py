"""Waits of a known kind. `python waiting.py KIND FOLDER` prints its pid, waits for a line, and prints what it did."""

import json
import mmap
import os
import resource
import socket
import sys
import threading
import time

ROUNDS = 40


def _run_queue_ns():
    with open("/proc/thread-self/schedstat") as file:
        return int(file.read().split()[1])


def _sleeps():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def moment():
    """The time, and the sleeps until then."""
    while True:
        sleeps, now = _sleeps(), time.monotonic_ns()
        if _sleeps() == sleeps:
            return now, sleeps


def _nap(seconds=0.002):
    """A thread that is preempted for long enough finds its timer expired, and does not sleep."""
    before = _sleeps()
    while _sleeps() == before:
        time.sleep(seconds)


def _until_asleep(tid, slept):
    """Its state says so while it is still on its way, when a write would spare it the sleep. Its count does not."""
    while True:
        with open(f"/proc/{tid}/status") as file:
            status = dict(line.split(":\t", 1) for line in file if ":\t" in line)
        if status["State"][0] == "S" and (sleeps := int(status["voluntary_ctxt_switches"])) > slept:
            return sleeps
        time.sleep(0.001)


def contend():
    before = _run_queue_ns()
    while (waited := _run_queue_ns() - before) < 500_000_000:
        until = time.thread_time() + 0.004
        while time.thread_time() < until:
            pass
        time.sleep(0.001)
    return {"run_queue_ns": waited}


def _converse(theirs, ours):
    reader, slept = os.getpid(), _sleeps()
    if (writer := os.fork()) == 0:
        for _ in range(ROUNDS):
            _nap()
            slept = _until_asleep(reader, slept)
            os.write(theirs, b"x")
        os._exit(0)
    for _ in range(ROUNDS):
        os.read(ours, 1)
    return {"writer": writer}


def pipe():
    return _converse(*reversed(os.pipe()))


def unix_socket():
    return _converse(*(each.detach() for each in socket.socketpair()))


def lock():
    held = threading.Lock()
    held.acquire()

    def release():
        for _ in range(ROUNDS):
            while not held.locked():
                _nap()
            _nap()
            held.release()

    releaser = threading.Thread(target=release)
    releaser.start()
    for _ in range(ROUNDS):
        held.acquire()
    return {"releaser": releaser.native_id}


def sleep():
    for _ in range(ROUNDS):
        _nap()
    return {}


def many_sleeps():
    for _ in range(100 * ROUNDS):
        _nap(0.0002)
    return {}


def write(flags=os.O_DIRECT, after=lambda fd: None):
    page = mmap.mmap(-1, mmap.PAGESIZE)
    for _ in range(ROUNDS):
        os.pwrite(files[flags], page, 0)
        after(files[flags])
    return {}


def fsync():
    return write(0, os.fsync)


def major_faults():
    os.posix_fadvise(files[0], 0, 0, os.POSIX_FADV_DONTNEED)
    with mmap.mmap(files[0], 0) as mapped:
        mapped.madvise(mmap.MADV_RANDOM)
        return {"sum": sum(mapped[:: mmap.PAGESIZE])}


if __name__ == "__main__":
    kind, path = globals()[sys.argv[1]], os.path.join(sys.argv[2], "written")
    files = {}
    if kind in (write, fsync, major_faults):
        files = {flags: os.open(path, os.O_RDWR | os.O_CREAT | flags) for flags in (0, os.O_DIRECT)}
        os.write(files[0], b"x" * mmap.PAGESIZE * ROUNDS)
        os.fsync(files[0])
    print(os.getpid(), flush=True)
    sys.stdin.readline()
    start, before = moment()
    facts = kind()
    end, after = moment()
    print(json.dumps(facts | {"sleeps": after - before, "start": start, "end": end}), flush=True)
    sys.stdin.read()
