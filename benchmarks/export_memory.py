"""What an export adds to the job's peak memory: for many page faults, and for nearly the most that it merges itself."""

import json
import subprocess
import sys

from benchmarks.harness import Row

JOB = """
import json, mmap, re, sys, tempfile, time
import torch, profiler_daemon

def megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6

pages = mmap.mmap(-1, 1000 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
pages.madvise(mmap.MADV_NOHUGEPAGE)
values = torch.frombuffer(pages, dtype=torch.float32)[:: mmap.PAGESIZE // 4]
torch.set_num_threads(1)
with profiler_daemon.profile(perf_events=["page-faults"]) as prof:
    for _ in range(int(sys.argv[1]) // 1000):
        values.fill_(1)
        pages.madvise(mmap.MADV_DONTNEED)
with tempfile.TemporaryDirectory() as folder:
    open("/proc/self/clear_refs", "w").write("5")  # The peak starts again.
    before, start = megabytes("VmRSS"), time.monotonic()
    prof.export_chrome_trace(f"{folder}/trace.json")
    added, seconds = megabytes("VmHWM") - before, time.monotonic() - start
    events = json.load(open(f"{folder}/trace.json"))["traceEvents"]
faults = sum(each["args"].get("page-faults", 0) for each in events if each["name"] == "aten::fill_")
print(json.dumps([added, seconds, faults]))
"""


def run():
    for faults in (4_000_000, 150_000):
        added, seconds, counted = json.loads(subprocess.check_output([sys.executable, "-c", JOB, str(faults)]))
        assert counted >= faults, f"the trace has only {counted:,} of the faults"
        detail = f"{counted:,.0f} are on its ops. The export took {seconds:.1f} s"
        yield Row(f"The job's added memory, to export {faults:,} page faults", [added], 50, " MB", detail)
