"""The steps that a report finds in a capture by `run --duration` of a job that marks none."""

import json

import pytest

from profiler_daemon.analysis.step_marks import WHOLE_TRACE, mark_steps
from profiler_daemon.formats.chrome.run_labels import BY_DURATION
from profiler_daemon.formats.source import Source
from profiler_daemon.readers.trace import read_trace

LOAD = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
LAYERS = ["aten::linear", "aten::relu"] * 20


def marked(tmp_path, turns, label=BY_DURATION, range_name=None):
    """Each turn of the loop begins at a multiple of 1,000 µs, and has an op each 10 µs."""
    events = [("user_annotation", label, 1, 0)]
    for index, names in enumerate(turns, 1):
        events += [("user_annotation", f"{range_name}#{index}", 1000 * index, 900)] * bool(range_name)
        for place, name in enumerate(names):
            events.append(("user_annotation" if name == LOAD else "cpu_op", name, 1000 * index + 10 * place, 8))
    rows = [dict(zip(("cat", "name", "ts", "dur"), each, strict=True), ph="X", pid=1, tid=1) for each in events]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": rows}))
    profile = read_trace(Source(tmp_path / "trace.json"))
    found = mark_steps(profile, profile.trace, None)
    return found.source, found.steps.starts.tolist()


def test_batches_are_steps_and_the_end_of_an_epoch_is_none(tmp_path):
    turns = [[LOAD, *LAYERS]] * 2 + [[LOAD]] + [[LOAD, *LAYERS]] * 3
    assert marked(tmp_path, turns) == ("the DataLoader's batches", [1000, 2000, 3000, 5000])


def test_a_range_that_holds_the_work_is_a_step(tmp_path):
    assert marked(tmp_path, [LAYERS] * 3, range_name="request") == ('the ranges named "request"', [1000, 2000, 3000])


@pytest.mark.parametrize("turn", [["aten::embedding", *LAYERS, "aten::argmax"], [*LAYERS, "aten::linear"]])
def test_a_turn_of_the_loop_is_a_step_and_a_layer_is_not(tmp_path, turn):
    source, starts = marked(tmp_path, [turn] * 8)
    assert source == "the ops that repeat"
    assert len(starts) >= 6
    assert set(starts) <= set(range(1000, 9000, 1000))


def test_ops_that_do_not_repeat_and_other_traces_stay_whole(tmp_path):
    assert marked(tmp_path, [[f"op {index}"] for index in range(9)])[0] == WHOLE_TRACE
    assert marked(tmp_path, [LAYERS] * 8, label="another range")[0] == WHOLE_TRACE
