"""A made-up job in a pod, with stacks, native samples, a GPU and a snapshot, as version 1 stored it."""

from pathlib import Path

import msgpack
import pytest

import profiler_daemon

SAMPLE = Path(__file__).with_name("formats") / "with-stacks-v1"
POD = {"namespace": "ml", "name": "train-1", "container": "train", "node": "node7"}


@pytest.mark.parametrize("is_merged_now", [False, True])
def test_a_merged_trace_and_its_recording_open_whole(is_merged_now, tmp_path):
    merged = tmp_path / "merged.json" if is_merged_now else SAMPLE / "merged.json"
    if is_merged_now:
        profiler_daemon.merge(SAMPLE / "trace.json", SAMPLE / "recording.msgpack", merged)
    report = profiler_daemon.report(merged)
    (run,) = report.to_dict()["runs"]
    assert (run["pod"], run["job"], run["rank"], run["stacks"]["samples"]) == (POD, "ml/train", 1, 87)
    assert "libtorch_cpu.so" in str(run["native"])
    found = {each.cause: each for each in report.findings}
    assert "rank 1 waits on a socket in post_metrics (train.py:21)" in found["hang"].message
    slow = found["blocking_call"]
    assert (slow.steps, slow.where[0].function, slow.where[0].line) == ([8, 9, 10, 11], "post_metrics", 21)


def test_tables_keep_their_pod_and_their_device():
    report = profiler_daemon.report(SAMPLE / "tables").to_dict()
    (run,) = report["runs"]
    assert (run["pod"], run["job"], run["rank"], len(report["steps"])) == (POD, "ml/train", 1, 14)
    assert "gemm" in str(run["device"])


def test_a_recording_is_known_by_its_content_though_a_later_hello_has_many_more_keys(tmp_path):
    """msgpack begins a map of sixteen keys or more with another byte."""
    with open(SAMPLE / "recording.msgpack", "rb") as file:
        hello, *records = msgpack.Unpacker(file)
    hello |= {f"later_{number}": number for number in range(16)}
    (tmp_path / "run").write_bytes(b"".join(map(msgpack.packb, [hello, *records])))
    assert len(profiler_daemon.report(tmp_path / "run").to_dict()["steps"]) == 14
