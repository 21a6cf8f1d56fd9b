"""Small traces, and their merge."""

import gzip
import json

from profiler_daemon.formats.recording import reader as recordings
from profiler_daemon.merged.trace import merge_trace
from support.recordings import BASE, BLOCKED, ON_CPU, PID, RUNNABLE, Builder

STATES = ("on_cpu_us", "runnable_us", "blocked_us")


def op(name, ts, dur, tid=PID, pid=PID, cat="cpu_op", **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def three_ops():
    return [
        op("aten::mm", 1_000_100, 100, seq=1),
        op("NAME", 1_001_000, 40_000, cat="user_annotation", seq=2),
        op("aten::add", 1_200_000, 35.5, seq=3),
    ]


def document(events=None, **keys):
    head = {"schemaVersion": 1, "distributedInfo": {"rank": 3}, "baseTimeNanoseconds": BASE}
    return head | {"traceEvents": three_ops() if events is None else events, "traceName": "run.json"} | keys


def text_of(events=None, **keys):
    return json.dumps(document(events, **keys), indent=1).encode()


def usual_recording():
    """The three ops fault 2, 3 and 0 times. The second is runnable for 2 ms and blocked for 10."""
    changes = [(1_002_000, RUNNABLE), (1_004_000, ON_CPU), (1_010_000, BLOCKED), (1_020_000, ON_CPU)]
    faults = [1_000_110, 1_000_190, 1_000_250, 1_001_500, 1_005_000, 1_030_000]
    return Builder().thread().switches(changes).faults(faults).host_memory(100, 200, 300, 400)


def strict(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def unique(pairs):
        found = dict(pairs)
        assert len(found) == len(pairs), f"a key is repeated in {pairs}"
        return found

    return json.loads(data.decode(), parse_constant=refuse, object_pairs_hook=unique)


class Merge:
    """`trace` is a path, a file's bytes or a list of events. `recording` is a Builder or a file's bytes."""

    def __init__(self, folder, trace=None, recording=None, name="merged.json"):
        if trace is None or isinstance(trace, list):
            trace = text_of(trace)
        if isinstance(trace, bytes):
            (folder / "trace").write_bytes(trace)
            trace = folder / "trace"
        recording = recording or usual_recording()
        packed = recording if isinstance(recording, bytes) else recording.packed()
        self.path = folder / name
        result = merge_trace(trace, recordings.parse([packed], "run.msgpack"), self.path, tabulating=True)
        self.warnings, self.table = result.warnings, result.table
        self.text = gzip.decompress(self.path.read_bytes()) if name.endswith(".gz") else self.path.read_bytes()
        self.document = strict(self.text)
        self.events, self.summary = self.document["traceEvents"], self.document["profilerDaemon"]
        self.ops = [each for each in self.events if each.get("cat") in ("cpu_op", "user_annotation", "Operator")]

    def values(self, key):
        return [each["args"].get(key) for each in self.ops]

    def counter(self, name):
        """(pid, ts, value) of each step."""
        found = [each for each in self.events if each.get("ph") == "C" and each["name"] == name]
        return [(each["pid"], each["ts"], *each["args"].values()) for each in found]

    def slices(self, track):
        """Those of our track with that name."""
        named = [each for each in self.events if each.get("name") == "thread_name" and each["args"]["name"] == track]
        ids = {(each["pid"], each["tid"]) for each in named}
        return [each for each in self.events if each.get("ph") == "X" and (each["pid"], each["tid"]) in ids]


def covering(trace):
    """A busy recording of the time, processes and threads of a parsed trace."""
    events = trace if isinstance(trace, list) else trace["traceEvents"]
    timed = [each for each in events if each["ph"] != "M" and float(each.get("ts", 0)) > 0]
    start, end = min(each["ts"] for each in timed) - 100, max(each["ts"] + each.get("dur", 0) for each in timed) + 100
    builder = Builder(start, end, 0 if isinstance(trace, list) else trace.get("baseTimeNanoseconds", 0))
    stamps = [start + (end - start) * index / 300 for index in range(1, 300)]
    ops = [each for each in events if each.get("cat") in ("cpu_op", "user_annotation", "Operator")]
    for pid, tid in sorted({(int(each["pid"]), int(each["tid"])) for each in ops}):
        # Older traces hold pthread ids, which are no kernel's.
        if 0 <= tid < 2**32:
            changes = zip(stamps, [RUNNABLE, ON_CPU, BLOCKED, ON_CPU] * 75, strict=False)
            builder.thread(tid, pid).switches(list(changes), tid).faults(stamps, tid)
    builder.host_memory(100, 200, 300)
    return builder.samples(builder.series("host_memory_used_bytes", "gauge", "host"), [end], 0, [2**20])
