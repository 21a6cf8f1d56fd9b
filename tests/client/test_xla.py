import itertools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.client import xla
from support import ROOT, needs_root, run, wait_for
from support.daemons import spans
from support.merged import Trace

PYTHON = ROOT / ".venv-xla/bin/python"


@pytest.mark.system
@needs_root
@pytest.mark.skipif(not PYTHON.exists(), reason="needs torch_xla, from `make peers`")
def test_real_torch_xla(daemon, folder):
    # With no network, it cannot ask a cloud's metadata service where it is.
    environment = {"PYTHONPATH": ROOT / "src", "PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": 1}
    done = run(["unshare", "--net", PYTHON, ROOT / "tests/support/xla_job.py", folder], env=environment)
    changes = json.loads(done.stdout.splitlines()[-1])
    trace, flood = Trace(folder / "steps.json"), Trace(folder / "flood.json")
    for name, each in (("steps", trace), ("flood", flood)):
        assert len(each.slices("XLA LazyTracing")) + each.summary["lost"].get("xla", 0) == changes[name] > 0
    assert flood.summary["lost"]["xla"] > 400

    def during(step, events):
        (outer,) = trace.slices(f"step {step}")
        return [each for each in events if outer["ts"] <= each["ts"] <= outer["ts"] + outer["dur"]]

    compiles = trace.slices("XLA CompileTime")
    assert [bool(during(step, compiles)) for step in range(4)] == [False, False, False, True]
    assert all(during(step, trace.slices("XLA ExecuteTime")) for step in range(6))
    for name, step in (("XLA recompiles", 3), ("XLA fallbacks", 4)):
        raised = [each for each in trace.events if each["name"].startswith(name) and any(each["args"].values())]
        assert during(step, raised[:1])
    recompiles = [each["args"][""] for each in trace.events if each["name"].startswith("XLA recompiles")]
    assert recompiles[-1] == len(compiles)  # The last came just before the end.
    traced = [op for op in trace.slices("aten::") if "lazy_tracing_us" in op["args"]]
    assert len(traced) > 20
    assert all(0 < op["args"]["lazy_tracing_us"] <= op["dur"] + 0.001 for op in traced)

    # The optimizer ends a step before the sync that compiles it.
    steps = wait_for(lambda: len(found := spans(daemon.history(), "step")) == 6 and found[2:])
    assert [(step["xla_recompiles"], step["xla_compile_us"] > 0) for step in steps][1:] == [
        (0, False),
        (1, True),
        (0, False),
    ]
    assert all(0 < step["xla_tracing_us"] < (step["end"] - step["start"]) / 1000 for step in steps)


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 30))), st.sets(st.integers(0, 130), min_size=2))
def test_nested_samples_count_once(samples, cuts):
    metric = xla.Metric("LazyTracing", from_its_start=True)
    metric.starts.extend(start for start, _ in samples)
    metric.ends.extend(start + length for start, length in samples)
    edges = list(itertools.pairwise(sorted(cuts)))
    ticks = {tick for start, length in samples for tick in range(start, start + length)}
    expected = [len(ticks.intersection(range(*edge))) / 1000 for edge in edges]
    assert metric.covered(edges[:1]) + (metric.covered(edges[1:]) if edges[1:] else []) == expected


def test_a_step_that_lost_samples_has_no_total():
    metric = xla.Metric("LazyTracing", from_its_start=True)
    metric.losses.append(xla.Loss(12, 15, 3))
    assert list(map(math.isnan, metric.covered([(0, 10), (10, 20), (20, 30)]))) == [False, True, False]
