"""usage: python -m benchmarks [NAME...]"""

import importlib
import os
import sys

NAMES = [
    "per_op",
    "per_op_faults",
    "step",
    "own_cpu",
    "startup",
    "child_python",
    "merge",
    "merge_scale",
    "export_memory",
    "counting",
    "rings",
    "threads",
    "crowd",
    "stacks",
    "rest",
    "large_host",
    "scrape",
    "trigger",
    "pause",
    "attached",
    "journal",
    "devices",
    "ranks",
    "report_scale",
    "gpu_report",
]
LONG = ["soak", "scorecard"]  # Run only when named.

os.environ["PROFILER_DAEMON_SOCKET"] = "/nonexistent/daemon.sock"  # Each benchmark starts its own daemon.
os.environ |= {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}
if unknown := set(sys.argv[1:]) - {*NAMES, *LONG}:
    sys.exit(f"no benchmark is named {', '.join(unknown)}. Choose from {', '.join(NAMES + LONG)}.")
failed = False
for name in sys.argv[1:] or NAMES:
    for row in importlib.import_module(f"benchmarks.{name}").run():
        print(row, flush=True)
        failed |= not row.holds
sys.exit(failed)
