"""Reading XProf's files: with our own messages, and with XProf's converter."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest

from profiler_daemon.formats.xplane.messages import messages, stats_of
from support import ROOT, run

PYTHON = ROOT / ".venv-xprof" / "bin" / "python"
OURS = "/device:CUSTOM:profiler-daemon"

needs_xprof = pytest.mark.skipif(
    os.geteuid() != 0 or not PYTHON.exists(), reason="needs root, and xprof and jax in .venv-xprof"
)

_CONVERT = """
import json, sys
from xprof.convert import raw_to_tool_data as raw

found = []
for path in sys.argv[2:]:
    data = {"tools": raw.xspace_to_tool_names([path])}
    for tool in ("trace_viewer@", "perf_counters"):
        data[tool] = json.loads(raw.xspace_to_tool_data([path], tool, {"use_saved_result": True})[0])
    found.append(data)
json.dump(found, open(sys.argv[1], "w"))
"""


def offline(script, *arguments):
    """With no network, as jax and xprof may call a cloud's metadata address."""
    env = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    return run(["unshare", "-n", PYTHON, "-c", script, *arguments], env=env)


class Shown:
    """What XProf makes of one file."""

    def __init__(self, data):
        self.tools, self.events = data["tools"], data["trace_viewer@"]["traceEvents"]
        table = data["perf_counters"]
        columns = [column["id"] for column in table["cols"]]
        self.rows = [dict(zip(columns, (cell["v"] for cell in row["c"]), strict=True)) for row in table.get("rows", [])]
        self._planes = {each["pid"]: each["args"]["name"] for each in self.named("process_name")}

    def named(self, name):
        return [each for each in self.events if each.get("name") == name]

    def plane_of(self, event):
        return self._planes[event["pid"]].split(" ", 1)[1]

    def values(self, counter):
        return [(row["Chip"], row["Value"]) for row in self.rows if row["Counter"] == counter]


def show(folder, *paths):
    offline(_CONVERT, folder / "shown.json", *paths)
    return [Shown(data) for data in json.loads((folder / "shown.json").read_text())]


class Event(NamedTuple):
    plane: str
    line: str
    name: str
    start: int  # Unix nanoseconds.
    duration: int
    stats: dict


class Decoded:
    def __init__(self, path):
        self.space = messages().XSpace.FromString(Path(path).read_bytes())
        self.names = [plane.name for plane in self.space.planes]
        self.stats = {plane.name: stats_of(plane, plane) for plane in self.space.planes}
        self.origin = self.stats["Task Environment"]["profile_start_time"]
        self.events = []
        for plane in self.space.planes:
            names = {entry.key: entry.value.name for entry in plane.event_metadata}
            for line in plane.lines:
                for each in line.events:
                    start = self.origin + line.timestamp_ns + each.offset_ps // 1000
                    name, stats = names[each.metadata_id], stats_of(plane, each)
                    self.events.append(Event(plane.name, line.name, name, start, each.duration_ps // 1000, stats))

    def named(self, name):
        return [each for each in self.events if each.name == name]

    def rows(self, name):
        found = [each for each in self.named(name) if "counter_value" in each.stats]
        return [(each.plane, each.stats["counter_value"]) for each in found]


def plant(builder, kind, index, *ratios):
    """A device that is this busy, in equal parts of the recording."""
    labels = {"accelerator": kind, "device": str(index)}
    number = 1000 + len(builder.records)
    builder.add(
        "series",
        id=number,
        name=f"{kind}_busy",
        kind="gauge",
        scope="device",
        title="Busy",
        unit="ratio",
        labels=labels,
    )
    stamps = [builder.start + (builder.end - builder.start) * at // len(ratios) for at in range(len(ratios))]
    return builder.samples(number, [*stamps, builder.end], index, [*ratios, ratios[-1]])


def kernel(name, ts, dur, gpu=0, label="GPU"):
    return [
        {"ph": "X", "cat": "kernel", "name": name, "pid": gpu, "tid": 7, "ts": ts, "dur": dur, "args": {"device": gpu}},
        {"ph": "M", "name": "process_labels", "pid": gpu, "tid": 0, "args": {"labels": f"{label} {gpu}"}},
    ]
