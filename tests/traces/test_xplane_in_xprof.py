"""Through XProf's own converter."""

import gzip
import json

import pytest

import profiler_daemon
from profiler_daemon.formats.xplane.export import export_traces
from support import SHARED, needs_shared
from support.recordings import BLOCKED, ON_CPU, Builder
from support.traces import Merge, op, three_ops, usual_recording
from support.xplanes import OURS, kernel, needs_xprof, offline, plant, show

pytestmark = [pytest.mark.system, needs_xprof]
CUPTI = SHARED / "traces" / "real" / "a100_cupti_range_2023.json.gz"

# Each marker is timed from both sides, and the one that was disturbed least is used. The view leaves caches behind.
JAX = """
import glob, json, os, sys, time
import jax
from xprof.convert import raw_to_tool_data as raw

options = jax.profiler.ProfileOptions()
options.python_tracer_level = 0
readings = []
with jax.profiler.trace(sys.argv[1], profiler_options=options):
    jax.numpy.ones(8).sum().block_until_ready()
    for number in range(50):
        marker = jax.profiler.TraceAnnotation
        before = time.time_ns()
        with marker(f"marker{number}"):
            inside = time.time_ns()
            time.sleep(0.002)
        readings.append((inside - before, number, inside))
[path] = glob.glob(f"{sys.argv[1]}/plugins/profile/*/*.xplane.pb")
raw.xspace_to_tool_data([path], "trace_viewer@", {"use_saved_result": False})
print(json.dumps([path, os.getpid(), *min(readings)[1:]]))
"""


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """One start of XProf serves every test."""
    folder = tmp_path_factory.mktemp("xprof")
    waits = op("wait", 1_000_155, 30, 7, 0, "cuda_sync")
    traces = {
        "tpu": Merge(folder, None, plant(usual_recording(), "tpu", 2, 0.1, 0.37, 0.81, 0.81), "tpu.json").path,
        "gpu": Merge(
            folder,
            [*three_ops(), *kernel("gemm", 1_000_150, 20), waits],
            plant(usual_recording(), "gpu", 3, 0.1, 0.25, 0.99, 0.99),
        ).path,
    } | ({"cupti": CUPTI} if CUPTI.exists() else {})
    paths = {name: export_traces([trace], folder / name).paths[0] for name, trace in traces.items()}

    paths["jax"], pid, number, unix = json.loads(offline(JAX, folder / "jax").stdout.splitlines()[-1])
    assert list(folder.glob("jax/**/*.SSTABLE"))
    ts = 100_000_000
    recording = Builder(0, 2 * ts, unix - ts * 1000).thread(pid, pid)
    recording.switches([(ts, BLOCKED), (ts + 2000, ON_CPU)], pid)
    profiler_daemon.merge(paths["jax"], plant(recording, "tpu", 0, *[0.5] * 200).save(folder / "run"), paths["jax"])
    return dict(zip(paths, show(folder, *paths.values()), strict=True)) | {"marker": f"marker{number}"}


def test_the_viewer_shows_a_range_our_states_and_our_counters(shown):
    view = shown["tpu"]
    [named], [blocked] = view.named("NAME"), view.named("Blocked")
    assert (view.plane_of(named), named["dur"]) == ("/host:CPU", 40_000)
    assert (view.plane_of(blocked), blocked["ts"] - named["ts"]) == (OURS, 9000)
    [memory], [busy] = view.named("Host: Memory used (MiB)"), view.named("Busy (%)")
    assert (memory["ph"], view.plane_of(memory)) == ("C", OURS)
    assert [value for _, value in memory["entries"]][:2] == [200, 300]
    assert (busy["ph"], view.plane_of(busy)) == ("C", "/device:TPU:2")


def test_perf_counters_is_listed_for_a_tpu_and_has_its_rows(shown):
    assert "perf_counters" in shown["tpu"].tools
    assert shown["tpu"].values("busy (%)")[:2] == [(2, 37), (2, 81)]


def test_a_gpu_has_rows_and_kernels(shown):
    view = shown["gpu"]
    assert view.values("busy (%)")[:2] == [(0, 25), (0, 99)]
    [gemm], [wait] = view.named("gemm"), view.named("wait")
    assert view.plane_of(gemm) == view.plane_of(wait) == "/device:GPU:0"
    assert gemm["tid"] != wait["tid"]


@needs_shared
def test_every_cupti_counter_of_a_real_trace_is_a_row(shown):
    events = json.loads(gzip.decompress(CUPTI.read_bytes()))["traceEvents"]
    ranges = [each for each in events if each.get("cat") == "cuda_profiler_range"]
    wanted = [(f"counters_{each['name']}", *counter) for each in ranges for counter in each["args"].items()]
    assert len(wanted) == 693
    assert sorted((row["Kernel"], row["Counter"], row["Value"]) for row in shown["cupti"].rows) == sorted(wanted)


def test_a_jax_profile_merges_within_20_microseconds(shown):
    view = shown["jax"]
    [marker], [planted] = view.named(shown["marker"]), view.named("Blocked")
    assert view.plane_of(planted) == OURS
    assert abs(planted["ts"] - marker["ts"]) < 20
    assert set(view.values("busy (%)")) == {(0, 50)}
