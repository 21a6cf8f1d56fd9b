"""The paths that read all of a large host's counters and rings together, against scripted kernels."""

import contextlib
import os
import struct
import tempfile
from mmap import PAGESIZE

import pytest

from profiler_daemon.collectors.perf import abi, counters, streams
from profiler_daemon.collectors.perf.cpu_counters import CpuCounters
from profiler_daemon.collectors.perf.encoding import Encoding
from profiler_daemon.units import SECOND

FAULTS = Encoding("page-faults", abi.Attr(1, 2), "software")
ENERGY = Encoding("energy", abi.Attr(9, 2), "power", cpus=frozenset([1]), per_thread=False, scale=0.5)


@pytest.fixture
def read(monkeypatch):
    """Takes the seconds enabled and running, and the value, of CPU 0's faults, CPU 1's, and CPU 1's energy."""
    monkeypatch.setattr(abi, "open_event", lambda *_, **__: os.open(os.devnull, os.O_RDONLY))
    monkeypatch.setattr(abi, "enable", lambda _: None)
    with contextlib.closing(CpuCounters([(FAULTS,), (ENERGY,)])) as under_test:

        def read(*groups):
            packed = [struct.pack("=4Q", 1, on * SECOND, ran * SECOND, value) for on, ran, value in groups]
            monkeypatch.setattr(counters, "read_packed", lambda *_: packed)
            return list(zip(*under_test.read(frozenset([0, 1])), strict=True))

        yield read


def test_only_the_interval_that_was_multiplexed_is_scaled(read):
    read((1, 1, 10), (1, 1, 20), (1, 1, 8))
    second = read((2, 2, 110), (2, 2, 40), (2, 2, 16))
    assert second == [("page-faults", 0, 110), ("page-faults", 1, 40), ("energy", 1, 8)]
    assert read((4, 3, 115), (4, 4, 60), (4, 4, 24))[:2] == [("page-faults", 0, 120), ("page-faults", 1, 60)]
    assert read((5, 4, 122), (5, 5, 61), (5, 5, 26)) == [
        ("page-faults", 0, 127),
        ("page-faults", 1, 61),
        ("energy", 1, 13),
    ]


def test_an_event_that_loses_its_counter_is_absent(read):
    for second in (1, 2):
        read(*[(second, second, second)] * 3)
    assert read((3, 2, 2), (3, 3, 5), (3, 3, 6)) == [("page-faults", 1, 5), ("energy", 1, 3)]


def test_a_cpu_whose_clock_has_stopped_is_absent(read):
    for second in (1, 2):
        read(*[(second, second, second)] * 3)
    assert [cpu for _, cpu, _ in read((2, 2, 2), (3, 3, 5), (3, 3, 6))] == [1, 1]


def ring_holding(stream, data):
    with tempfile.TemporaryFile() as file:
        file.write((bytes(abi.DATA_HEAD) + struct.pack("=Q", len(data))).ljust(PAGESIZE, b"\0") + data)
        file.truncate(2 * PAGESIZE)
        return streams.StreamRing(stream, os.dup(file.fileno()), PAGESIZE)


def test_a_batch_spans_all_its_rings_and_a_loss_is_of_one_ring():
    def stamps(tid, *times):
        return b"".join(struct.pack("=IHHIIq", abi.RECORD_SAMPLE, 0, 24, tid, tid, time) for time in times)

    lost = struct.pack("=IHHQQIIq", abi.RECORD_LOST, 0, 40, 1, 7, 2, 2, 150)
    contents = [stamps(1, 300, 400), b"", stamps(2, 100) + lost + stamps(2, 200), stamps(3, 250)]
    with contextlib.ExitStack() as stack:
        stream = streams.stamped(FAULTS)
        rings = [stack.enter_context(contextlib.closing(ring_holding(stream, data))) for data in contents]
        batch = streams.take_batch(rings, cpu_wide=True, final=False)
        assert streams.take_batch(rings, cpu_wide=True, final=False) is None
    assert list(zip(batch.tids, batch.times, strict=True)) == [(1, 300), (1, 400), (2, 100), (2, 200), (3, 250)]
    assert (batch.start, batch.end, [loss.count for loss in batch.losses]) == (100, 400, [7])
