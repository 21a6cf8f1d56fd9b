"""Our shares against Holistic Trace Analysis's, on each real trace that it opens."""

import shutil

import numpy as np
import pytest

from profiler_daemon.analysis.device.timeline import Timeline
from profiler_daemon.analysis.slices import Cover
from profiler_daemon.formats.source import Source
from profiler_daemon.readers.trace import read_trace
from profiler_daemon.reports.reading import make_report
from support import SHARED, needs_shared

pytestmark = [pytest.mark.system, needs_shared, pytest.mark.filterwarnings("ignore")]

NOT_OPENED = ("a100_cupti_range_2023", "bare_array_2020")
# Their steps begin well before their first kernel, or with work of the step before. HTA's window does neither.
OTHER_WINDOW = ("rank0", "v100_resnet50_no_workers", "v100_resnet50_2021", "v100_compiled_graphs", "a100_triton_2024")
PATHS = sorted([*SHARED.glob("traces/*/*.json.gz"), *SHARED.glob("traces/gpu/*/rank0.json.gz")])


@pytest.mark.parametrize(
    "path", [each for each in PATHS if not each.name.startswith(NOT_OPENED)], ids=lambda each: each.name
)
def test_busy_and_communication_shares(tmp_path, monkeypatch, path):
    from hta.trace_analysis import TraceAnalysis

    monkeypatch.setenv("HTA_DISABLE_NS_ROUNDING", "1")  # It would cut up to 2 µs off each kernel.
    shutil.copy(path, tmp_path)
    analysis = TraceAnalysis(trace_dir=str(tmp_path), include_last_profiler_step=True)
    (idle,) = analysis.get_temporal_breakdown(visualize=False)["idle_time_pctg"]
    (hidden,) = analysis.get_comm_comp_overlap(visualize=False)["comp_comm_overlap_pctg"]
    (run,) = make_report([path]).runs
    busy = run.device.busy_share
    if path.name.startswith(OTHER_WINDOW):
        timeline = Timeline(read_trace(Source(path)).trace, run.identity.pid)
        cover = Cover(timeline.work[timeline.is_launched])
        busy = cover.totals[-1] / (cover.ends[-1] - cover.starts[0])
    assert 100 * busy == pytest.approx(100 - idle, abs=2)
    ours = 1 - run.device.exposed_communication_share / (run.device.communication_share or np.nan)
    assert 100 * ours == pytest.approx(hidden, abs=2, nan_ok=True)
