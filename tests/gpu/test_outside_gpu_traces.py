"""Real traces of others' GPU jobs, whose right results are known."""

import functools
import json

import pytest

from profiler_daemon.reports import json_view, text
from profiler_daemon.reports.reading import make_report
from support import SHARED, needs_shared
from support.scenes import assert_adds_up

pytestmark = needs_shared


@functools.cache
def report_of(name):
    path = SHARED / "traces" / name
    return make_report([path if path.is_dir() else f"{path}.json.gz"])


@pytest.mark.parametrize(
    ("name", "busy", "first", "words"),
    [
        ("gpu/v100_host_runs_ahead", 0.98, None, ""),
        ("gpu/v100_compiled_graphs", 0.96, None, ""),
        ("gpu/h100_qwen", 0.92, None, ""),
        ("gpu/vllm_one_graph", 1, None, "The median took 11 ms"),
        ("gpu/mi210_no_cpu_ops", 0.89, None, "batch_norm_backward_kernel"),
        ("gpu/h100_bert_small", 0.08, "host_bound", "Python calls (with_stack)"),
        ("gpu/sum_by_tiny_kernels", 0.09, "host_bound", "launch 4,097 kernels"),
        ("gpu/sum_by_copies", 0.06, "device_sync", "4,096 calls of .cpu() in first_sum (first_sum.py:4)"),
        ("gpu/copies_blocking", 0.81, "device_copy", "(pin_memory=True), and pass non_blocking=True"),
        ("gpu/mi300_resnet18_no_pool", 0.11, "device_allocator", "calls of hipFree"),
        ("gpu/mi300_ddp_resnet", 1, "communication", "62% with no compute"),
        ("gpu/v100_resnet50_no_workers", 0.57, "dataloader", "Set num_workers"),
        ("real/a100_nccl_2024", 0.24, "host_bound", ""),
        ("real/sampled_rank0_2023", 0.45, "communication", "27% with no compute"),
        ("real/a100_alexnet_2023", 0, None, "as when a job starts"),
        ("real/a100_triton_2024", 0, None, "fewer than 30 kernels"),
    ],
)
def test_the_first_finding_and_the_busy_share(name, busy, first, words):
    report = report_of(name)
    printed = json.loads("".join(json_view.pieces(report)))
    assert next((each["cause"] for each in printed["findings"]), None) == first
    assert printed["runs"][0]["device"]["busy_share"] == pytest.approx(busy, abs=0.015)
    assert words in " ".join(text.render(report).split())
    assert_adds_up(report)


def test_a_step_is_as_long_as_its_work_on_the_gpu():
    steps = report_of("gpu/v100_host_runs_ahead").runs[0].steps
    assert (steps.measure("host_step_us") / 1000).round().tolist() == [35, 72, 96, 96, 96]
    assert (steps.durs / 1000).round().tolist() == [101, 96, 96, 96, 95]


def test_copies_that_do_not_block_cost_less_and_get_their_own_remedy():
    (blocking,), (other,) = (report_of(f"gpu/copies_{name}").findings for name in ("blocking", "non_blocking"))
    assert other.extra_us < blocking.extra_us / 2
    assert "non_blocking" not in other.advice


def test_what_eight_ranks_share_is_said_once():
    findings = report_of("gpu/dlrm_8_ranks").findings
    assert {(each.cause, each.rank, len(each.shared_by)) for each in findings[:2]} == {
        ("host_bound", None, 8),
        ("communication", None, 8),
    }
    assert len({each.cause for each in findings}) == len(findings)
    assert not any(each.is_across_ranks for each in findings)


def test_cuptis_ranges_are_not_kernels():
    assert report_of("real/a100_cupti_range_2023").runs[0].device is None
