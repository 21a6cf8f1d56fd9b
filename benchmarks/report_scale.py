"""A report on one large merged trace: its memory, and its time beside that for a tenth of the trace."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.merge import CHILD, OURS, SIZE, measure
from benchmarks.merge_inputs import PERIOD, write_recording, write_trace

OPS_A_STEP = 5000
REPORT = CHILD.format(
    imports="from profiler_daemon.reports.reading import make_report",
    work="assert len(make_report([trace]).runs[0].steps) > 50",
)


def merged(folder, name, size):
    """Of about that size, before the merge."""
    trace, recording, output = (Path(folder, f"{name}.{kind}") for kind in ("trace", "recording", "json"))
    write_recording(recording, write_trace(trace, size, step=OPS_A_STEP) * PERIOD)
    measure(OURS, trace, recording, output)
    trace.unlink()
    return output


def report(trace):
    """CPU seconds, and peak resident megabytes."""
    seconds, peak = subprocess.check_output([sys.executable, "-c", REPORT, trace, "", ""]).split()
    return float(seconds), int(peak) * 1024 / 1e6


def run():
    with tempfile.TemporaryDirectory() as folder:
        trace = merged(folder, "middle", 366_000_000)
        seconds, peak = report(trace)
        detail = f"{trace.stat().st_size / 1e6:.0f} MB once merged, in {seconds:.1f} s of CPU"
        yield Row("Report on a 366 MB trace: peak memory", [peak], 500, " MB", detail)
        trace.unlink()
        short, long = merged(folder, "short", SIZE), merged(folder, "long", 10 * SIZE)
        # The machine's speed drifts within one long run, so short runs stand on both sides of it.
        before, (seconds, peak), after = (
            [report(short)[0] for _ in range(2)],
            report(long),
            [report(short)[0] for _ in range(2)],
        )
        ratio = seconds / statistics.mean(before + after)
        yield Row(
            "Report on 2 GB: CPU time over that of 200 MB", [ratio], 11, "×", f"{seconds:.0f} s, in {peak:,.0f} MB"
        )
