"""From made-up batches to records. It needs no eBPF."""

from array import array
from types import SimpleNamespace

import msgpack

from profiler_daemon.collectors.ebpf.batch import Batch, Seen
from profiler_daemon.collectors.ebpf.feed import Feed
from profiler_daemon.units import MILLISECOND as MS


def test_block_requests_are_a_running_count_every_tenth_of_a_second():
    tree, packets = SimpleNamespace(listeners=[], processes={7: None}, threads={7: None}), []
    feed = Feed(tree, lambda: False, packets.append)
    tree.listeners[0]({"key": 7, "process": 7, "start": 0})
    for start, ends in ((0, (50, 150, 160)), (300, (450,))):
        seen = Seen(b"", b"", [], [], [((end - 1) * MS, end * MS) for end in ends], [])
        feed.take(Batch(0, start * MS, (start + 300) * MS, 0, {7: seen}))
    feed.flush()
    counts = [msgpack.unpackb(each.data) for each in packets if each.series[0].name == "block_io_requests"]
    assert [(array("q", each["time"])[0] // MS, each["value"]) for each in counts] == [
        *((0, 0), (100, 1), (200, 3), (300, 3)),
        *((400, 3), (500, 4), (600, 4)),
    ]
