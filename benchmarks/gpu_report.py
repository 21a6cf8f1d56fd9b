"""The report on real GPU traces against Holistic Trace Analysis, by CPU time."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from benchmarks.harness import Row
from profiler_daemon.reports import text
from profiler_daemon.reports.reading import make_report

TRACES = Path(__file__).resolve().parents[2] / "shared/traces"
HTA = """\
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=folder, include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
"""


def in_this_process(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def as_a_command(*words):
    """With bytecode cached for both, as it is once they are installed."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    with subprocess.Popen(
        [sys.executable, *words], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime


def measure(folder):
    """Our seconds and HTA's: with imports left out, then as commands. None if HTA does not open the trace."""
    ours, theirs = lambda: text.render(make_report([folder])), lambda: exec(HTA, {"folder": folder})
    try:
        theirs()
    except Exception:
        return None
    ours()
    commands = (
        as_a_command("-m", "profiler_daemon", "report", folder),
        as_a_command("-c", f"folder = {folder!r}\n{HTA}"),
    )
    return in_this_process(ours), in_this_process(theirs), *commands


def run():
    if not TRACES.is_dir():
        print(f"gpu_report is left out: it needs real traces in {TRACES}.")
        return
    logging.disable()
    warnings.simplefilter("ignore")
    as_a_command("-m", "profiler_daemon", "report", "--help")
    paths, times = sorted([*TRACES.glob("*/*.json.gz"), *TRACES.glob("gpu/*/rank0.json.gz")]), []
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(path, folder)
            times += filter(None, [measure(folder)])
    ours, theirs, _, _ = map(sum, zip(*times, strict=True))
    opened = f"HTA opens {len(times)} of {len(paths)} traces."
    yield Row("A report's CPU time over HTA's, as commands", [row[2] / row[3] for row in times], 0.2, detail=opened)
    yield Row("  With imports left out, all traces together", [ours / theirs], 0.2)
    yield Row("  The same, for each trace", [row[0] / row[1] for row in times])
