"""Real torch and real perf events, against work whose cost is known."""

import contextlib
import gc
import os
import random
import resource
import time
from statistics import median

import pytest
import torch
from torch.profiler import record_function

from support import needs_perf
from support.jobs import BUSY, PAGE, fresh_pages, running, spin, touch

pytestmark = [needs_perf, pytest.mark.usefixtures("served"), pytest.mark.filterwarnings("error:profiler-daemon")]


@contextlib.contextmanager
def pinned(*pids):
    allowed = os.sched_getaffinity(0)
    for pid in (0, *pids):
        os.sched_setaffinity(pid, {min(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def test_ranges_carry_their_planted_page_faults(profiled):
    counts = random.Random(1).choices(range(1, 300), k=200)
    memories = [fresh_pages(count) for count in counts]

    def work():
        for memory in memories:
            with record_function("planted"):
                touch(memory)

    trace = profiled(work, perf_events=["faults"])
    extra = [found - count for found, count in zip(trace.values("planted", "page-faults"), counts, strict=True)]
    assert min(extra) == 0
    assert extra.count(0) >= 190
    assert trace.summary["events"]["page-faults"]["accuracy"] == "exact"
    assert trace.summary["lost"] == {}


def test_the_all_threads_count_holds_every_fault(profiled):
    pages = 8192
    tensors = [torch.frombuffer(fresh_pages(pages), dtype=torch.float32, count=pages * PAGE // 4) for _ in range(5)]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        trace = profiled(lambda: [tensor.fill_(1) for tensor in tensors])
    finally:
        torch.set_num_threads(threads)
    everyone = trace.values("aten::fill_", "page-faults (all threads)")
    assert len(everyone) == 5
    assert all(pages <= count < pages * 1.05 for count in everyone)
    assert all(pages / 2 <= count < pages * 0.55 for count in trace.values("aten::fill_", "page-faults"))


def test_time_on_cpu_agrees_with_the_threads_clock(profiled):
    truths = []

    def work():
        for milliseconds in (10, 15, 20, 30, 50) * 3:
            with record_function("spin"):
                start = time.thread_time()
                spin(milliseconds / 1000)
                truths.append((time.thread_time() - start) * 1e6)

    found = profiled(work).values("spin", "on_cpu_us")
    errors = sorted(abs(ours / truth - 1) for ours, truth in zip(found, truths, strict=True))
    # A hypervisor can take the CPU without a context switch. The thread's clock leaves that time out.
    assert errors[len(errors) * 2 // 3] < 0.03


def test_a_sleep_is_blocked_and_the_states_add_up(profiled):
    def work():
        with record_function("sleep"):
            time.sleep(0.1)
        torch.ones(300, 300).mm(torch.ones(300, 300))

    trace = profiled(work)
    (sleep,) = trace.slices("sleep")
    assert sleep["args"]["blocked_us"] > 99_000
    assert sleep["args"]["context-switches"] >= 1
    for op in [sleep, *trace.slices("aten::")]:
        parts = op["args"]["on_cpu_us"] + op["args"].get("runnable_us", 0) + op["args"].get("blocked_us", 0)
        assert parts == pytest.approx(op["dur"], abs=1e-6)


def test_a_neighbour_on_the_core_is_runnable(profiled):
    def work():
        with record_function("shared core"):
            spin(0.2)

    with running(BUSY) as neighbour, pinned(neighbour.pid):
        (op,) = profiled(work).slices("shared core")
    assert op["args"]["runnable_us"] > 100_000
    assert op["args"].get("blocked_us", 0) < op["args"]["runnable_us"] / 5


def test_the_clocks_bound_is_small_and_holds_without_the_marks(profiled):
    """One fault in a range of a few microseconds falls outside it if the clocks differ by more than that."""
    memories = [fresh_pages(1) for _ in range(300)]
    scope = torch._C._profiler._RecordFunctionFast

    def work():
        for memory in memories:
            spin(0.0002)
            with scope("one fault"):
                memory[0] = 1

    trace = profiled(work)
    assert trace.summary["clock"]["method"] == "marks"
    assert 0 < trace.summary["clock"]["error_bound_ns"] < 20_000
    assert sum(count >= 1 for count in trace.values("one fault", "page-faults")) >= 297
    assert median(trace.values("one fault", "page-faults")) == 1


def test_context_switches_agree_with_the_kernels_count(profiled):
    counted = []

    def switches():
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        return usage.ru_nvcsw + usage.ru_nivcsw

    def work():
        outer = switches()
        with record_function("naps"):
            inner = switches()
            for _ in range(50):
                time.sleep(0.001)
            counted.append(switches() - inner)
        counted.append(switches() - outer)

    (found,) = profiled(work).values("naps", "context-switches")
    assert 50 <= counted[0] <= found <= counted[1]


def test_a_garbage_collection_becomes_a_slice(profiled):
    def work():
        kept = [[] for _ in range(200_000)]  # noqa: F841
        with record_function("collect"):
            gc.collect()

    trace = profiled(work)
    (outer,) = trace.slices("collect")
    pause = [each for each in trace.slices("Python GC") if each["args"]["generation"] == 2][-1]
    assert outer["ts"] <= pause["ts"] < pause["ts"] + pause["dur"] <= outer["ts"] + outer["dur"]
    assert pause["dur"] > outer["args"]["on_cpu_us"] / 2
    assert pause["tid"] != outer["tid"]
