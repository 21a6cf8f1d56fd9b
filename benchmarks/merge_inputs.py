"""Traces and recordings for the merge's benchmarks. As a script, it writes a real pair with torch."""

import math
import sys
from array import array

import msgpack
import numpy as np

BASE, PID = 1790857026000000000, 4100
START, PERIOD = 1_000_000, 20  # Microseconds.
NAMES = [
    "aten::linear",
    "aten::t",
    "aten::as_strided",
    "aten::addmm",
    "autograd::engine::evaluate_function: MmBackward0",
]

# As torch 2.13 writes them with record_shapes.
OP = """  {
    "ph": "X", "cat": "cpu_op", "name": "%s", "pid": 4100, "tid": %d,
    "ts": %.3f, "dur": %.3f,
    "args": {
      "External id": %d,"Record function id": 0, "Concrete Inputs": ["", "", "1"], \
"Input type": ["float", "float", "Scalar"], "Input Strides": [[128, 1], [1, 128], []], \
"Input Dims": [[1024, 128], [128, 512], []], "Ev Idx": %d
    }
  },
"""
STEP = """  {
    "ph": "X", "cat": "user_annotation", "name": "ProfilerStep#%d", "pid": 4100, "tid": 4100,
    "ts": %.3f, "dur": %.3f, "args": {"External id": 0}
  },
"""
FLOW = """  {
    "ph": "s", "id": %d, "pid": 4100, "tid": 4100, "ts": %.3f,
    "cat": "fwdbwd", "name": "fwdbwd"
  },
"""


def write_trace(path, least=math.inf, ops=math.inf, threads=2, run=5000, period=PERIOD, step=0):
    """Of `least` bytes, or of `ops` ops. The threads take turns of `run` ops. Returns how many ops it has.

    With `step`, a ProfilerStep range holds each so many ops.
    """
    with open(path, "w") as file:
        size = file.write(f'{{\n  "schemaVersion": 1,\n  "baseTimeNanoseconds": {BASE},\n  "traceEvents": [\n')
        most, ops = ops, 0
        while size < least and ops < most:
            ts, tid = START + ops * period + ops % 997 / 1000, PID + ops // run % threads
            size += file.write(OP % (NAMES[ops % len(NAMES)], tid, ts, 1 + ops * 7919 % 17_000 / 1000, ops, ops))
            size += file.write(FLOW % (ops, ts)) if ops % 10 == 0 else 0
            size += file.write(STEP % (ops // step, ts - 1, step * period - 1)) if step and ops % step == 0 else 0
            ops += 1
        file.write(f'  {{"ph": "i", "s": "g", "name": "Record Window End", "pid": "", "tid": "", "ts": {ts}}}\n  ]\n}}')
    return ops


def write_recording(path, span, threads=4):
    """The four default events. Each thread faults 20,000 times a second, switches 2,000 times, and is sampled 1,000."""
    random = np.random.default_rng(0)
    first, last = (START - 1000) * 1000, (START + span + 1000) * 1000
    declared = [
        {"name": "thread_state", "kind": "state"},
        {"name": "page-faults", "kind": "delta", "accuracy": "exact"},
        {"name": "cycles", "kind": "rate", "accuracy": "sampled"},
        {"name": "instructions", "kind": "rate", "accuracy": "sampled"},
        {"name": "context-switches", "kind": "delta", "accuracy": "exact", "derive": "switches"},
    ]
    records = [{"type": "hello", "version": 1}]
    records += [
        {"type": "series", "id": at, "scope": "thread", "unit": "events"} | it for at, it in enumerate(declared)
    ]
    for tid in range(PID, PID + threads):
        records.append(dict(type="task", key=tid, process=PID, pid=PID, tid=tid, start=first, state="on_cpu"))  # noqa: C408
    for start in range(first, last + 100_000_000, 100_000_000):
        records.append({"type": "clock", "monotonic": start, "realtime": BASE + start})
        for tid in range(PID, PID + threads):
            states = array("d", [1, 0, 2, 0] * 50).tobytes()
            rates = random.uniform(1, 3, (2, 100))
            for series, (rows, value) in enumerate(
                [(200, states), (2000, 1.0), *((100, it.tobytes()) for it in rates)]
            ):
                times = np.sort(random.integers(start, start + 100_000_000, rows)).tobytes()
                records.append({"type": "samples", "rows": rows, "series": series, "time": times, "key": tid})
                records[-1]["value"] = value
    path.write_bytes(b"".join(map(msgpack.packb, records)))


def write_real(trace, recording, steps=40):
    """A small transformer's training steps, whose trace is nearly all short ops."""
    import torch

    import profiler_daemon

    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 4)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(2, 8, 32)
    with profiler_daemon.record() as recorded, torch.profiler.profile(record_shapes=True) as profile:
        for _ in range(steps):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    recorded.save(recording)
    profile.export_chrome_trace(trace)


if __name__ == "__main__":
    write_real(*sys.argv[1:])
