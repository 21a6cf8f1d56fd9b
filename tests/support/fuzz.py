"""usage: fuzz.py ROUNDS

Feeds each parser seeded mutations of a valid input, under caps on memory and CPU time. Anything but a
result or a ProfilerError ends it with a traceback. It prints how many of each there were.
"""

import collections
import json
import random
import resource
import struct
import sys
import tempfile
from pathlib import Path

import msgpack

from profiler_daemon import ProfilerError
from profiler_daemon.collectors.perf.streams import SWITCH_STREAM, decode
from profiler_daemon.daemon.requests import RequestReader
from profiler_daemon.formats.recording import reader as recording
from profiler_daemon.merged.trace import merge_trace

FORMATS = Path(__file__).parents[1] / "project/formats"
TRACE, RECORDING = FORMATS / "v1.trace.json", (FORMATS / "v1.msgpack").read_bytes()
REQUESTS = [{"type": "hello", "version": 1}, {"type": "subscribe", "events": ["cs"]}, {"type": "history", "last": 9}]
HARD = [
    b"\xff" * 8,
    bytes(8),
    b"\xdd\xff\xff\xff\xff",
    b"\x91" * 99,
    b"[" * 2000,
    b'"',
    b"\\",
    b"1e999",
    b"-",
    b"9" * 30,
]


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        new = chance.choice([chance.randbytes(1), chance.randbytes(1), chance.choice(HARD), data[other : other + 40]])
        data[at : at + chance.choice([len(new), len(new), 0, 7])] = new
    return bytes(data)


def main(rounds, folder):
    clean = recording.parse([RECORDING], "clean")

    def trace(data):
        (folder / "trace").write_bytes(data)
        merge_trace(folder / "trace", clean, folder / "out")
        json.loads((folder / "out").read_bytes())

    def recorded(data):
        merge_trace(TRACE, recording.parse([data], "damaged"), folder / "out")
        json.loads((folder / "out").read_bytes())

    parsers = {
        "request": (b"".join(map(msgpack.packb, REQUESTS)), lambda data: list(RequestReader().feed(data))),
        "ring": (struct.pack("=IHHIIq", 14, 0x2000, 24, 7, 7, 99) * 9, lambda data: decode(SWITCH_STREAM, data)),
        "trace": (TRACE.read_bytes(), trace),
        "recording": (RECORDING, recorded),
    }
    outcomes = collections.Counter()
    for name, (valid, parse) in parsers.items():
        for seed in range(rounds):
            try:
                parse(mutate(valid, random.Random(seed)))
                outcomes[f"{name} result"] += 1
            except ProfilerError:
                outcomes[f"{name} error"] += 1
            except BaseException:
                print(f"{name}, seed {seed}", file=sys.stderr)
                raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    rounds = int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_DATA, (512 << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30 + rounds // 10,) * 2)
    with tempfile.TemporaryDirectory() as scratch:
        main(rounds, Path(scratch))
