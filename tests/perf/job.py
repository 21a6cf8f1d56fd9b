"""A process to follow. It evaluates each line of its input, and answers with a line of JSON.

It uses the standard library alone, since it also runs in the emulated machine.
"""

import ctypes
import json
import mmap
import os
import sys
import threading
import time

workers = {}
_released = threading.Event()


def timed(work, *arguments):
    cpu, start = time.thread_time_ns(), time.monotonic_ns()
    work(*arguments)
    end = time.monotonic_ns()
    return {"tid": threading.get_native_id(), "start": start, "end": end, "cpu": time.thread_time_ns() - cpu}


def _touch(memory):
    for offset in range(0, len(memory), mmap.PAGESIZE):
        memory[offset] = 1


def plant(pages):
    """One page fault for each page."""
    with mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        return timed(_touch, memory)


def plant_many(rounds):
    for _ in range(rounds):
        plant(1000)


def sleep(seconds):
    return timed(time.sleep, seconds)


def _spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def spin(seconds):
    return timed(_spin, seconds)


def _count(rounds):
    for _ in range(rounds):
        pass


def count(rounds):
    """Work in user mode whose instructions are linear in `rounds`."""
    return timed(_count, rounds)


def _launch(kind, work):
    if kind == "thread":
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        return thread.native_id
    if pid := os.fork():
        return pid
    inherited = list(workers.values())  # Kept, or their descriptors would be closed twice.
    workers.clear()
    for requests, _ in inherited:
        os.close(requests.fileno())  # Another thread may have held the file's lock at the fork.
    try:
        work()
    finally:
        os._exit(0)


def start(kind, first="None"):
    """A "thread" or a "child" that evaluates `first` at once, then serves `ask`. Returns its id and that value."""
    (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
    workers[None] = os.fdopen(our_out, "w"), os.fdopen(our_in)
    print(first, file=workers[None][0], flush=True)
    tid = _launch(kind, lambda: serve(os.fdopen(their_in), os.fdopen(their_out, "w")))
    workers[tid] = workers.pop(None)
    return tid, json.loads(workers[tid][1].readline())


def ask(tid, line):
    print(line, file=workers[tid][0], flush=True)
    return json.loads(workers[tid][1].readline())


def finish(tid):
    workers.pop(tid)[0].close()


def park(threads):
    """Start that many threads, which sleep until `release`. Returns their ids."""
    parked = [threading.Thread(target=_released.wait, daemon=True) for _ in range(threads)]
    for thread in parked:
        thread.start()
    return [thread.native_id for thread in parked]


def release():
    _released.set()


def churn(threads):
    """Start and join that many threads, as fast as C can."""
    libc, handle = ctypes.CDLL(None), ctypes.c_ulong()
    for _ in range(threads):
        assert libc.pthread_create(ctypes.byref(handle), None, libc.getpid, None) == 0
        assert libc.pthread_join(handle, None) == 0


def become(*python):
    """Exec that Python, or ours, on this script."""
    python = python or (sys.executable,)
    os.execv(python[0], [*python, "-S", __file__])


def become_from_a_thread():
    threading.Thread(target=become).start()
    time.sleep(60)


def serve(requests, answers):
    for line in requests:
        print(json.dumps(eval(line)), file=answers, flush=True)


if __name__ == "__main__":
    print(os.getpid(), flush=True)
    serve(sys.stdin, sys.stdout)
