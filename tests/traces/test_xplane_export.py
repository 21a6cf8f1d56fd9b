import gzip
import sys
from pathlib import Path

import pytest

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.xplane import space
from profiler_daemon.formats.xplane.export import export_traces
from support import SHARED, cli, needs_shared, run
from support.recordings import BASE, PID
from support.traces import Merge, op, text_of, three_ops, usual_recording
from support.xplanes import OURS, Decoded, kernel, plant


def exported(folder, trace):
    if isinstance(trace, list):
        (folder / "plain.json").write_bytes(text_of(trace))
        trace = folder / "plain.json"
    [path] = export_traces([trace], folder / "logs").paths
    return Decoded(path)


def test_ops_keep_their_times_and_counts_and_tracks_get_our_plane(tmp_path):
    found = exported(tmp_path, Merge(tmp_path, name="merged.json.gz").path)
    [add], [named] = found.named("aten::add"), found.named("NAME")
    assert (add.plane, add.start, add.duration) == ("/host:CPU", BASE + 1_200_000_000, 35_500)
    assert (named.stats["page-faults"], named.stats["blocked_us"]) == (3, 10_000)
    assert add.stats["page-faults"] == 0
    [blocked] = found.named("Blocked")
    assert (blocked.plane, blocked.start) == (OURS, BASE + 1_010_000_000)
    steps = found.named("Host: Memory used (MiB)")
    assert {(each.plane, each.line) for each in steps} == {(OURS, "_counters_")}
    assert [each.stats for each in steps[:2]] == [{"MiB": 200.0}, {"MiB": 300.0}]
    assert sorted(found.names) == [OURS, "/host:CPU", "Task Environment"]


def test_only_a_device_that_worked_gets_a_plane(tmp_path):
    events = [*three_ops(), *kernel("gemm", 1_000_150, 20, 2), kernel("", 0, 0, 5)[1]]
    found = exported(tmp_path, [*events, *kernel("conv", 1_000_150, 20, 0, "AIU")])
    assert {name for name in found.names if "device" in name} == {"/device:GPU:2", "/device:CUSTOM:AIU 0"}
    assert [(each.plane, each.line) for each in found.named("gemm")] == [("/device:GPU:2", "Stream #7")]


def test_a_job_whose_pid_is_a_gpus_keeps_its_ops_on_the_host(tmp_path):
    found = exported(tmp_path, [op("aten::mm", 1_000_100, 100, 1, 1), *kernel("gemm", 1_000_150, 20, 1)])
    assert {each.name: each.plane for each in found.events} == {"aten::mm": "/host:CPU", "gemm": "/device:GPU:1"}


def test_a_gpus_counters_join_its_kernels_under_the_jobs_number(tmp_path):
    recording = plant(usual_recording(), "gpu", 6, 0.37)
    found = exported(tmp_path, Merge(tmp_path, [*three_ops(), *kernel("gemm", 1_000_150, 20)], recording).path)
    assert set(found.rows("Busy (%)")) == {("/device:GPU:0", 37)}
    assert all(type(value) is int for _, value in found.rows("Busy (%)"))
    assert found.stats["/device:GPU:0"] == {"device_id": 0}


def test_unmatched_gpus_are_not_taken_for_the_jobs(tmp_path):
    recording = plant(plant(usual_recording(), "gpu", 0, 0.1), "gpu", 1, 0.2)
    found = exported(tmp_path, Merge(tmp_path, [*three_ops(), *kernel("gemm", 1_000_150, 20)], recording).path)
    assert [each.name for each in found.events if "GPU" in each.plane] == ["gemm"]
    assert {each.plane for each in found.named("Host's GPU 0: Busy (%)")} == {OURS}


def test_an_idle_gpu_does_not_hide_a_tpu(tmp_path):
    recording = plant(plant(usual_recording(), "gpu", 0, 0.1), "tpu", 1, 0.2)
    found = exported(tmp_path, Merge(tmp_path, None, recording).path)
    assert set(found.rows("Busy (%)")) == {("/device:TPU:1", 20)}
    assert not [name for name in found.names if "GPU" in name]


def test_odd_values_become_stats(tmp_path):
    args = {"dims": [[2, 3]], "huge": 2**63, "negative": -1, "flag": True, "step_name": "mine"}
    found = exported(tmp_path, [op("odd", 1_000_000, 1, tid=2**47, **args), op("lost", 0, 5), op("late", 6e12, 1)])
    assert [each.name for each in found.events] == ["odd"]
    assert found.events[0].stats == {
        "dims": "[[2,3]]",
        "huge": 2**63,
        "negative": -1,
        "flag": "true",
        "step_name_": "mine",
    }


def test_ranks_share_a_run_and_a_clock_and_cycles_do_not_collide(tmp_path):
    files = []
    for rank, ts in ((0, 1_000_000), (1, 1_000_500), (0, 1_000_900)):
        files.append(tmp_path / f"{ts}.json.gz")
        files[-1].write_bytes(gzip.compress(text_of([op("mm", ts, 1)], distributedInfo={"rank": rank})))
    done = cli("export", *files, "--format", "xplane", "-o", tmp_path / "logs")
    paths = [Path(line) for line in done.stdout.splitlines()]
    assert [path.name for path in paths] == ["host-rank0.xplane.pb", "host-rank1.xplane.pb", "host-rank0.xplane.pb"]
    assert paths[0].parent == paths[1].parent != paths[2].parent
    assert paths[0].parent.parent == tmp_path / "logs" / "plugins" / "profile"
    assert Decoded(paths[0]).origin == Decoded(paths[1]).origin
    assert [Decoded(path).events[0].start - BASE for path in paths] == [1_000_000_000, 1_000_500_000, 1_000_900_000]
    assert export_traces(files, tmp_path / "logs").paths == paths


def test_past_the_limit_nothing_is_written_even_of_the_small_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(space, "MOST_BYTES", 2000)
    (tmp_path / "small").write_bytes(text_of())
    (tmp_path / "large").write_bytes(text_of([op("mm", 1_100_000, 1)] * 500, distributedInfo={"rank": 0}))
    with pytest.raises(ProfilerError, match="large would pass the 2 GB"):
        export_traces([tmp_path / "small", tmp_path / "large"], tmp_path / "logs")
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize(("data", "error"), [(b"hello", "not a trace"), (text_of([]), "no events with a time")])
def test_bad_input_is_named(tmp_path, data, error):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(ProfilerError, match=f"bad .*{error}"):
        export_traces([tmp_path / "bad"], tmp_path / "logs")


def test_without_protobuf_the_extra_is_named(tmp_path):
    script = "import sys; sys.modules['google'] = None; from profiler_daemon.cli import main; sys.exit(main())"
    done = run([sys.executable, "-c", script, "export", "x", "--format", "xplane", "-o", tmp_path], check=False)
    assert done.returncode == 1
    assert "pip install protobuf" in done.stderr


@needs_shared
@pytest.mark.parametrize("name", ["quote_in_name", "invalid_utf8", "non_finite", "base_after_events", "bom_crlf"])
def test_odd_traces_keep_their_slices(tmp_path, name):
    found = exported(tmp_path, SHARED / "traces" / "odd" / f"{name}.json")
    assert len(found.events) == 3
    assert found.space.hostnames[0].endswith("rank3")
    assert found.origin > 10**18


def test_a_trace_with_no_rank_is_named_by_its_pid(tmp_path):
    (tmp_path / "trace").write_bytes(text_of(distributedInfo=None, host_name="../node 7"))
    [path] = export_traces([tmp_path / "trace"], tmp_path).paths
    assert path.name == f"_node_7-{PID}.xplane.pb"
