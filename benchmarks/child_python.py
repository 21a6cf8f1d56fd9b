"""How much later a Python starts under `run`, if it imports neither torch nor profiler_daemon."""

import json
import statistics
import subprocess
import sys
import tempfile

from benchmarks.harness import Row

ROUNDS = 61

# It runs under `run`, and starts children with and without what `run` has put in its environment.
_PARENT = f"""\
import json, os, subprocess, sys, time
from benchmarks.harness import interleave

def start(environment):
    before = time.perf_counter()
    subprocess.run([sys.executable, "-c", ""], env=environment, check=True)
    return time.perf_counter() - before

plain = {{name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PROFILER_DAEMON_RUN")}}
print(json.dumps(interleave({ROUNDS}, ours=lambda: start(os.environ), plain=lambda: start(plain))))
"""


def run():
    with tempfile.TemporaryDirectory() as folder:
        words = ["run", "--quiet", "-o", folder, "--", sys.executable, "-c", _PARENT]
        done = subprocess.run([sys.executable, "-m", "profiler_daemon", *words], capture_output=True, check=True)
    times = json.loads(done.stdout)
    delays = [(ours - plain) * 1e3 for ours, plain in zip(times["ours"], times["plain"], strict=True)]
    detail = f"It starts in {statistics.median(times['plain']) * 1e3:.1f} ms alone"
    yield Row("Delay of a child Python that does not train", delays, 5, " ms", detail)
