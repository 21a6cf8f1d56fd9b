"""Which optimizer ends a step, and how the steps are drawn around the ranges that are open then."""

import io
import itertools
import json
import tempfile
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.client.hook.optimizers import MainOptimizer
from profiler_daemon.formats.chrome.step_ranges import END_MARK, STEP_MARK, draw_steps


class Optimizer:
    param_groups = ({"params": [SimpleNamespace(grad=1)]},)


@pytest.mark.parametrize(
    ("order", "ends"),
    [
        ("abbbb", "a.bbb"),  # A warm-up.
        ("aaaabbbb", "aaaa.bbb"),  # A search for the learning rate.
        ("abcabcabc", "a..a..a.."),
        ("aaabaaabaaab", "aaa.aaa.aaa."),
        ("abbbabbbabbb", "a.bb.bbb.bbb"),
        ("ababbab", "a.a..a."),  # GradScaler skipped one step of the first.
    ],
)
def test_the_optimizer_that_trains_ends_the_steps(order, ends):
    main, optimizers = MainOptimizer(), {name: Optimizer() for name in order}
    assert "".join(name if main.ends_step(optimizers[name]) else "." for name in order) == ends


def drawn(marks, end, ranges):
    """(name, start, end) of each range afterwards, in microseconds."""
    rows = [(f"{STEP_MARK}{number}", at, at + 1) for number, at in enumerate(marks)]
    rows += [*ranges, (END_MARK, end, end + 1)]
    kind, ids = {"ph": "X", "cat": "user_annotation"}, {"pid": 1, "tid": 1}
    events = [{**kind, "name": name, **ids, "ts": start, "dur": stop - start, "args": {}} for name, start, stop in rows]
    with tempfile.TemporaryFile() as trace:
        trace.write(json.dumps({"traceEvents": events}, indent=1).encode())
        trace.flush()
        draw_steps(trace, output := io.BytesIO())
    events = json.loads(output.getvalue())["traceEvents"][:-1]
    return [(each["name"], each["ts"], each["ts"] + each["dur"]) for each in events]


def test_a_step_takes_in_a_short_tail_and_parts_a_long_one():
    ranges = [("short", 900, 1010), ("short", 1900, 2500), ('"long"', 100, 1500)]
    assert drawn([0, 1000], 2000, ranges) == [
        *(("ProfilerStep#0", 0, 1010), ("ProfilerStep#1", 1010, 2000)),
        *(("short", 900, 1010), ("short", 1900, 2000)),
        *(('"long"', 100, 1010), ('"long"', 1010, 1500)),
    ]


@given(
    st.lists(st.integers(2, 998), min_size=1, max_size=5, unique=True),
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 999), st.integers(1, 400)), max_size=6),
)
def test_steps_are_back_to_back_and_no_range_crosses_one_or_loses_time(marks, ranges):
    found = drawn([0, *sorted(marks)], 1000, [(name, start, start + length) for name, start, length in ranges])
    steps, pieces = found[: len(marks) + 1], found[len(marks) + 1 :]
    assert (steps[0][1], steps[-1][2]) == (0, 1000)
    assert all(before[1] < before[2] == after[1] for before, after in itertools.pairwise(steps))
    assert not [piece for piece in pieces for _, edge, _ in steps if piece[1] < edge < piece[2]]
    assert sum(end - start for _, start, end in pieces) == sum(min(length, 1000 - start) for _, start, length in ranges)
